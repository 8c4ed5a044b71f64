//! What `/proc` says of a running process.
//!
//! Some of its files read the process's memory, or take a lock that the process holds while it waits for a file system.
//! Those are read on the [`pool`], and give nothing if that stalls.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    os::unix::{ffi::OsStringExt, fs::MetadataExt},
    time::Duration,
};

use hashbrown::HashMap;
use memtrace_core::{domain::Rss, text};
use nix::time::{ClockId, clock_gettime};
use procfs::{
    FromRead,
    process::{Process, Stat, StatFlags, Status},
};

use super::pool::{self, Group, Item, Subject};

/// Its effective user id, or root's if it has gone. This is much quicker than [`uid`].
pub fn user(pid: u32) -> u32 {
    fs::metadata(format!("/proc/{pid}")).map_or(0, |folder| folder.uid())
}

/// The subject of work that reads a process's memory.
pub fn subject(pid: u32) -> Subject {
    Subject { group: Group::Processes(user(pid)), item: Item::Process(pid) }
}

/// The addresses from the start of its program's first executable segment to the end of the last.
pub fn program_code(pid: u32) -> Option<std::ops::Range<u64>> {
    read_on_pool(pid, |tid| {
        let stat: procfs::process::Stat = parse(tid, "stat")?;
        Some(stat.startcode..stat.endcode).filter(|code| !code.is_empty())
    })
}

/// Reads a file that can block, through any of the process's threads.
pub(super) fn read_on_pool<T: Send + 'static>(
    pid: u32,
    read: impl Fn(u32) -> Option<T> + Send + 'static,
) -> Option<T> {
    pool::call(subject(pid), move || from_any_thread(pid, read)).ok()?
}

/// The first result from one of the process's threads. The first thread may have exited, and shows nothing then.
fn from_any_thread<T>(pid: u32, read: impl Fn(u32) -> Option<T>) -> Option<T> {
    read(pid).or_else(|| threads(pid).into_iter().find_map(read))
}

/// Parses a file that holds names of the process's choice. procfs only takes UTF-8.
pub(super) fn parse<T: FromRead>(pid: u32, name: &str) -> Option<T> {
    T::from_read(text::from_bytes(&fs::read(format!("/proc/{pid}/{name}")).ok()?).as_bytes()).ok()
}

fn status(pid: u32) -> Option<Status> {
    parse(pid, "status")
}

fn stat(pid: u32) -> Option<Stat> {
    read_on_pool(pid, |tid| parse(tid, "stat"))
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Every process on the machine.
pub fn all() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

/// The process that the thread `tid` is part of.
pub fn of_thread(tid: u32) -> Option<u32> {
    Some(status(tid)?.tgid as u32)
}

pub fn parent(pid: u32) -> Option<u32> {
    Some(status(pid)?.ppid as u32)
}

/// The children of every process on the machine.
pub fn children() -> HashMap<u32, Vec<u32>> {
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for pid in all() {
        if let Some(parent) = parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}

/// Its pid in its own namespace.
pub fn own_pid(pid: u32) -> Option<u32> {
    Some(*status(pid)?.nspid?.last()? as u32)
}

/// Its real user id.
pub fn uid(pid: u32) -> Option<u32> {
    Some(status(pid)?.ruid)
}

/// Whether its real, effective and saved user ids are all this one.
pub fn has_only_user(pid: u32, user: u32) -> bool {
    status(pid).is_some_and(|status| [status.ruid, status.euid, status.suid] == [user; 3])
}

/// Whether it is in our time namespace, or the kernel has none.
pub fn has_our_clock(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/ns/time")).ok() == fs::read_link("/proc/self/ns/time").ok()
}

/// The user who could debug it, unless that takes root: it has no other ids, no capabilities, and can dump core.
pub fn owner(pid: u32) -> Option<u32> {
    let status = status(pid)?;
    let is_plain = [status.euid, status.suid, status.fuid] == [status.ruid; 3]
        && [status.egid, status.sgid, status.fgid] == [status.rgid; 3]
        && status.capprm == 0;
    // The kernel gives root the files of a process that can't dump.
    let can_dump = fs::metadata(format!("/proc/{pid}/environ")).ok()?.uid() == status.ruid;
    (is_plain && can_dump).then_some(status.ruid)
}

pub fn rss(pid: u32) -> Option<Rss> {
    from_any_thread(pid, |tid| {
        let status = status(tid)?;
        let bytes = |kibibytes: Option<u64>| kibibytes.map(|it| it << 10);
        Some(Rss {
            private: bytes(status.rssanon)?,
            shared: bytes(status.rssshmem)?,
            file: bytes(status.rssfile)?,
            swapped: bytes(status.vmswap),
            peak: bytes(status.vmhwm).unwrap_or(0),
        })
    })
}

/// Its proportional set size. The kernel walks the process's page tables for this.
pub fn pss(pid: u32) -> Option<u64> {
    read_on_pool(pid, |tid| {
        let rollup = Process::new(tid as i32).ok()?.smaps_rollup().ok()?.memory_map_rollup;
        rollup.iter().next()?.extension.map.get("Pss").copied()
    })
}

fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks.saturating_mul(1000) / procfs::ticks_per_second())
}

/// The time that it and the children that it has waited for have run.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    stat(pid).map(|stat| from_ticks(stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64))
}

pub fn age(pid: u32) -> Option<Duration> {
    let started = from_ticks(stat(pid)?.starttime);
    Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?).checked_sub(started)
}

/// Whether it has been forked, and has not exec'd since.
pub fn has_only_forked(pid: u32) -> Option<bool> {
    stat(pid).map(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
}

/// Whether two processes of one user run a program of the same path.
pub fn has_same_program(pid: u32, other: u32) -> bool {
    let program = |pid: u32| fs::read_link(format!("/proc/{pid}/exe")).ok();
    user(pid) == user(other) && program(pid).is_some_and(|it| program(other) == Some(it))
}

/// The name that `ps` shows.
pub fn name(pid: u32) -> Option<String> {
    Some(text::from_bytes(fs::read(format!("/proc/{pid}/comm")).ok()?.strip_suffix(b"\n")?))
}

/// Whether it runs a program: kernel threads and zombies don't.
pub fn has_memory(pid: u32) -> bool {
    from_any_thread(pid, |tid| fs::read_link(format!("/proc/{tid}/exe")).ok()).is_some()
}

/// The command line as it is now, which the process may have overwritten with a title. procfs would drop empty arguments.
pub fn command(pid: u32) -> Option<Vec<String>> {
    read_on_pool(pid, |tid| {
        let mut bytes = Vec::new();
        let file = File::open(format!("/proc/{tid}/cmdline")).ok()?;
        file.take(text::MAX_ARGUMENTS as u64 + 1).read_to_end(&mut bytes).ok()?;
        let cut = bytes.len() > text::MAX_ARGUMENTS;
        // A title is padded with NULs.
        bytes.truncate((bytes.iter().rposition(|&byte| byte != 0)? + 1).min(text::MAX_ARGUMENTS));
        Some(text::arguments(&bytes, cut))
    })
}

/// The value that a variable had when the process's program started; empty if it was not set.
pub fn variable(pid: u32, name: &str) -> Option<Vec<u8>> {
    let mut environment = read_on_pool(pid, |tid| Process::new(tid as i32).ok()?.environ().ok())?;
    Some(environment.remove(OsStr::new(name)).unwrap_or_default().into_vec())
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsString, os::unix::process::CommandExt, process::Command};

    use super::*;

    #[test]
    fn a_process_with_any_bytes_in_its_name_can_be_read() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join(OsString::from_vec(b"a) \xff:\nPPid: 1".into()));
        std::os::unix::fs::symlink("/bin/sleep", &program).unwrap();
        let mut child = Command::new(&program).arg0("sleep").arg("60").env("SETTING", "a=b").spawn().unwrap();
        let pid = child.id();
        // The kernel sets up the environment a moment after `spawn` returns.
        while variable(pid, "SETTING").is_none_or(|value| value.is_empty()) {}
        let found = (parent(pid), name(pid), command(pid), variable(pid, "SETTING"));
        let has_figures =
            rss(pid).is_some() && pss(pid).is_some() && age(pid).is_some() && cpu_time(pid).is_some();
        child.kill().and_then(|()| child.wait()).unwrap();
        let command = ["sleep", "60"].map(String::from).into();
        assert_eq!(
            found,
            (Some(std::process::id()), Some("a) \\xff:\nPPid: 1".into()), Some(command), Some(b"a=b".into()))
        );
        assert!(has_figures);
    }
}
