//! The memory that a resolver borrows from: mapped files, and what has been unpacked of them.

use std::{cell::Cell, fs::File, io::Read};

use memmap2::Mmap;
use typed_arena::Arena;

/// Keeps bytes until it is dropped. It holds no descriptor.
pub struct Store {
    maps: Arena<Mmap>,
    buffers: Arena<Vec<u8>>,
    room: Cell<u64>,
}

impl Store {
    /// `room` is the most that it unpacks.
    pub fn new(room: u64) -> Self {
        Self { maps: Arena::new(), buffers: Arena::new(), room: room.into() }
    }

    pub(crate) fn map(&self, file: &File) -> Option<&[u8]> {
        // SAFETY: the parsers check every offset against the mapping's length, which stays, so a file that changes gives
        // no more than wrong results. The crate's documentation warns of one that shrinks.
        unsafe { Mmap::map(file) }.ok().map(|map| &**self.maps.alloc(map))
    }

    /// How much more it can unpack.
    pub(crate) fn room(&self) -> u64 {
        self.room.get()
    }

    /// All that `decoder` gives, unless that is more than `max_len` or than there is room for.
    pub(crate) fn unpack(&self, decoder: impl Read, expected_len: u64, max_len: u64) -> Option<&[u8]> {
        let max_len = max_len.min(self.room());
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(usize::try_from(expected_len.min(max_len)).ok()?.checked_add(1)?).ok()?;
        let len = decoder.take(max_len.saturating_add(1)).read_to_end(&mut bytes).ok()? as u64;
        (len <= max_len).then(|| {
            self.room.set(self.room() - len);
            &**self.buffers.alloc(bytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::repeat;

    use super::*;

    #[test]
    fn an_endless_stream_is_cut_off_and_takes_no_room() {
        let store = Store::new(100);
        assert_eq!(store.unpack(repeat(1), 0, u64::MAX), None);
        assert_eq!(store.unpack(repeat(1).take(61), 60, 60), None);
        assert_eq!(store.unpack(repeat(1).take(60), 60, 60).map(<[u8]>::len), Some(60));
        assert_eq!(store.unpack(repeat(1).take(41), 41, 41), None);
    }
}
