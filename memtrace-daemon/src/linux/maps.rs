//! A running process's executable mappings, from `/proc`.

use std::{
    ffi::OsStr,
    fs,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    pool::{Group, Item, Subject},
    process,
};

pub struct Mapping {
    pub addresses: Range<u64>,
    /// The offset in the file that the first address shows.
    pub offset: u64,
    pub source: Source,
}

pub enum Source {
    /// `link` is a [`file_link`], and `subject` stands for the file.
    File {
        path: PathBuf,
        link: PathBuf,
        subject: Subject,
    },
    Vdso,
    Anonymous,
}

/// Where the kernel shows the file behind a mapping, even in another mount namespace or after it was deleted.
pub fn file_link(tid: u32, addresses: &Range<u64>) -> PathBuf {
    format!("/proc/{tid}/map_files/{:x}-{:x}", addresses.start, addresses.end).into()
}

/// The path that such a link stands for.
pub fn link_target(link: &Path) -> Option<PathBuf> {
    let target = fs::read_link(link).ok()?;
    let target = target.as_os_str().as_bytes();
    Some(OsStr::from_bytes(target.strip_suffix(b" (deleted)").unwrap_or(target)).into())
}

/// `None` if the process has gone, or can't be read.
pub fn executable(pid: u32) -> Option<Vec<Mapping>> {
    process::read_on_pool(pid, |tid| {
        // procfs refuses the whole file for one path that is not UTF-8, or that looks like one of the kernel's names.
        let maps = fs::read(format!("/proc/{tid}/maps")).ok().filter(|maps| !maps.is_empty())?;
        Some(String::from_utf8_lossy(&maps).lines().filter_map(|line| parse(tid, line)).collect())
    })
}

fn parse(tid: u32, line: &str) -> Option<Mapping> {
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let addresses = hex(start)?..hex(end)?;
    fields.next().filter(|permissions| permissions.contains('x'))?;
    let offset = hex(fields.next()?)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let inode = fields.next()?.parse().ok()?;
    let source = match fields.next().unwrap_or_default() {
        "[vdso]" => Source::Vdso,
        name if name.starts_with('/') => {
            let link = file_link(tid, &addresses);
            let path = link_target(&link)?;
            let device = rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32);
            Source::File {
                path,
                link,
                subject: Subject { group: Group::Device(device), item: Item::File(inode) },
            }
        }
        _ => Source::Anonymous,
    };
    Some(Mapping { addresses, offset, source })
}
