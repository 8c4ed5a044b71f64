//! Finding the separate file that holds a binary's debug information, in the places where gdb looks.

use std::{
    ffi::OsStr,
    fs::File,
    io::{BufRead, BufReader},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use object::Object;

use crate::{
    elf,
    process::{MappedFile, open_regular},
};

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// Only a file that provably belongs to the binary is returned: a stale one would give wrong lines.
pub fn find(binary: &MappedFile, contents: &File, extra_folders: &[PathBuf]) -> Option<File> {
    let folders = || extra_folders.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_FOLDER)]);
    let link = elf::with(contents, |elf| {
        let (name, checksum) = elf.gnu_debuglink().ok()??;
        Some((Path::new(OsStr::from_bytes(name)).file_name()?.to_owned(), checksum))
    });

    let mut places = Vec::new();
    if let Some([first, rest @ ..]) = binary.build_id() {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        places.extend(folders().map(|folder| folder.join(format!(".build-id/{first:02x}/{rest}.debug"))));
    }
    if let (Some((name, _)), Some(home)) = (&link, binary.path.parent()) {
        places.extend([home.join(name), home.join(".debug").join(name)]);
        let relative = home.strip_prefix("/").unwrap_or(home);
        places.extend(folders().flat_map(|folder| [folder.join(relative).join(name), folder.join(name)]));
    }
    let belongs = |candidate: &File| match binary.build_id() {
        Some(id) => elf::with(candidate, elf::build_id).as_deref() == Some(id),
        None => link.as_ref().is_some_and(|(_, expected)| checksum(candidate) == Some(*expected)),
    };
    places.iter().filter(|place| **place != binary.path).filter_map(|place| open_regular(place)).find(belongs)
}

fn checksum(file: &File) -> Option<u32> {
    let (mut reader, mut hasher) = (BufReader::new(elf::Cursor::new(file)), crc32fast::Hasher::new());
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
