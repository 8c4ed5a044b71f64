//! Writing the recorder's library to a folder that only root can change.
//!
//! It stays there, since a process that outlives the daemon still names it in `LD_PRELOAD`.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::bail;
use memtrace_common::{arch::LARGEST_PAGE, recorder::FILE_NAME};
use object::elf;
use rustix::fs::{StatVfsMountFlags, statvfs};
use tempfile::NamedTempFile;

use crate::arch::PLATFORMS;

static LIBRARY: &[u8] = include_bytes!(env!("MEMTRACE_RECORDER_OBJECT"));

/// The first that can be written, and run from, is used.
const FOLDERS: [&str; 2] = ["/var/cache/memtrace", "/run/memtrace"];

pub struct Library {
    pub file: PathBuf,
    /// For `LD_PRELOAD`. musl's dynamic linker doesn't know `$PLATFORM`, and passes over the library in silence.
    pub preload: String,
}

pub fn install() -> anyhow::Result<Library> {
    let mut failures = Vec::new();
    for parent in FOLDERS {
        let folder = format!("{parent}/{:08x}", crc32fast::hash(LIBRARY));
        match install_in(Path::new(parent), Path::new(&folder)) {
            Ok(file) => return Ok(Library { file, preload: format!("{folder}/$PLATFORM/{FILE_NAME}") }),
            Err(error) => failures.push(format!("{parent}: {error}")),
        }
    }
    bail!("--fast needs a folder for its library, and can't use {}", failures.join(", nor "))
}

fn install_in(parent: &Path, folder: &Path) -> io::Result<PathBuf> {
    make_folder(parent)?;
    if statvfs(parent)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted with noexec"));
    }
    make_folder(folder)?;
    // A 32-bit program prints an error unless it finds a library of its own kind.
    install_for(folder, PLATFORMS.names_32, &empty_32_bit_library())?;
    install_for(folder, PLATFORMS.names, LIBRARY)
}

/// Makes one that every user can read, whatever the umask, unless it is there.
pub fn make_folder(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
    }
}

/// Puts the file under the first of the platforms, and links the others to that.
fn install_for(folder: &Path, platforms: &[&str], contents: &[u8]) -> io::Result<PathBuf> {
    let own_folder = folder.join(platforms[0]);
    make_folder(&own_folder)?;
    let path = own_folder.join(FILE_NAME);
    if fs::read(&path).ok().as_deref() != Some(contents) {
        let mut file = NamedTempFile::new_in(&own_folder)?;
        file.write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755))?;
        // Another daemon may have been quicker, and have probes on its copy by now.
        match file.persist_noclobber(&path) {
            Err(failed) if fs::read(&path).ok().as_deref() != Some(contents) => {
                drop(failed.file.persist(&path)?)
            }
            _ => {}
        }
    }
    for other in &platforms[1..] {
        match symlink(platforms[0], folder.join(other)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(path)
}

/// The least that the dynamic linker accepts: one segment, whose dynamic section names empty tables of symbols.
fn empty_32_bit_library() -> Vec<u8> {
    const HEADER_LEN: u32 = 52;
    const SEGMENT_LEN: u32 = 32;
    const DYNAMIC: u32 = HEADER_LEN + 3 * SEGMENT_LEN;
    const DYNAMIC_LEN: u32 = 3 * 8;
    const TABLES: u32 = DYNAMIC + DYNAMIC_LEN;
    const LEN: u32 = TABLES + 16;
    let halves = |low: u16, high: u16| u32::from(high) << 16 | u32::from(low);
    let identity = u32::from_le_bytes([elf::ELFCLASS32, elf::ELFDATA2LSB, elf::EV_CURRENT, 0]);
    let (machine, flags) = PLATFORMS.header_32;
    let writable = elf::PF_R | elf::PF_W;
    let parts: [&[u32]; 7] = [
        &[
            u32::from_le_bytes(elf::ELFMAG),
            identity,
            0,
            0,
            halves(elf::ET_DYN, machine),
            1,
            0,
            HEADER_LEN,
            0,
            flags,
        ],
        &[halves(HEADER_LEN as u16, SEGMENT_LEN as u16), 3, 0],
        &[elf::PT_LOAD, 0, 0, 0, LEN, LEN, writable, LARGEST_PAGE as u32],
        &[elf::PT_DYNAMIC, DYNAMIC, DYNAMIC, DYNAMIC, DYNAMIC_LEN, DYNAMIC_LEN, writable, 4],
        // Without this, the program's stack would become executable.
        &[elf::PT_GNU_STACK, 0, 0, 0, 0, 0, writable, 16],
        &[elf::DT_SYMTAB as u32, TABLES, elf::DT_STRTAB as u32, TABLES, elf::DT_NULL as u32, 0],
        &[0; 4],
    ];
    parts.concat().into_iter().flat_map(u32::to_le_bytes).collect()
}
