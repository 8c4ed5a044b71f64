//! Emptying the recorders' rings, on the drain's thread.

use std::sync::{
    Arc, Mutex,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Relaxed, Release},
    },
    mpsc,
};

use memtrace_common::{
    record::{Header, flag, kind},
    recorder::RING_WORDS,
};

use super::{Bulletin, Chunk, Connection, last_stack::LastStack};

/// For estimating how many events were in rings that are not read.
const MEAN_ENTRY_BYTES: u64 = 24;

/// How far one process's rings have been read. The positions in the shared memory can't be trusted for that.
struct Reader {
    connection: Arc<Connection>,
    read: Vec<u64>,
    /// For each ring's chunks.
    last_stacks: Vec<Arc<Mutex<LastStack>>>,
    /// How many words each ring had when this round began.
    pending: Vec<u64>,
    /// Set when its entries turn out to make no sense.
    is_damaged: Arc<AtomicBool>,
    was_open: bool,
    lost: u64,
}

pub struct RecorderRings {
    pub bulletin: Arc<Bulletin>,
    new: mpsc::Receiver<Arc<Connection>>,
    readers: Vec<Reader>,
}

impl RecorderRings {
    pub(super) fn new(bulletin: Arc<Bulletin>, new: mpsc::Receiver<Arc<Connection>>) -> Self {
        Self { bulletin, new, readers: Vec::new() }
    }

    /// Takes all that has been committed. What there is to say about it goes to `record`, stamped no earlier than
    /// `complete_until`: the time up to which the last batch was complete.
    ///
    /// The processes that have the most are left to the probes, with a gap, until the rest takes no more than `max_bytes`.
    pub fn drain(
        &mut self,
        complete_until: u64,
        max_bytes: u64,
        mut record: impl FnMut(&[u8]),
    ) -> Vec<Chunk> {
        for connection in self.new.try_iter() {
            let flags = if connection.objects { flag::OBJECTS } else { 0 };
            let header = Header {
                time: connection.since,
                image: connection.image,
                tid: 0,
                kind: kind::RECORDER,
                flags,
            };
            record(bytemuck::bytes_of(&header));
            self.readers.push(Reader {
                connection,
                read: Vec::new(),
                last_stacks: Vec::new(),
                pending: Vec::new(),
                is_damaged: Arc::default(),
                was_open: true,
                lost: 0,
            });
        }
        let mut bytes: u64 = self.readers.iter_mut().map(Reader::look).sum();
        if bytes > max_bytes {
            self.readers.sort_by_cached_key(|reader| std::cmp::Reverse(reader.pending_bytes()));
        }
        let mut chunks = Vec::new();
        self.readers.retain_mut(|reader| {
            // This early, so that the record comes before that of the process's end.
            let time = complete_until.max(reader.connection.since);
            let header =
                Header { time, image: reader.connection.image, tid: 0, kind: kind::CALLS_LOST, flags: 0 };
            let is_damaged = reader.is_damaged.load(Relaxed);
            let is_kept = !is_damaged && bytes <= max_bytes;
            let mut lost = reader.take_losses();
            if is_kept {
                reader.copy(&mut chunks);
            } else {
                bytes -= reader.pending_bytes();
                lost = lost.saturating_add(reader.pending_bytes().div_ceil(MEAN_ENTRY_BYTES));
                reader.connection.discard();
            }
            if is_damaged {
                record(bytemuck::bytes_of(&Header { kind: kind::RINGS_DAMAGED, ..header }));
            } else if lost > 0 {
                record(&[bytemuck::bytes_of(&header), &lost.to_ne_bytes()].concat());
            }
            reader.was_open && is_kept
        });
        chunks
    }
}

impl Reader {
    fn take_losses(&mut self) -> u64 {
        let total = self.connection.lost().load(Relaxed);
        total.wrapping_sub(std::mem::replace(&mut self.lost, total))
    }

    /// Notes how much each ring holds, and returns the bytes.
    fn look(&mut self) -> u64 {
        self.was_open = !self.connection.is_closed();
        self.read.resize(self.read.len().max(self.connection.rings_used()), 0);
        let unread =
            |(ring, &read)| self.connection.positions(ring).written.0.load(Acquire).wrapping_sub(read);
        self.pending.clear();
        self.pending.extend(self.read.iter().enumerate().map(unread));
        if self.pending.iter().any(|&words| words > RING_WORDS as u64) {
            self.is_damaged.store(true, Relaxed);
            self.pending.clear();
        }
        self.pending_bytes()
    }

    fn pending_bytes(&self) -> u64 {
        8 * self.pending.iter().sum::<u64>()
    }

    fn copy(&mut self, chunks: &mut Vec<Chunk>) {
        let connection = &self.connection;
        self.last_stacks.resize_with(self.read.len(), Arc::default);
        for (ring, (read, &len)) in
            self.read.iter_mut().zip(&self.pending).enumerate().filter(|(_, (_, len))| **len > 0)
        {
            let words = connection.copy(ring, *read, len as usize);
            chunks.push(Chunk {
                image: connection.image,
                ring,
                words,
                last_stack: self.last_stacks[ring].clone(),
                is_damaged: self.is_damaged.clone(),
            });
            *read = read.wrapping_add(len);
            connection.positions(ring).read.0.store(*read, Release);
            connection.was_used.store(true, Relaxed);
        }
    }
}
