//! The file `/tmp/perf-PID.map`, in which a JIT compiler names its code. The process controls it and its folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::MetadataExt,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use memtrace_core::text;
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat, openat2};

use crate::{
    elf::Cursor,
    linux::{
        file::{Descriptor, open_regular, path_of},
        process,
    },
};

/// Only this much of a file is read, and of a line.
const MAX_FILE: u64 = 256 << 20;
const MAX_LINE: u64 = 4096;

/// By address.
pub type JitNames = BTreeMap<u64, Option<String>>;

enum Source {
    NotLocated,
    /// The process's own `/tmp`, in which the file has not been found yet. One from before that time was left by an
    /// earlier owner of the pid.
    Folder(File, SystemTime),
    File(Descriptor),
    /// What was read once the process had ended, or why nothing was.
    Closed(Result<JitNames, &'static str>),
}

/// Its methods can block, and belong on the pool.
pub struct PerfMap {
    pub name: String,
    pid: u32,
    uid: Option<u32>,
    traced_for: Duration,
    source: Mutex<Source>,
}

impl PerfMap {
    /// `own_pid` is the one by which the process knows itself. This reads nothing yet.
    pub fn new(pid: u32, own_pid: Option<u32>, uid: Option<u32>, traced_for: Duration) -> Self {
        let name = format!("perf-{}.map", own_pid.unwrap_or(pid));
        Self { name, pid, uid, traced_for, source: Source::NotLocated.into() }
    }

    /// Opens the process's `/tmp`.
    pub fn locate(&self) {
        drop(self.located());
    }

    fn located(&self) -> MutexGuard<'_, Source> {
        let mut source = self.source.lock().unwrap_or_else(PoisonError::into_inner);
        if matches!(*source, Source::NotLocated) {
            *source = self.folder().unwrap_or(Source::Closed(Ok(JitNames::new())));
        }
        source
    }

    /// If the process has gone already, we take it to have shared our root.
    fn folder(&self) -> Option<Source> {
        let place = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = open(format!("/proc/{}/root", self.pid), place, Mode::empty()).or(open(
            "/",
            place,
            Mode::empty(),
        ));
        let folder = openat2(root.ok()?, "tmp", place, Mode::empty(), ResolveFlags::IN_ROOT).ok()?;
        let age = process::age(self.pid).unwrap_or(self.traced_for);
        Some(Source::Folder(folder.into(), SystemTime::now() - age - Duration::from_secs(2)))
    }

    /// Opens the file, if there is one from after `started`. The error says why it is not to be trusted.
    fn open(&self, folder: &File, started: SystemTime) -> Result<Option<Descriptor>, &'static str> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(place) = openat(folder, &self.name, flags, Mode::empty()).map(File::from) else {
            return Ok(None);
        };
        let found = place
            .metadata()
            .ok()
            .filter(|it| it.is_file() && it.nlink() == 1)
            .ok_or("it is not a plain file")?;
        if found.modified().is_ok_and(|modified| modified < started) {
            return Ok(None);
        } else if found.uid() != 0 && Some(found.uid()) != self.uid {
            return Err("it belongs to another user");
        }
        open_regular(&path_of(&place))
            .map(|file| Some(Descriptor::new(file, &found)))
            .ok_or("it can't be opened")
    }

    /// The names of these addresses. Once the file has been found, it is held in place of its folder.
    pub fn name_all(&self, addresses: BTreeSet<u64>) -> Result<JitNames, &'static str> {
        self.name_from(&mut self.located(), || addresses)
    }

    /// `addresses` can take long, so it is called once the file is open: `/tmp` may be going with its process.
    fn name_from(
        &self,
        source: &mut Source,
        addresses: impl FnOnce() -> BTreeSet<u64>,
    ) -> Result<JitNames, &'static str> {
        if let Source::Folder(folder, started) = source
            && let Some(file) = self.open(folder, *started)?
        {
            *source = Source::File(file);
        }
        let mut names: JitNames = addresses().into_iter().map(|address| (address, None)).collect();
        match source {
            Source::NotLocated | Source::Folder(..) => {}
            // What follows may name the same addresses anew.
            Source::File(file) if file.metadata().is_ok_and(|it| it.len() > MAX_FILE) => {
                return Err("it is larger than 256 MiB");
            }
            Source::File(file) => read(BufReader::new(Cursor::new(file).take(MAX_FILE)), &mut names)
                .map_err(|_| "it can't be read")?,
            Source::Closed(kept) => {
                let kept = kept.as_ref().map_err(|why| *why)?;
                names.iter_mut().for_each(|(address, name)| *name = kept.get(address).cloned().flatten());
            }
        }
        Ok(names)
    }

    /// Keeps the names of these addresses, and lets go of the file and its folder.
    pub fn close(&self, addresses: impl FnOnce() -> BTreeSet<u64>) {
        let mut source = self.located();
        *source = Source::Closed(self.name_from(&mut source, addresses));
    }
}

fn parse(line: &[u8]) -> Option<(std::ops::Range<u64>, &[u8])> {
    let mut words = line.trim_ascii().splitn(3, |&byte| byte == b' ');
    let mut number =
        || u64::from_str_radix(str::from_utf8(words.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let start = number()?;
    let len = number().filter(|&len| len < 1 << 30)?;
    Some((start..start.checked_add(len)?, words.next()?))
}

/// Addresses are reused, and the latest name stands.
fn read(mut input: impl BufRead, names: &mut JitNames) -> io::Result<()> {
    let mut line = Vec::new();
    let mut allowance = 100_000 + 64 * names.len();
    while input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line)? > 0 {
        // A line with no end is still being written.
        if (line.ends_with(b"\n") || input.skip_until(b'\n')? > 0)
            && let Some((code, name)) = parse(&line)
        {
            for (_, known) in names.range_mut(code) {
                allowance = allowance.checked_sub(1).ok_or(io::ErrorKind::InvalidData)?;
                *known = Some(text::from_bytes(name));
            }
        }
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_latest_whole_line_and_passes_over_damage() {
        let long = "x".repeat(9000);
        let map = format!(
            "10 20 old\nnonsense\n0x18 0x4 JS:*new a.js:1\r\nffffffffffffffff 2 x\n40 1 {long}\n50 8 cu"
        );
        let mut names = [0x10, 0x1b, 0x30, 0x40, 0x50].map(|address| (address, None)).into();
        read(map.as_bytes(), &mut names).unwrap();
        let found: Vec<_> = names.values().map(Option::as_deref).collect();
        assert_eq!(found, [Some("old"), Some("JS:*new a.js:1"), None, Some(&long[..4091]), None]);
    }
}
