//! The file `/tmp/perf-PID.map`, in which a JIT compiler names its code. The process controls it and its folder.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat, openat2};

use super::{open_regular, running, text};
use crate::elf::Cursor;

/// Only this much of a file is read, and of a line.
const MAX_FILE: u64 = 256 << 20;
const MAX_LINE: u64 = 4096;

pub struct PerfMap {
    /// The process's own `/tmp`.
    folder: OwnedFd,
    /// With the pid by which the process knows itself.
    pub name: String,
    uid: Option<u32>,
    /// A file from before this was left by an earlier owner of the pid.
    started: SystemTime,
    file: OnceLock<File>,
}

impl PerfMap {
    /// `age` is how long the process has been traced. If it has gone already, we take it to have shared our root.
    pub fn locate(pid: u32, uid: Option<u32>, age: Duration) -> Option<Self> {
        let place = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = open(format!("/proc/{pid}/root"), place, Mode::empty())
            .or(open("/", place, Mode::empty()))
            .ok()?;
        Some(Self {
            folder: openat2(root, "tmp", place, Mode::empty(), ResolveFlags::IN_ROOT).ok()?,
            name: format!("perf-{}.map", running::own_pid(pid).unwrap_or(pid)),
            uid,
            started: SystemTime::now() - running::age(pid).unwrap_or(age) - Duration::from_secs(2),
            file: OnceLock::new(),
        })
    }

    /// Opens the file, if there is one, and holds it from then on. The error says why it is not to be trusted.
    pub fn open(&self) -> Result<Option<&File>, &'static str> {
        if let Some(file) = self.file.get() {
            return Ok(Some(file));
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(place) = openat(&self.folder, &self.name, flags, Mode::empty()).map(File::from) else {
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
        let file = open_regular(format!("/proc/self/fd/{}", place.as_raw_fd()).as_ref())
            .ok_or("it can't be opened")?;
        Ok(Some(self.file.get_or_init(|| file)))
    }

    /// Fills in the names of the addresses in `names`.
    pub fn name_all(&self, names: &mut BTreeMap<u64, Option<String>>) -> Result<(), &'static str> {
        let Some(file) = self.open()? else { return Ok(()) };
        // What follows may name the same addresses anew.
        if file.metadata().is_ok_and(|it| it.len() > MAX_FILE) {
            return Err("it is larger than 256 MiB");
        }
        read(BufReader::new(Cursor::new(file).take(MAX_FILE)), names).map_err(|_| "it can't be read")
    }
}

fn parse(line: &[u8]) -> Option<(std::ops::Range<u64>, &[u8])> {
    let mut words = line.trim_ascii().splitn(3, |&byte| byte == b' ');
    let mut number =
        || u64::from_str_radix(str::from_utf8(words.next()?).ok()?.trim_start_matches("0x"), 16).ok();
    let (start, len) = (number()?, number().filter(|&len| len < 1 << 30)?);
    Some((start..start.checked_add(len)?, words.next()?))
}

/// Addresses are reused, and the latest name stands.
fn read(mut input: impl BufRead, names: &mut BTreeMap<u64, Option<String>>) -> io::Result<()> {
    let (mut line, mut allowance) = (Vec::new(), 100_000 + 64 * names.len());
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
