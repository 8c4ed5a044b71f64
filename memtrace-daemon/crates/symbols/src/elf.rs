//! The parts of an ELF file that names come from. Each is read by itself, so that a damaged one spoils no other.

use std::{ffi::CStr, path::Path};

use gimli::Reader;
use object::{
    LittleEndian as LE,
    elf::{
        ELF_NOTE_GNU, ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD, EM_AARCH64, EM_X86_64, FileHeader64,
        NT_GNU_BUILD_ID, PT_LOAD, ProgramHeader64, SHT_NOBITS, SectionHeader64,
    },
    read::elf::{FileHeader, ProgramHeader, SectionHeader, SectionTable},
};

use crate::{build_id::BuildId, store::Store};

/// The most that a table of symbols may take, and a file inside a file. In a file of holes, one can have any length.
pub const MAX_TABLE_LEN: u64 = 256 << 20;

/// The same for the number of sections or segments, and for the notes in one.
const MAX_HEADERS: usize = 1 << 20;
const MAX_NOTES: usize = 64;

/// An ELF file for x86-64 or aarch64.
#[derive(Clone, Copy)]
pub struct Elf<'a> {
    pub bytes: &'a [u8],
    pub sections: SectionTable<'a, FileHeader64<LE>>,
    pub segments: &'a [ProgramHeader64<LE>],
}

/// A section's contents, as the file has them.
pub enum Section<'a> {
    Plain(&'a [u8]),
    /// With the length that it claims to have once it is unpacked.
    Zlib(&'a [u8], u64),
    Zstd(&'a [u8], u64),
    Damaged,
}

impl<'a> Section<'a> {
    /// The memory that [`Self::read`] takes.
    pub fn unpacked_len(&self) -> u64 {
        if let Self::Zlib(_, len) | Self::Zstd(_, len) = self { *len } else { 0 }
    }

    pub fn read(&self, store: &'a Store) -> Option<&'a [u8]> {
        match *self {
            Self::Plain(bytes) => Some(bytes),
            Self::Zlib(bytes, len) => store.unpack(flate2::bufread::ZlibDecoder::new(bytes), len, len),
            Self::Zstd(bytes, len) => store.unpack(zstd::Decoder::with_buffer(bytes).ok()?, len, len),
            Self::Damaged => None,
        }
    }
}

#[cfg(unix)]
pub fn path(bytes: &[u8]) -> &Path {
    Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes))
}

/// No file here can have a name that is not UTF-8.
#[cfg(not(unix))]
pub fn path(bytes: &[u8]) -> &Path {
    Path::new(str::from_utf8(bytes).unwrap_or_default())
}

/// Splits off a name that ends with a NUL.
fn split_name(bytes: &[u8]) -> Option<(&Path, &[u8])> {
    let name = CStr::from_bytes_until_nul(&bytes[..bytes.len().min(4096)]).ok()?.to_bytes();
    Some((path(name), &bytes[name.len() + 1..]))
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = FileHeader64::<LE>::parse(bytes)
            .ok()
            .filter(|it| matches!(it.e_machine(LE), EM_AARCH64 | EM_X86_64))?;
        let sections = header.sections(LE, bytes).ok().filter(|it| it.len() <= MAX_HEADERS);
        let segments = header.program_headers(LE, bytes).ok().filter(|it| it.len() <= MAX_HEADERS);
        Some(Self { bytes, sections: sections.unwrap_or_default(), segments: segments.unwrap_or_default() })
    }

    fn header(&self, name: &str) -> Option<&'a SectionHeader64<LE>> {
        let (_, header) = self.sections.section_by_name(LE, name.as_bytes())?;
        (header.sh_type(LE) != SHT_NOBITS).then_some(header)
    }

    fn raw(&self, name: &str) -> Option<&'a [u8]> {
        self.header(name)?.data(LE, self.bytes).ok()
    }

    pub fn section(&self, name: &str) -> Option<Section<'a>> {
        let Some(header) = self.header(name) else {
            // Before ELF had a flag for it, a compressed section had another name, and a header of its own.
            let (header, packed) =
                self.raw(&format!(".z{}", name.strip_prefix('.')?))?.split_at_checked(12)?;
            let len = u64::from_be_bytes(header.strip_prefix(b"ZLIB")?.try_into().ok()?);
            return Some(Section::Zlib(packed, len));
        };
        let contents = || {
            let bytes = header.data(LE, self.bytes).ok()?;
            let Some((header, ..)) = header.compression(LE, self.bytes).ok()? else {
                return Some(Section::Plain(bytes));
            };
            let packed = bytes.get(size_of_val(header)..)?;
            match header.ch_type.get(LE) {
                ELFCOMPRESS_ZLIB => Some(Section::Zlib(packed, header.ch_size.get(LE))),
                ELFCOMPRESS_ZSTD => Some(Section::Zstd(packed, header.ch_size.get(LE))),
                _ => None,
            }
        };
        Some(contents().unwrap_or(Section::Damaged))
    }

    pub fn has_dwarf(&self) -> bool {
        self.section(".debug_info").is_some()
    }

    /// What is loaded at `address`, up to the end of its segment.
    pub fn loaded_at(&self, address: u64) -> Option<&'a [u8]> {
        self.segments.iter().filter(|it| it.p_type(LE) == PT_LOAD).find_map(|segment| {
            let inside = usize::try_from(address.checked_sub(segment.p_vaddr(LE))?).ok()?;
            segment.data(LE, self.bytes).ok()?.get(inside..).filter(|rest| !rest.is_empty())
        })
    }

    pub fn build_id(&self) -> Option<BuildId> {
        let in_sections = self.sections.iter().filter_map(|it| it.notes(LE, self.bytes).ok()?);
        let in_segments = self.segments.iter().filter_map(|it| it.notes(LE, self.bytes).ok()?);
        let mut notes =
            in_sections.chain(in_segments).take(16).flat_map(|it| it.map_while(Result::ok).take(MAX_NOTES));
        BuildId::new(notes.find(|it| it.name() == ELF_NOTE_GNU && it.n_type(LE) == NT_GNU_BUILD_ID)?.desc())
    }

    /// The name of its debug file, with no folder, and that file's checksum.
    pub fn debug_link(&self) -> Option<(&'a Path, u32)> {
        let (name, rest) = split_name(self.raw(".gnu_debuglink")?)?;
        Some((Path::new(name.file_name()?), u32::from_le_bytes(*rest.last_chunk()?)))
    }

    /// The path and the identity of the file that dwz has moved shared debug information to.
    pub fn supplement_link(&self) -> Option<(&'a Path, Option<BuildId>)> {
        let gnu = || split_name(self.raw(".gnu_debugaltlink")?).map(|(path, id)| (path, BuildId::new(id)));
        gnu().or_else(|| self.debug_sup().filter(|(path, _)| !path.as_os_str().is_empty()))
    }

    /// What [`Self::supplement_link`] knows this file by.
    pub fn supplement_id(&self) -> Option<BuildId> {
        self.build_id().or_else(|| self.debug_sup()?.1)
    }

    /// DWARF 5's form of that link: a version, a flag, the path, and the identity after its length.
    fn debug_sup(&self) -> Option<(&'a Path, Option<BuildId>)> {
        let (path, rest) = split_name(self.raw(".debug_sup")?.get(3..)?)?;
        let mut rest = gimli::EndianSlice::new(rest, gimli::LittleEndian);
        let len = usize::try_from(rest.read_uleb128().ok()?).ok()?;
        Some((path, rest.slice().get(..len).and_then(BuildId::new)))
    }

    /// The small file of symbols that Fedora and RHEL leave in a stripped file.
    pub fn mini_debug_info(&self, store: &'a Store) -> Option<Self> {
        // Enough for the dictionary of `xz -9`.
        const MAX_DECODER_KIB: u32 = 80 << 10;
        let decoder =
            lzma_rust2::XzReader::new_mem_limit(self.raw(".gnu_debugdata")?, false, MAX_DECODER_KIB);
        Self::parse(store.unpack(decoder, 0, MAX_TABLE_LEN)?)
    }
}
