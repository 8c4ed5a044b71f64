//! Reading ELF files that another process controls.
//!
//! They are read and not mapped, because a mapped file that shrinks kills its reader with SIGBUS.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
};

use object::{Architecture, LittleEndian, Object, ObjectSegment, ReadCache, read::elf::ElfFile64};

/// A parsed file.
pub type Elf<'a, 'file> = ElfFile64<'a, LittleEndian, &'a ReadCache<Cursor<'file>>>;

/// A position of our own in a file, since several threads read through one descriptor.
pub struct Cursor<'file> {
    file: &'file File,
    position: u64,
}

impl<'file> Cursor<'file> {
    pub fn new(file: &'file File) -> Self {
        Self { file, position: 0 }
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.file.read_at(buffer, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(delta) => self.file.metadata()?.len().saturating_add_signed(delta),
            SeekFrom::Current(delta) => self.position.saturating_add_signed(delta),
        };
        Ok(self.position)
    }
}

/// Calls `read` on the file, if it is a well-formed ELF file for this machine.
pub fn with<R>(file: &File, read: impl FnOnce(&Elf) -> Option<R>) -> Option<R> {
    let cache = ReadCache::new(Cursor::new(file));
    read(&Elf::parse(&cache).ok().filter(|elf| elf.architecture() == Architecture::X86_64)?)
}

/// The identity that the linker gave the file.
pub fn build_id(elf: &Elf) -> Option<Vec<u8>> {
    elf.build_id().ok()?.map(<[u8]>::to_vec)
}

struct Segment {
    offset: u64,
    len: u64,
    address: u64,
}

/// How offsets in a file relate to the addresses that its symbols and tables use.
#[derive(Default)]
pub struct Segments(Vec<Segment>);

impl Segments {
    pub fn of(elf: &Elf) -> Self {
        let segments = elf.segments().map(|segment| {
            let (offset, len) = segment.file_range();
            Segment { offset, len, address: segment.address() }
        });
        Self(segments.collect())
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.0.iter().find(|segment| offset.wrapping_sub(segment.offset) < segment.len)?;
        segment.address.checked_add(offset.wrapping_sub(segment.offset))
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.extent(address).map(|(offset, _)| offset)
    }

    /// The offset of `address`, and how many bytes of its segment follow.
    fn extent(&self, address: u64) -> Option<(u64, u64)> {
        let segment = self.0.iter().find(|segment| address.wrapping_sub(segment.address) < segment.len)?;
        let inside = address.wrapping_sub(segment.address);
        Some((segment.offset.checked_add(inside)?, segment.len - inside))
    }

    /// Up to `len` bytes from `address`: fewer if its segment ends first.
    pub fn read(&self, file: &File, address: u64, len: u64) -> Option<Vec<u8>> {
        let (offset, available) = self.extent(address)?;
        let len = len.min(available).min(file.metadata().ok()?.len().checked_sub(offset)?);
        let mut bytes = vec![0; usize::try_from(len).ok()?];
        file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }
}
