//! A reader of DWARF that keeps the parsers from overflowing the stack.
//!
//! addr2line recurses for each level of inlined calls, and a file can nest them without end, at one byte each. An overflow
//! would abort the process. Each entry starts with a LEB128 number, so reading one fails once the stack has grown too deep.

use std::{borrow::Cow, cell::Cell};

use gimli::{EndianSlice, LittleEndian, Reader, ReaderOffsetId, Result};

/// A quarter of a thread's usual stack, and room for hundreds of levels.
const MAX_STACK: usize = 512 << 10;

thread_local! {
    static LOWEST_ADDRESS: Cell<usize> = const { Cell::new(0) };
}

#[inline(always)]
fn stack_address() -> usize {
    let local = 0_u8;
    (&raw const local).addr()
}

/// Gives the parsers in `work` a limited amount of stack.
pub fn with_limited_stack<R>(work: impl FnOnce() -> R) -> R {
    LOWEST_ADDRESS.set(stack_address().saturating_sub(MAX_STACK));
    let result = work();
    LOWEST_ADDRESS.set(0);
    result
}

#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a>(EndianSlice<'a, LittleEndian>);

impl<'a> Bytes<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(EndianSlice::new(bytes, LittleEndian))
    }

    pub fn slice(&self) -> &'a [u8] {
        self.0.slice()
    }

    pub fn text(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.slice())
    }
}

impl Reader for Bytes<'_> {
    type Endian = LittleEndian;
    type Offset = usize;

    #[inline]
    fn read_uleb128(&mut self) -> Result<u64> {
        if stack_address() < LOWEST_ADDRESS.get() { Err(gimli::Error::Io) } else { self.0.read_uleb128() }
    }

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        Reader::len(&self.0)
    }

    fn empty(&mut self) {
        self.0.empty();
    }

    fn truncate(&mut self, len: usize) -> Result<()> {
        self.0.truncate(len)
    }

    fn offset_from(&self, base: &Self) -> usize {
        Reader::offset_from(&self.0, &base.0)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        self.0.offset_id()
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        self.0.lookup_offset_id(id)
    }

    fn find(&self, byte: u8) -> Result<usize> {
        Reader::find(&self.0, byte)
    }

    fn skip(&mut self, len: usize) -> Result<()> {
        self.0.skip(len)
    }

    fn split(&mut self, len: usize) -> Result<Self> {
        Reader::split(&mut self.0, len).map(Self)
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        self.0.to_slice()
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        Reader::to_string(&self.0)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(self.text())
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        Reader::read_slice(&mut self.0, buffer)
    }
}

#[cfg(test)]
mod tests {
    use gimli::{Dwarf, SectionId};

    use super::*;

    /// Looks up an address in a function under so many levels of inlined calls.
    fn is_parsed(levels: usize) -> bool {
        // A unit and a function, each with a start and a length, and an inlined call with no attributes.
        let with_range = |code, tag| [code, tag, 1, 0x11, 0x01, 0x12, 0x0b, 0, 0];
        let abbreviations = [&with_range(1, 0x11)[..], &with_range(2, 0x2e), &[3, 0x1d, 1, 0, 0, 0]].concat();
        let entry = |code| [code, 8, 0, 0, 0, 0, 0, 0, 0, 16];
        let unit = [&[4, 0, 0, 0, 0, 0, 8][..], &entry(1), &entry(2), &vec![3; levels], &vec![0; levels + 2]]
            .concat();
        let info = [&(unit.len() as u32).to_le_bytes()[..], &unit].concat();
        let section = |id| match id {
            SectionId::DebugAbbrev => Result::Ok(Bytes::new(&abbreviations)),
            SectionId::DebugInfo => Ok(Bytes::new(&info)),
            _ => Ok(Bytes::new(&[])),
        };
        let context = addr2line::Context::from_dwarf(Dwarf::load(section).unwrap()).unwrap();
        with_limited_stack(|| context.find_frames(10).skip_all_loads().is_ok())
    }

    #[test]
    fn calls_that_nest_without_end_are_an_error_and_no_overflow() {
        assert!(is_parsed(150));
        assert!(!is_parsed(1_000_000));
    }
}
