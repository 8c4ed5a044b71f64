//! The snapshots in `--state-dir`. Each is NAME.memtrace, beside a NAME.events that says why it was taken.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, BufWriter, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::SystemTime,
};

use anyhow::Context;
use memtrace_proto::{Event, Packed, SavedSnapshot};
use memtrace_report::event;
use prost::Message;
use regex_lite::Regex;

use crate::service::SavedSnapshots;

const SNAPSHOT: &str = "memtrace";
const EVENTS: &str = "events";

/// A file is written under a name with this prefix and then renamed, so that none is ever seen half written.
const TEMPORARY_PREFIX: &str = ".memtrace-draft-";

/// How many events are kept with one snapshot. With the longest command lines, this many still fit in a gRPC message.
const MAX_EVENTS: usize = 64;

pub struct StateDir {
    folder: PathBuf,
    /// The open folder, locked so that no other daemon uses it.
    handle: File,
    max_count: usize,
    max_bytes: u64,
    /// Matches the names that we give: a time, a kind of event and a pid. Other files are left alone.
    pattern: Regex,
    /// How many snapshots could not be saved.
    failures: AtomicU64,
}

/// What the snapshots of one recurring incident have in common.
#[derive(PartialEq)]
struct Cause<'a> {
    kind: Option<&'a str>,
    /// The user and the systemd unit of the process.
    owner: Option<(Option<u32>, &'a str)>,
}

impl<'a> Cause<'a> {
    fn of(saved: &'a SavedSnapshot) -> Self {
        let process = saved.events.first().and_then(|event| event.process.as_ref());
        Self { kind: saved.name.split('-').nth(1), owner: process.map(|it| (it.uid, &*it.unit)) }
    }
}

impl StateDir {
    /// Creates and locks `folder`, and brings what is in it within the limits.
    pub fn open(folder: &Path, max_count: usize, max_bytes: u64) -> anyhow::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
                    _ => error,
                }
            })?;
            let handle = File::open(folder)?;
            handle.try_lock().ok().context("another daemon is using it")?;
            let pattern = Regex::new(r"^\d{8}T\d{6}\.\d{3}Z-[a-z_]+-\d+$")?;
            let state_dir =
                Self { folder: folder.into(), handle, max_count, max_bytes, pattern, failures: 0.into() };
            state_dir.remove_leftovers()?;
            // Find out now, and not at the first incident, whether the folder can be written.
            match state_dir.temporary_file() {
                // A full disk is no reason not to trace, and there may be room by the time that a snapshot is saved.
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    tracing::warn!("{} is full", folder.display())
                }
                created => drop(created?),
            }
            state_dir.prune(None)?;
            anyhow::Ok(state_dir)
        };
        open().with_context(|| format!("can't use {} as the --state-dir", folder.display()))
    }

    fn path(&self, name: &str, extension: &str) -> PathBuf {
        self.folder.join(format!("{name}.{extension}"))
    }

    fn temporary_file(&self) -> io::Result<tempfile::NamedTempFile> {
        tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(&self.folder)
    }

    /// The name of the snapshot that `file` belongs to, if it is one of ours and has that extension.
    fn name_of<'a>(&self, file: &'a str, extension: &str) -> Option<&'a str> {
        file.strip_suffix(extension)?.strip_suffix('.').filter(|name| self.pattern.is_match(name))
    }

    /// Removes the partial files of a daemon that was killed while saving.
    fn remove_leftovers(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)?.flatten() {
            let file = entry.file_name().to_string_lossy().into_owned();
            let is_orphan =
                self.name_of(&file, EVENTS).is_some_and(|name| !self.path(name, SNAPSHOT).exists());
            if is_orphan || file.starts_with(TEMPORARY_PREFIX) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// Saves the snapshot of an incident, named after the gravest of its `events`. Returns that name, or logs the error.
    pub fn save_incident(&self, events: &[Event], snapshot: &Packed) -> Option<String> {
        // A kill matters more than the threshold that was passed on the way to it.
        let first = events.iter().min_by_key(|it| it.kind() == memtrace_proto::event::Kind::RssThreshold)?;
        let time = event::time(first).replace(['-', ':'], "");
        let pid = first.process.as_ref()?.pid;
        let name = format!("{time}-{}-{pid}", event::kind_name(first.kind()));
        self.save(name, events, snapshot)
    }

    /// Saves the last snapshot of a daemon that has failed.
    pub fn save_after_failure(&self, snapshot: &Packed) -> Option<String> {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(['-', ':'], "");
        self.save(format!("{time}-daemon_failed-{}", std::process::id()), &[], snapshot)
    }

    fn save(&self, name: String, events: &[Event], snapshot: &Packed) -> Option<String> {
        let named = |event: &Event| Event { saved_snapshot: name.clone(), ..event.clone() };
        let summary = SavedSnapshot {
            events: events.iter().take(MAX_EVENTS).map(named).collect(),
            ..Default::default()
        };
        let saved = self.write(&name, EVENTS, |out| out.write_all(&summary.encode_to_vec())).and_then(|()| {
            self.write(&name, SNAPSHOT, |out| memtrace_proto::file::write_packed(snapshot, out))
        });
        if let Err(error) = saved {
            tracing::error!("can't save a snapshot in {}: {error}", self.folder.display());
            self.failures.fetch_add(1, Ordering::Relaxed);
            let _ = fs::remove_file(self.path(&name, EVENTS));
            return None;
        }
        if let Err(error) = self.handle.sync_all().and_then(|()| self.prune(Some(&name))) {
            tracing::error!("can't tidy {}: {error}", self.folder.display());
        }
        tracing::info!("saved a snapshot; read it with `memtracectl snapshot --saved {name}`");
        Some(name)
    }

    /// Writes one file atomically.
    fn write(
        &self,
        name: &str,
        extension: &str,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut out = BufWriter::new(self.temporary_file()?);
        fill(&mut out)?;
        let file = out.into_inner()?;
        file.as_file().sync_all()?;
        Ok(file.persist(self.path(name, extension)).map(drop)?)
    }

    /// Removes snapshots until the rest are within the limits, but never `newest`.
    ///
    /// The oldest one with the commonest cause goes first. So neither a series of passed thresholds nor a job that
    /// keeps crashing pushes out the snapshot of a single out-of-memory kill.
    fn prune(&self, newest: Option<&str>) -> io::Result<()> {
        let mut kept = self.list()?;
        let newest = newest.map(String::from).or(kept.last().map(|it| it.name.clone()));
        while kept.len() > self.max_count || kept.iter().map(|it| it.size_bytes).sum::<u64>() > self.max_bytes
        {
            let frequency = |&index: &usize| {
                let cause = Cause::of(&kept[index]);
                let same_kind = kept.iter().map(Cause::of).filter(|other| other.kind == cause.kind);
                (same_kind.clone().filter(|other| *other == cause).count(), same_kind.count())
            };
            // Newest first, since `max_by_key` picks the last of equals.
            let others = (0..kept.len()).rev().filter(|&index| Some(&kept[index].name) != newest.as_ref());
            let Some(index) = others.max_by_key(frequency) else { break };
            let name = kept.remove(index).name;
            fs::remove_file(self.path(&name, SNAPSHOT))?;
            let _ = fs::remove_file(self.path(&name, EVENTS));
        }
        Ok(())
    }
}

impl SavedSnapshots for StateDir {
    fn sizes(&self) -> io::Result<Vec<(String, u64)>> {
        let describe = |entry: fs::DirEntry| {
            let size = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
            Some((self.name_of(entry.file_name().to_str()?, SNAPSHOT)?.to_owned(), size))
        };
        let mut found: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        found.sort();
        Ok(found)
    }

    fn list(&self) -> io::Result<Vec<SavedSnapshot>> {
        let describe = |(name, size_bytes): (String, u64)| {
            let bytes = fs::read(self.path(&name, EVENTS)).unwrap_or_default();
            SavedSnapshot { name, size_bytes, ..SavedSnapshot::decode(&*bytes).unwrap_or_default() }
        };
        Ok(self.sizes()?.into_iter().map(describe).collect())
    }

    fn find(&self, name: &str) -> Option<PathBuf> {
        let name = self.name_of(name, SNAPSHOT).unwrap_or(name);
        self.pattern.is_match(name).then(|| self.path(name, SNAPSHOT)).filter(|path| path.is_file())
    }

    fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::{Process, event::Kind};

    use super::*;

    fn save(state_dir: &StateDir, kind: Kind, second: u64) -> Option<String> {
        let process = Some(Process { pid: 7, ..Process::default() });
        let event =
            Event { kind: kind.into(), time_unix_ns: second * 1_000_000_000, process, ..Event::default() };
        state_dir.save_incident(&[event], &memtrace_proto::sample::hostile().into())
    }

    fn seconds(state_dir: &StateDir) -> Vec<u64> {
        state_dir.list().unwrap().iter().map(|it| it.events[0].time_unix_ns / 1_000_000_000).collect()
    }

    #[test]
    fn keeps_the_rare_kind_and_the_newest_within_its_bounds() {
        let folder = tempfile::tempdir().unwrap();
        let state_dir = StateDir::open(folder.path(), 3, u64::MAX).unwrap();
        assert_eq!(save(&state_dir, Kind::OomKill, 1).unwrap(), "19700101T000001.000Z-oom_kill-7");
        (4..9).for_each(|second| drop(save(&state_dir, Kind::RssThreshold, second)));
        assert_eq!(seconds(&state_dir), [1, 7, 8]);
        // The clock has been set back.
        save(&state_dir, Kind::RssThreshold, 2);
        assert_eq!(seconds(&state_dir), [1, 2, 8]);
        assert!(
            format!("{:#}", StateDir::open(folder.path(), 3, 0).err().unwrap()).contains("another daemon")
        );

        let size = state_dir.sizes().unwrap()[0].1;
        drop(state_dir);
        assert_eq!(seconds(&StateDir::open(folder.path(), 3, size * 2).unwrap()), [1, 8]);
        assert_eq!(seconds(&StateDir::open(folder.path(), 3, 1).unwrap()), [8]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[test]
    fn touches_and_serves_only_its_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let state = folder.path().join("state");
        fs::create_dir(&state).unwrap();
        let outside = "../19700101T000001.000Z-oom_kill-7.memtrace";
        for file in ["mine.memtrace", outside, ".memtrace-draft-x", "19700101T000001.000Z-oom_kill-7.events"]
        {
            fs::write(state.join(file), "").unwrap();
        }
        let state_dir = StateDir::open(&state, 1, 0).unwrap();
        assert_eq!(fs::read_dir(&state).unwrap().count(), 1);
        assert_eq!([state_dir.find("mine"), state_dir.find(outside), state_dir.find("")], [None, None, None]);
        fs::remove_dir_all(&state).unwrap();
        assert_eq!((save(&state_dir, Kind::OomKill, 1), state_dir.failures()), (None, 1));
    }
}
