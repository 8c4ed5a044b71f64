//! How offsets in an ELF file relate to the addresses that its symbols and tables use.

use std::ops::Range;

/// A part of a file that is loaded in one piece.
#[derive(Clone, Debug)]
pub struct Segment {
    /// Where it starts in the file.
    pub offset: u64,
    /// How many bytes of the file it has.
    pub len: u64,
    /// Where it starts, as the file counts addresses.
    pub address: u64,
    /// Whether it holds code.
    pub executable: bool,
}

/// A file's segments. Empty for a file that is no ELF file for this machine.
#[derive(Clone, Debug, Default)]
pub struct Segments(pub Vec<Segment>);

impl Segments {
    /// The address of an offset, if that is loaded.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.0.iter().find(|segment| offset.wrapping_sub(segment.offset) < segment.len)?;
        segment.address.checked_add(offset.wrapping_sub(segment.offset))
    }

    /// The addresses of each executable segment, and its offset.
    pub fn code(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.0
            .iter()
            .filter(|it| it.executable)
            .map(|it| (it.address..it.address.saturating_add(it.len), it.offset))
    }

    /// The offset of an address, if the file has its contents.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.extent(address).map(|(offset, _)| offset)
    }

    /// The offset of `address`, and how many bytes of its segment follow.
    pub fn extent(&self, address: u64) -> Option<(u64, u64)> {
        let segment = self.0.iter().find(|segment| address.wrapping_sub(segment.address) < segment.len)?;
        let inside = address.wrapping_sub(segment.address);
        Some((segment.offset.checked_add(inside)?, segment.len - inside))
    }
}
