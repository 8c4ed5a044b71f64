//! What `/proc` says of a running process.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    path::PathBuf,
    str::FromStr,
    time::Duration,
};

use hashbrown::HashMap;

use nix::time::{ClockId, clock_gettime};

use super::{open_regular, text};
use crate::memory::Rss;

/// An executable mapping that was there before we were.
pub struct FoundMapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub source: Source,
}

pub enum Source {
    File(PathBuf, File),
    /// A file that could not be opened.
    Unreadable(PathBuf),
    Vdso,
    Anonymous,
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

/// What `/proc/PID/status` held.
struct Status(String);

impl Status {
    fn of(pid: u32) -> Option<Self> {
        Some(Self(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into()))
    }

    fn words(&self, name: &str) -> std::str::SplitAsciiWhitespace<'_> {
        self.0
            .split('\n')
            .find_map(|line| line.strip_prefix(name))
            .unwrap_or_default()
            .split_ascii_whitespace()
    }

    fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.words(name).next()?.parse().ok()
    }
}

/// The process that the thread `tid` is part of.
pub fn process_of(tid: u32) -> Option<u32> {
    Status::of(tid)?.number("Tgid:")
}

pub fn parent(pid: u32) -> Option<u32> {
    Status::of(pid)?.number("PPid:")
}

/// Its pid in its own namespace.
pub fn own_pid(pid: u32) -> Option<u32> {
    Status::of(pid)?.words("NSpid:").last()?.parse().ok()
}

/// Its real user id.
pub fn uid(pid: u32) -> Option<u32> {
    Status::of(pid)?.number("Uid:")
}

/// The user who could debug it, unless that takes root: it has no other ids, no capabilities, and can dump core.
pub fn owner(pid: u32) -> Option<u32> {
    let status = Status::of(pid)?;
    let is_one = |name| status.words(name).all(|id| Some(id) == status.words(name).next());
    let plain = is_one("Uid:") && is_one("Gid:") && status.number("CapPrm:") == Some(0u64);
    // The kernel gives root the files of a process that can't dump.
    let holder = fs::metadata(format!("/proc/{pid}/environ")).ok()?.uid();
    status.number("Uid:").filter(|&uid| plain && uid == holder)
}

pub fn rss(pid: u32) -> Option<Rss> {
    from_any_thread(pid, |tid| {
        let status = Status::of(tid)?;
        let bytes = |name| status.number::<u64>(name).map(|kibibytes| kibibytes << 10);
        let private = bytes("RssAnon:")?;
        let shared = bytes("RssShmem:")?;
        let file = bytes("RssFile:")?;
        Some(Rss { private, shared, file, swapped: bytes("VmSwap:") })
    })
}

/// The kernel walks the process's page tables for this.
pub fn pss(pid: u32) -> Option<u64> {
    let rollup = Status(fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?);
    rollup.number::<u64>("Pss:").map(|kibibytes| kibibytes << 10)
}

/// The fields of `/proc/PID/stat`, by their numbers in the manual.
fn stat<const N: usize>(pid: u32, fields: [usize; N]) -> Option<[Duration; N]> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let ticks = |field: usize| after_name.split_ascii_whitespace().nth(field - 3)?.parse::<u64>().ok();
    Some(fields.map(|field| Duration::from_millis(ticks(field).unwrap_or(0).saturating_mul(10))))
}

/// The time that it and the children that it has waited for have run.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    Some(stat(pid, [14, 15, 16, 17])?.into_iter().sum())
}

pub fn age(pid: u32) -> Option<Duration> {
    let [started] = stat(pid, [22])?;
    Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?).checked_sub(started)
}

/// The name that `ps` shows.
pub fn name(pid: u32) -> Option<String> {
    Some(text::from_bytes(fs::read(format!("/proc/{pid}/comm")).ok()?.strip_suffix(b"\n")?))
}

/// Every process on the machine.
pub fn processes() -> Vec<u32> {
    numbered_entries("/proc")
}

/// Whether it runs a program: kernel threads and zombies don't.
pub fn has_memory(pid: u32) -> bool {
    from_any_thread(pid, |tid| fs::read_link(format!("/proc/{tid}/exe")).ok()).is_some()
}

/// The children of every process on the machine.
pub fn children() -> HashMap<u32, Vec<u32>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for pid in processes() {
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
    let start = hex(start)?;
    let end = hex(end)?;
    fields.next().filter(|permissions| permissions.contains('x'))?;
    let offset = hex(fields.next()?)?;
    let name = fields.nth(2).unwrap_or_default();
    let source = if name == "[vdso]" {
        Source::Vdso
    } else if !name.starts_with('/') {
        Source::Anonymous
    } else {
        let link = map_file(tid, start, end);
        let path = fs::read_link(&link).ok()?.into_os_string().into_vec();
        let path =
            std::ffi::OsString::from_vec(path.strip_suffix(b" (deleted)").unwrap_or(&path).into()).into();
        match open_regular(&link) {
            Some(file) => Source::File(path, file),
            // A device holds no allocator, and a process that has gone needs none.
            None if fs::metadata(&link).ok()?.is_file() => Source::Unreadable(path),
            None => Source::Anonymous,
        }
    };
    Some(FoundMapping { start, end, offset, source })
}
