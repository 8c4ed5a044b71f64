//! Reading ELF files that another process controls.
//!
//! They are read and not mapped, because a mapped file that shrinks kills its reader with SIGBUS.

mod failures;
mod symbols;

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::{ControlFlow, Range},
    os::unix::fs::FileExt,
};

use memtrace_core::file::{Segment, Segments};
use object::{
    LittleEndian, Object, ObjectKind, ObjectSegment, ReadCache, Relocation, RelocationTarget,
    elf::{DF_1_PIE, DT_FLAGS_1, ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID, PT_INTERP, STT_FUNC},
    read::elf::{Dyn, ElfFile64, FileHeader, ProgramHeader, SectionHeader, Sym},
};

use self::failures::noted;
pub use self::{failures::unless_reads_fail, symbols::Symbols};

/// The most of one table that is held in memory.
const MAX_TABLE_LEN: u64 = 256 << 20;

/// How much [`scan`] reads at a time.
const PIECE_LEN: u64 = 2 << 20;

/// A parsed file.
pub type Elf<'a, 'file> = ElfFile64<'a, LittleEndian, Bounded<'a, 'file>>;

/// A file's bytes, without any table that is too long to be real. In a file of holes, one can have any length.
#[derive(Clone, Copy)]
pub struct Bounded<'a, 'file>(&'a ReadCache<Cursor<'file>>);

impl<'a> object::ReadRef<'a> for Bounded<'a, '_> {
    fn len(self) -> Result<u64, ()> {
        self.0.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        if size > MAX_TABLE_LEN { Err(()) } else { self.0.read_bytes_at(offset, size) }
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.0.read_bytes_at_until(range, delimiter)
    }
}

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
        let len = noted(self.file.read_at(buffer, self.position))?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::End(delta) => noted(self.file.metadata())?.len().saturating_add_signed(delta),
            SeekFrom::Current(delta) => self.position.saturating_add_signed(delta),
        };
        Ok(self.position)
    }
}

/// Calls `read` on the file, if it is a well-formed ELF file for this machine.
pub fn with<R>(file: &File, read: impl FnOnce(&Elf) -> Option<R>) -> Option<R> {
    let cache = ReadCache::new(Cursor::new(file));
    read(&Elf::parse(Bounded(&cache)).ok().filter(|elf| elf.architecture() == crate::arch::ARCHITECTURE)?)
}

/// The width of an ELF file's addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Bits32,
    Bits64,
}

/// `None` unless the file begins as an ELF file does.
pub fn class(file: &File) -> Option<Class> {
    let mut start = [0; 5];
    noted(file.read_exact_at(&mut start, 0)).ok()?;
    match &start {
        b"\x7fELF\x01" => Some(Class::Bits32),
        b"\x7fELF\x02" => Some(Class::Bits64),
        _ => None,
    }
}

/// Reads `range` of a file in pieces, each with its offset, until `visit` says that it is done. Each piece has the first
/// `overlap` bytes of the next one too. False if the file ends first, or can't be read.
pub fn scan(
    file: &File,
    range: Range<u64>,
    overlap: u64,
    mut visit: impl FnMut(u64, &[u8]) -> ControlFlow<()>,
) -> bool {
    let mut piece = Vec::new();
    for start in range.clone().step_by(PIECE_LEN as usize) {
        piece.resize((range.end - start).min(PIECE_LEN + overlap) as usize, 0);
        if noted(file.read_exact_at(&mut piece, start)).is_err() {
            return false;
        }
        // In a file of holes, a range can have any length. No real table or code has so many zeros.
        if visit(start, &piece).is_break() || piece.iter().all(|&byte| byte == 0) {
            break;
        }
    }
    true
}

/// The identity that the linker gave the file. Unlike [`with`], this reads no table of symbols.
pub fn build_id(file: &File) -> Option<Vec<u8>> {
    let cache = ReadCache::new(Cursor::new(file));
    let data = Bounded(&cache);
    let endian = LittleEndian;
    let header = FileHeader64::<LittleEndian>::parse(data).ok()?;
    let in_sections =
        header.section_headers(endian, data).ok()?.iter().filter_map(|it| it.notes(endian, data).ok()?);
    let in_segments =
        header.program_headers(endian, data).ok()?.iter().filter_map(|it| it.notes(endian, data).ok()?);
    let mut notes = in_sections.chain(in_segments).take(16).flat_map(|notes| notes.map_while(Result::ok));
    let note = notes.find(|note| note.name() == ELF_NOTE_GNU && note.n_type(endian) == NT_GNU_BUILD_ID)?;
    Some(note.desc().into())
}

pub fn segments(elf: &Elf) -> Segments {
    let segments = elf.segments().map(|segment| {
        let (offset, len) = segment.file_range();
        Segment { offset, len, address: segment.address(), executable: segment.permissions().executable() }
    });
    Segments(segments.collect())
}

/// Up to `len` bytes from `address`: fewer if its segment ends first.
pub fn read_at(file: &File, segments: &Segments, address: u64, len: u64) -> Option<Vec<u8>> {
    let (offset, available) = segments.extent(address)?;
    let len = len.min(available).min(noted(file.metadata()).ok()?.len().checked_sub(offset)?);
    let mut bytes = vec![0; usize::try_from(len).ok()?];
    noted(file.read_exact_at(&mut bytes, offset)).ok()?;
    Some(bytes)
}

/// Whether the file is a program, and not a library.
pub fn is_program(elf: &Elf) -> bool {
    let endian = elf.endian();
    elf.kind() == ObjectKind::Executable
        || elf.elf_program_headers().iter().any(|header| header.p_type(endian) == PT_INTERP)
        || elf
            .elf_program_headers()
            .iter()
            .filter_map(|header| header.dynamic(endian, elf.data()).ok()?)
            .flatten()
            .any(|entry| entry.d_tag(endian) == DT_FLAGS_1 && entry.d_val(endian) & u64::from(DF_1_PIE) != 0)
}

/// The name of the symbol whose address the dynamic linker stores at `slot`, and its addresses if the file defines it.
pub fn import_at<'a>(elf: &Elf<'a, '_>, slot: u64) -> Option<(&'a [u8], Option<Range<u64>>)> {
    let (_, relocation) = elf.dynamic_relocations()?.find(|&(address, _)| address == slot)?;
    import_of(elf, &relocation)
}

/// The same for the slot that a relocation fills.
pub fn import_of<'a>(elf: &Elf<'a, '_>, relocation: &Relocation) -> Option<(&'a [u8], Option<Range<u64>>)> {
    let RelocationTarget::Symbol(index) = relocation.target() else { return None };
    let table = elf.elf_dynamic_symbol_table();
    let endian = elf.endian();
    let symbol = table.symbol(index).ok()?;
    let start = symbol.st_value(endian);
    let is_own = !symbol.is_undefined(endian) && symbol.st_type() == STT_FUNC;
    let addresses = is_own.then(|| start..start.saturating_add(symbol.st_size(endian)));
    Some((table.symbol_name(endian, symbol).ok()?, addresses))
}
