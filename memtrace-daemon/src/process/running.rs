//! What `/proc` says of a running process.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use hashbrown::HashMap;

use super::{open_regular, text};

/// An executable mapping that was there before we were.
pub struct FoundMapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub source: Source,
}

pub enum Source {
    File(PathBuf, File),
    Vdso,
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// The first result from one of the process's threads. The first thread may have exited, and shows nothing then.
fn from_any_thread<T>(pid: u32, read: impl Fn(u32) -> Option<T>) -> Option<T> {
    read(pid).or_else(|| threads(pid).into_iter().find_map(read))
}

/// The number after `name` in the process's status.
fn status_field(pid: u32, name: &str) -> Option<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let value = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes()))?;
    str::from_utf8(value).ok()?.trim().parse().ok()
}

/// The process that the thread `tid` is part of.
pub fn process_of(tid: u32) -> Option<u32> {
    status_field(tid, "Tgid:")
}

pub fn parent(pid: u32) -> Option<u32> {
    status_field(pid, "PPid:")
}

/// Whether it runs a program: kernel threads and zombies don't.
pub fn has_memory(pid: u32) -> bool {
    from_any_thread(pid, |tid| fs::read_link(format!("/proc/{tid}/exe")).ok()).is_some()
}

/// The children of every process on the machine.
pub fn children() -> HashMap<u32, Vec<u32>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for pid in numbered_entries("/proc") {
        if let Some(parent) = parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}

/// The command line as it is now, which the process may have overwritten with a title.
pub fn command(pid: u32) -> Option<Vec<String>> {
    from_any_thread(pid, |tid| {
        let mut bytes = Vec::new();
        File::open(format!("/proc/{tid}/cmdline"))
            .ok()?
            .take(text::MAX_ARGUMENTS as u64 + 1)
            .read_to_end(&mut bytes)
            .ok()?;
        let cut = bytes.len() > text::MAX_ARGUMENTS;
        // A title is padded with NULs.
        bytes.truncate((bytes.iter().rposition(|&byte| byte != 0)? + 1).min(text::MAX_ARGUMENTS));
        Some(text::arguments(&bytes, cut))
    })
}

/// The value that a variable had when the process's program started; empty if it was not set.
pub fn variable(pid: u32, name: &str) -> Option<Vec<u8>> {
    let environment = from_any_thread(pid, |tid| fs::read(format!("/proc/{tid}/environ")).ok())?;
    let mut values = environment
        .split(|&byte| byte == 0)
        .filter_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
    Some(values.next().unwrap_or_default().into())
}

/// Where the kernel shows the file behind a mapping, even in another mount namespace or after it was deleted.
pub fn map_file(tid: u32, start: u64, end: u64) -> PathBuf {
    format!("/proc/{tid}/map_files/{start:x}-{end:x}").into()
}

pub fn executable_mappings(pid: u32) -> Vec<FoundMapping> {
    let read = |tid| {
        // Paths need not be UTF-8, which rules out the procfs crate.
        let maps = fs::read(format!("/proc/{tid}/maps")).ok().filter(|maps| !maps.is_empty())?;
        Some(String::from_utf8_lossy(&maps).lines().filter_map(|line| parse_mapping(tid, line)).collect())
    };
    from_any_thread(pid, read).unwrap_or_default()
}

fn parse_mapping(tid: u32, line: &str) -> Option<FoundMapping> {
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end) = (hex(start)?, hex(end)?);
    fields.next().filter(|permissions| permissions.contains('x'))?;
    let offset = hex(fields.next()?)?;
    let source = if fields.nth(2)? == "[vdso]" {
        Source::Vdso
    } else {
        let link = map_file(tid, start, end);
        let path = fs::read_link(&link).ok()?.into_os_string().into_vec();
        let path = path.strip_suffix(b" (deleted)").unwrap_or(&path).to_vec();
        Source::File(std::ffi::OsString::from_vec(path).into(), open_regular(&link)?)
    };
    Some(FoundMapping { start, end, offset, source })
}
