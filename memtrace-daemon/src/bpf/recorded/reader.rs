//! Emptying the recorders' rings, on the drain's thread.

use std::sync::{
    Arc,
    atomic::Ordering::{Acquire, Relaxed, Release},
    mpsc,
};

use memtrace_common::{
    record::{Header, flag, kind},
    recorder::RING_WORDS,
};

use super::{Bulletin, Chunk, Connection};

/// How far one process's rings have been read. The positions in the shared memory can't be trusted for that.
struct Reader {
    connection: Arc<Connection>,
    read: Vec<u64>,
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
    pub fn drain(&mut self, complete_until: u64, mut record: impl FnMut(&[u8])) -> Vec<Chunk> {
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
            self.readers.push(Reader { connection, read: Vec::new(), lost: 0 });
        }
        let mut chunks = Vec::new();
        self.readers.retain_mut(|reader| {
            let was_open = !reader.connection.is_closed();
            // This early, so that the record comes before that of the process's end.
            let time = complete_until.max(reader.connection.since);
            let header =
                Header { time, image: reader.connection.image, tid: 0, kind: kind::CALLS_LOST, flags: 0 };
            if let lost @ 1.. = reader.take_losses() {
                record(&[bytemuck::bytes_of(&header), &lost.to_ne_bytes()].concat());
            }
            let is_sound = reader.drain(&mut chunks).is_some();
            if !is_sound {
                record(bytemuck::bytes_of(&Header { kind: kind::RINGS_DAMAGED, ..header }));
                reader.connection.close();
            }
            was_open && is_sound
        });
        chunks
    }
}

impl Reader {
    fn take_losses(&mut self) -> u64 {
        let total = self.connection.lost().load(Relaxed);
        total.wrapping_sub(std::mem::replace(&mut self.lost, total))
    }

    /// `None` if a ring claims to hold more than it can.
    fn drain(&mut self, chunks: &mut Vec<Chunk>) -> Option<()> {
        let connection = &self.connection;
        self.read.resize(self.read.len().max(connection.rings_used()), 0);
        for (ring, read) in self.read.iter_mut().enumerate() {
            let positions = connection.positions(ring);
            let written = positions.written.0.load(Acquire);
            let len = Some(written.wrapping_sub(*read) as usize).filter(|&len| len <= RING_WORDS)?;
            if len > 0 {
                chunks.push(Chunk {
                    image: connection.image,
                    ring,
                    words: connection.copy(ring, *read, len),
                });
                *read = written;
                positions.read.0.store(written, Release);
            }
        }
        Some(())
    }
}
