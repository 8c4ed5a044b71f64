//! Turning the entries of a process's rings into records, in order of time.
//!
//! Calls are far more than the kernel's records, so they are not sorted with those. They are passed on in runs, up to the
//! time of the next record that concerns their process.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use hashbrown::HashMap;
use memtrace_common::{
    record::{CodePiece, Header, flag, kind},
    recorder::{Call, entry, thread_of},
};

use super::last_stack::LastStack;

const HEADER_WORDS: usize = size_of::<Header>() / 8;

/// Of one record of calls, so that it stays in the processor's first cache.
const MAX_RUN_WORDS: usize = 1024;

/// Words that were copied from one ring.
pub struct Chunk {
    pub image: u64,
    pub ring: usize,
    pub words: Vec<u64>,
    /// What the ring's earlier chunks have left. Only the merge uses it.
    pub last_stack: Arc<Mutex<LastStack>>,
    /// Tells the drain to read no more from this process.
    pub is_damaged: Arc<AtomicBool>,
}

/// What is left of a chunk.
struct Cursor<'a> {
    chunk: &'a Chunk,
    words: &'a [u64],
    /// An entry with an earlier time keeps its place in the order, and is booked as of this.
    earliest: u64,
    /// No entry can be from later.
    latest: u64,
}

impl Cursor<'_> {
    #[inline]
    fn next_time(&self) -> Option<u64> {
        let time = self.words.first()? % (1 << entry::KIND_SHIFT);
        Some(time.min(self.latest))
    }
}

/// The chunks of one process.
#[derive(Default)]
struct Stream<'a> {
    cursors: Vec<Cursor<'a>>,
    /// The next time and the index of each that isn't empty.
    next: BinaryHeap<Reverse<(u64, usize)>>,
}

/// The entries of one batch, and those that the last one has left.
pub struct Streams<'a> {
    by_image: HashMap<u64, Stream<'a>>,
    /// The record that is being put together.
    buffer: Vec<u64>,
}

impl<'a> Streams<'a> {
    /// The batch has all that was committed in `times`. An entry with an earlier time can't have had any effect before then, so it
    /// counts as of then. One that was `held` can't be from later.
    pub fn new(held: &'a [Chunk], fresh: &'a [Chunk], times: std::ops::Range<u64>) -> Self {
        let mut by_image = HashMap::<u64, Stream>::new();
        for (chunks, latest) in [(held, times.end.saturating_sub(1)), (fresh, u64::MAX)] {
            for chunk in chunks {
                let stream = by_image.entry(chunk.image).or_default();
                let cursor = Cursor { chunk, words: &chunk.words, earliest: times.start, latest };
                stream.next.extend(cursor.next_time().map(|time| Reverse((time, stream.cursors.len()))));
                stream.cursors.push(cursor);
            }
        }
        Self { by_image, buffer: Vec::new() }
    }

    /// Passes on the entries that have to come before one of the kernel's records.
    #[inline]
    pub fn pass_on_before(&mut self, bytes: &[u8], record: &mut impl FnMut(&[u8])) {
        let Some(header) = bytes.get(..size_of::<Header>()).filter(|_| !self.by_image.is_empty()) else {
            return;
        };
        let header: &Header = bytemuck::from_bytes(header);
        // The end of a vfork child can close its parent's books.
        if matches!(header.kind, kind::EXEC | kind::EXIT) {
            self.pass_on_all(header.time, record);
        } else if let Some(stream) = self.by_image.get_mut(&header.image) {
            stream.pass_on(header.image, header.time, &mut self.buffer, record);
        }
    }

    pub fn pass_on_all(&mut self, until: u64, record: &mut impl FnMut(&[u8])) {
        for (&image, stream) in &mut self.by_image {
            stream.pass_on(image, until, &mut self.buffer, record);
        }
    }

    /// What has not been passed on.
    pub fn into_rest(self) -> Vec<Chunk> {
        let of_image = |(image, stream): (u64, Stream<'a>)| {
            let cursors = stream.cursors.into_iter().filter(|cursor| !cursor.words.is_empty());
            cursors.map(move |cursor| Chunk {
                image,
                ring: cursor.chunk.ring,
                words: cursor.words.into(),
                last_stack: cursor.chunk.last_stack.clone(),
                is_damaged: cursor.chunk.is_damaged.clone(),
            })
        };
        self.by_image.into_iter().flat_map(of_image).collect()
    }
}

impl Stream<'_> {
    fn pass_on(&mut self, image: u64, until: u64, buffer: &mut Vec<u64>, record: &mut impl FnMut(&[u8])) {
        let mut output = Output { image, buffer, record };
        while let Some(&Reverse((time, index))) = self.next.peek().filter(|next| next.0.0 < until) {
            self.next.pop();
            // Of two chunks with the same time, the one that was held goes first.
            let bound = self
                .next
                .peek()
                .map_or(until, |&Reverse((time, other))| until.min(time + u64::from(index < other)));
            let cursor = &mut self.cursors[index];
            let mut next_time = Some(time);
            while let Some(time) = next_time.filter(|&time| time < bound) {
                let time = time.max(cursor.earliest);
                cursor.words = output.take(cursor.words, cursor.chunk, time).unwrap_or_else(|| {
                    cursor.chunk.is_damaged.store(true, Relaxed);
                    output.note_damage(time);
                    &[]
                });
                next_time = cursor.next_time();
            }
            self.next.extend(next_time.map(|time| Reverse((time, index))));
        }
        output.flush();
    }
}

/// Makes one process's records.
struct Output<'a, R> {
    image: u64,
    /// Empty, or a record of calls.
    buffer: &'a mut Vec<u64>,
    record: &'a mut R,
}

impl<R: FnMut(&[u8])> Output<'_, R> {
    /// Takes the first entry, and returns the words after it. `None` if it makes no sense.
    #[inline]
    fn take<'w>(&mut self, words: &'w [u64], chunk: &Chunk, time: u64) -> Option<&'w [u64]> {
        let thread = thread_of(chunk.ring);
        let header = |kind| Header { time, image: chunk.image, tid: thread, kind, flags: 0 };
        let kind = words.first()? >> entry::KIND_SHIFT;
        let (address, size, stack, rest) = match (kind, words) {
            (entry::ALLOCATE | entry::REALLOCATE, [_, address, size, stack, rest @ ..]) => {
                (*address, *size, *stack, rest)
            }
            (entry::FREE | entry::RESIZE, [_, address, rest @ ..]) if *address != 0 => (*address, 0, 0, rest),
            (entry::RESIZE_FREED, [_, _, rest @ ..]) => (0, 0, 0, rest),
            (entry::CODE, [_, len, rest @ ..]) => {
                let (piece, rest) = rest.split_at_checked(len.div_ceil(8) as usize)?;
                return self.pass_on_code(piece, *len as usize, header(kind::CODE_PIECE)).map(|()| rest);
            }
            (entry::STACK, [_, rest @ ..]) => {
                self.flush();
                return chunk.last_stack.lock().ok()?.change(rest, header(kind::STACK), self.record);
            }
            _ => return None,
        };
        if self.buffer.is_empty() {
            let header = Header { time, image: self.image, tid: 0, kind: kind::CALLS, flags: 0 };
            self.buffer.extend(bytemuck::cast::<_, [u64; HEADER_WORDS]>(header));
        }
        self.buffer.extend(bytemuck::cast::<_, [u64; 5]>(Call {
            time,
            address,
            size,
            stack,
            thread,
            kind: kind as u32,
        }));
        if self.buffer.len() >= MAX_RUN_WORDS {
            self.flush();
        }
        Some(rest)
    }

    /// Passes on a piece of `len` bytes with the header `own`, so that it can't reach beyond its own process. `None` if no
    /// recorder would have written it.
    fn pass_on_code(&mut self, words: &[u64], len: usize, own: Header) -> Option<()> {
        (len >= size_of::<CodePiece>()).then_some(())?;
        self.flush();
        self.buffer.extend_from_slice(words);
        let bytes = &mut bytemuck::cast_slice_mut(self.buffer)[..len];
        let piece: &mut CodePiece = bytemuck::from_bytes_mut(&mut bytes[..size_of::<CodePiece>()]);
        piece.header = Header { flags: piece.header.flags & flag::LAST_PIECE, ..own };
        let passed = matches!(piece.width, 1 | 2 | 4).then(|| (self.record)(bytes));
        self.buffer.clear();
        passed
    }

    fn flush(&mut self) {
        if !self.buffer.is_empty() {
            (self.record)(bytemuck::cast_slice(self.buffer));
            self.buffer.clear();
        }
    }

    #[cold]
    fn note_damage(&mut self, time: u64) {
        self.flush();
        (self.record)(bytemuck::bytes_of(&Header {
            time,
            image: self.image,
            tid: 0,
            kind: kind::RINGS_DAMAGED,
            flags: 0,
        }));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    const IMAGE: u64 = 7;

    fn frees(ring: usize, frees: &[(u64, u64)]) -> Chunk {
        let words =
            frees.iter().flat_map(|&(time, address)| [entry::FREE << entry::KIND_SHIFT | time, address]);
        Chunk {
            image: IMAGE,
            ring,
            words: words.collect(),
            last_stack: Arc::default(),
            is_damaged: Arc::default(),
        }
    }

    /// The time and the address of each call before `until`.
    fn calls(streams: &mut Streams, until: u64) -> Vec<(u64, u64)> {
        let mut found = Vec::new();
        streams.pass_on_all(until, &mut |record| {
            let calls: &[Call] = bytemuck::cast_slice(&record[size_of::<Header>()..]);
            found.extend(calls.iter().map(|call| (call.time, call.address)));
        });
        found
    }

    #[test]
    fn threads_are_merged_by_time_and_later_entries_wait_for_the_next_batch() {
        let first = [frees(0, &[(11, 1), (14, 4), (25, 6)]), frees(1, &[(12, 2), (13, 3), (15, 5)])];
        let mut streams = Streams::new(&[], &first, 10..20);
        assert_eq!(calls(&mut streams, 13), [(11, 1), (12, 2)]);
        assert_eq!(calls(&mut streams, 20), [(13, 3), (14, 4), (15, 5)]);
        let held = streams.into_rest();
        let second = [frees(0, &[(25, 7)]), frees(1, &[(19, 9)])];
        assert_eq!(calls(&mut Streams::new(&held, &second, 20..30), 30), [(20, 9), (25, 6), (25, 7)]);
    }

    #[test]
    fn entries_that_are_committed_late_keep_their_order() {
        let late = [frees(0, &[(18, 2)]), frees(1, &[(15, 1)])];
        assert_eq!(calls(&mut Streams::new(&[], &late, 20..30), 30), [(20, 1), (20, 2)]);
    }

    #[test]
    fn an_entry_from_the_far_future_is_held_only_once() {
        let held = [frees(0, &[(1 << 50, 1)])];
        let mut streams = Streams::new(&held, &[], 20..30);
        assert_eq!(calls(&mut streams, 30), [(29, 1)]);
        assert!(streams.into_rest().is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_words_give_only_records_of_their_own_process(
            entries in vec((0..8u64, 0..300u64, 0..40u64, vec(prop_oneof![0..5u64, any::<u64>()], 0..40)), 1..8),
        ) {
            let words = entries.into_iter().flat_map(|(kind, len, record_kind, rest)| {
                [kind << entry::KIND_SHIFT, len, (len % 5) << 16, record_kind % 4, record_kind << 32].into_iter().chain(rest)
            });
            let held = [Chunk { image: IMAGE, ring: 3, words: words.collect(), last_stack: Arc::default(), is_damaged: Arc::default() }];
            let mut streams = Streams::new(&held, &[], 20..30);
            streams.pass_on_all(30, &mut |record| {
                let header: &Header = bytemuck::from_bytes(&record[..size_of::<Header>()]);
                assert!(header.image == IMAGE && (20..30).contains(&header.time));
                assert!([kind::CALLS, kind::STACK, kind::PYTHON_STACK, kind::CODE_PIECE, kind::RINGS_DAMAGED].contains(&header.kind));
            });
            prop_assert!(streams.into_rest().is_empty());
        }
    }
}
