//! Finding the separate file that holds a binary's debug information, in the places where gdb looks.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use memtrace_core::file::MappedFile;
use object::{Object, ObjectSection};

use crate::{
    elf::{self, Elf},
    linux::file::{open_regular, path_of},
};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// The most that a file may hold in compressed sections, which are unpacked in memory.
const MAX_UNPACKED: u64 = 2 << 30;

/// The longest file that is read from end to end for its checksum. A file of holes can have any length.
const MAX_CHECKSUMMED: u64 = 1 << 30;

/// The sections that name another file: where the name starts, and how long that file may be.
const LINKS: [(&str, usize, u64); 3] =
    [(".gnu_debuglink", 0, MAX_CHECKSUMMED), (".gnu_debugaltlink", 0, u64::MAX), (".debug_sup", 3, u64::MAX)];

/// Only a file that provably belongs to the binary is returned: a stale one would give wrong lines.
pub fn find(binary: &MappedFile, contents: &File, extra_folders: &[PathBuf]) -> Option<File> {
    let folders = || extra_folders.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_FOLDER)]);
    let link = elf::with(contents, |elf| {
        let (name, checksum) = elf.gnu_debuglink().ok()??;
        Some((Path::new(OsStr::from_bytes(name)).file_name()?.to_owned(), checksum))
    });

    let build_id = binary.info().and_then(|info| info.build_id.as_deref());
    let mut places = Vec::new();
    if let Some([first, rest @ ..]) = build_id {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        places.extend(folders().map(|folder| folder.join(format!(".build-id/{first:02x}/{rest}.debug"))));
    }
    if let (Some((name, _)), Some(home)) = (&link, binary.path.parent()) {
        places.extend([home.join(name), home.join(".debug").join(name)]);
        let relative = home.strip_prefix("/").unwrap_or(home);
        places.extend(folders().flat_map(|folder| [folder.join(relative).join(name), folder.join(name)]));
    }
    let belongs = |candidate: &File| match build_id {
        Some(id) => elf::build_id(candidate).as_deref() == Some(id),
        None => link.as_ref().is_some_and(|(_, expected)| checksum(candidate) == Some(*expected)),
    };
    let candidates =
        places.iter().filter(|place| **place != binary.path).filter_map(|place| open_regular(place));
    candidates.filter(belongs).find(is_safe)
}

/// Whether blazesym can be trusted with the file's DWARF.
pub fn is_safe(file: &File) -> bool {
    unpacked_size(file).is_some()
}

/// The memory that blazesym may take to unpack the compressed sections of a file, and of those that it links to.
///
/// `None` if it can't be trusted with them. It allocates whatever a compressed section claims to need, and opens
/// whatever the file links to, which could be a FIFO or a device.
pub fn unpacked_size(file: &File) -> Option<u64> {
    let of_link = |place: PathBuf, max_len| {
        if !place.exists() {
            return Some(0);
        }
        let linked = open_regular(&place).filter(|it| it.metadata().is_ok_and(|it| it.len() <= max_len))?;
        elf::with(&linked, own_unpacked_size)
    };
    let path = fs::read_link(path_of(file)).unwrap_or_default();
    elf::with(file, |elf| {
        let mut size = own_unpacked_size(elf)?;
        for (section, start, max_len) in LINKS {
            let Some(section) = elf.section_by_name(section) else { continue };
            let name = section.data().ok()?.get(start..)?.split(|&byte| byte == 0).next()?;
            let mut places =
                link_folders(&path).filter(|_| !name.is_empty()).map(|it| it.join(OsStr::from_bytes(name)));
            size += places.try_fold(0, |largest: u64, place| Some(largest.max(of_link(place, max_len)?)))?;
        }
        Some(size)
    })
}

/// Where blazesym looks for what the file at `path` links to.
fn link_folders(path: &Path) -> impl Iterator<Item = PathBuf> {
    let mirrored = path.ancestors().skip(1).filter_map(|folder| folder.strip_prefix("/").ok());
    let mirrored =
        mirrored.flat_map(|folder| [SYSTEM_FOLDER, "/lib/debug"].map(|root| Path::new(root).join(folder)));
    mirrored.chain(path.parent().map(PathBuf::from))
}

fn own_unpacked_size(elf: &Elf) -> Option<u64> {
    let ranges = elf.sections().map(|section| section.compressed_file_range().ok());
    let unpacked = ranges.map(|range| match range {
        Some(range) if range.format == object::CompressionFormat::None => 0,
        range => range.map_or(u64::MAX, |range| range.uncompressed_size),
    });
    Some(unpacked.fold(0, u64::saturating_add)).filter(|&size| size <= MAX_UNPACKED)
}

fn checksum(file: &File) -> Option<u32> {
    file.metadata().ok().filter(|metadata| metadata.len() <= MAX_CHECKSUMMED)?;
    let mut reader = BufReader::new(elf::Cursor::new(file));
    let mut hasher = crc32fast::Hasher::new();
    loop {
        let bytes = reader.fill_buf().ok()?;
        if bytes.is_empty() {
            return Some(hasher.finalize());
        }
        hasher.update(bytes);
        let len = bytes.len();
        reader.consume(len);
    }
}
