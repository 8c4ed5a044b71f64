//! The file `/tmp/perf-PID.map`, in which a JIT compiler names its code. The process controls it and its folder.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat, openat2};

use super::{open_regular, running, text};
use crate::elf::Cursor;

/// Only this much of a file is read, and of a line.
const MAX_FILE: u64 = 256 << 20;
const MAX_LINE: u64 = 4096;

/// By address.
pub type Names = BTreeMap<u64, Option<String>>;

enum Source {
    /// The process's own `/tmp`, in which the file has not been found yet.
    Folder(OwnedFd),
    File(File),
    /// What was read once the process had ended, or why nothing was.
    Closed(Result<Names, &'static str>),
}

pub struct PerfMap {
    /// With the pid by which the process knows itself.
    pub name: String,
    uid: Option<u32>,
    /// A file from before this was left by an earlier owner of the pid.
    started: SystemTime,
    source: Mutex<Source>,
}

impl PerfMap {
    /// `age` is how long the process has been traced. If it has gone already, we take it to have shared our root.
    pub fn locate(pid: u32, uid: Option<u32>, age: Duration) -> Option<Self> {
        let place = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = open(format!("/proc/{pid}/root"), place, Mode::empty())
            .or(open("/", place, Mode::empty()))
            .ok()?;
        Some(Self {
            source: Mutex::new(Source::Folder(
                openat2(root, "tmp", place, Mode::empty(), ResolveFlags::IN_ROOT).ok()?,
            )),
            name: format!("perf-{}.map", running::own_pid(pid).unwrap_or(pid)),
            uid,
            started: SystemTime::now() - running::age(pid).unwrap_or(age) - Duration::from_secs(2),
        })
    }

    /// Opens the file, if there is one. The error says why it is not to be trusted.
    fn open(&self, folder: &OwnedFd) -> Result<Option<File>, &'static str> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(place) = openat(folder, &self.name, flags, Mode::empty()).map(File::from) else {
            return Ok(None);
        };
        let found = place
            .metadata()
            .ok()
            .filter(|it| it.is_file() && it.nlink() == 1)
            .ok_or("it is not a plain file")?;
        if found.modified().is_ok_and(|modified| modified < self.started) {
            return Ok(None);
        } else if found.uid() != 0 && Some(found.uid()) != self.uid {
            return Err("it belongs to another user");
        }
        open_regular(format!("/proc/self/fd/{}", place.as_raw_fd()).as_ref())
            .ok_or("it can't be opened")
            .map(Some)
    }

    /// Once the file has been found, it is held in place of its folder.
    fn source(&self) -> Result<MutexGuard<'_, Source>, &'static str> {
        let mut source = self.source.lock().unwrap_or_else(PoisonError::into_inner);
        if let Source::Folder(folder) = &*source
            && let Some(file) = self.open(folder)?
        {
            *source = Source::File(file);
        }
        Ok(source)
    }

    /// Opens the file now, unless it is being read.
    pub fn hold(&self) {
        if self.source.try_lock().is_ok() {
            // If it is refused, it will be again when it is read.
            drop(self.source());
        }
    }

    /// Fills in the names of the addresses in `names`.
    pub fn name_all(&self, names: &mut Names) -> Result<(), &'static str> {
        match &*self.source()? {
            Source::Folder(_) => Ok(()),
            // What follows may name the same addresses anew.
            Source::File(file) if file.metadata().is_ok_and(|it| it.len() > MAX_FILE) => {
                Err("it is larger than 256 MiB")
            }
            Source::File(file) => {
                read(BufReader::new(Cursor::new(file).take(MAX_FILE)), names).map_err(|_| "it can't be read")
            }
            Source::Closed(kept) => {
                let kept = kept.as_ref().map_err(|why| *why)?;
                names.iter_mut().for_each(|(address, name)| *name = kept.get(address).cloned().flatten());
                Ok(())
            }
        }
    }

    /// Keeps the names of these addresses, and lets go of the file and its folder.
    pub fn close(&self, addresses: impl Iterator<Item = u64>) {
        let mut names = addresses.map(|address| (address, None)).collect();
        let kept = self.name_all(&mut names).map(|()| names);
        *self.source.lock().unwrap_or_else(PoisonError::into_inner) = Source::Closed(kept);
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
fn read(mut input: impl BufRead, names: &mut Names) -> io::Result<()> {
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
