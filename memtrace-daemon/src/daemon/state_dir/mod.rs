//! `--state-dir`. An incident is NAME.memtrace, beside a NAME.events that says why it was taken. The folder `history` has
//! the snapshots of `--snapshot-every` and the stored events, in the room that the incidents leave.

mod event_log;
mod folder;
mod history;
mod thinning;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use memtrace_proto::{Event, Packed, SavedSnapshot, event::Kind, file::write_packed};
use memtrace_report::{event, when};
use prost::Message;
use regex_lite::Regex;

use self::{
    event_log::EventLog,
    folder::{Folder, STAMP, is_full, stamp, time_of},
    history::History,
    thinning::Room,
};
pub use self::{folder::unix_ns, history::Occasion};
use crate::service::SavedSnapshots;

const SNAPSHOT: &str = "memtrace";
const EVENTS: &str = "events";

/// The extensions of the two logs of events. Starts and ends are kept apart, so that a flood of them pushes out no other.
const LIFECYCLE_LOG: &str = "lifecycle";
const NOTABLE_LOG: &str = "notable";
/// Each log may take this part of the folder's size, and this much at most.
const LOG_SHARE: u64 = 32;
const MAX_LOG_BYTES: u64 = 32 << 20;

/// How many snapshots are kept without `--keep-snapshots`.
const USUAL_INCIDENTS: usize = 32;
const USUAL_HISTORY: usize = 500;

/// How many events are kept with one snapshot. With the longest command lines, this many still fit in a gRPC message.
const MAX_EVENTS: usize = 64;

pub struct StateDir {
    folder: Folder,
    history: History,
    /// The open folder, locked so that no other daemon uses it.
    _handle: File,
    max_count: Option<usize>,
    max_bytes: u64,
    /// Matches the names that we give to incidents: a time, a kind of event and a pid. Other files are left alone.
    pattern: Regex,
    /// Held while snapshots are added or removed. It says whether the history has had its last.
    is_closed: Mutex<bool>,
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

fn file_size(snapshot: &Packed) -> u64 {
    let mut bytes = Vec::new();
    let _ = write_packed(snapshot, &mut bytes);
    bytes.len() as u64
}

impl StateDir {
    /// Creates and locks the folder at `path`, and brings what is in it within the limits.
    pub fn open(path: &Path, max_count: Option<usize>, max_bytes: u64) -> anyhow::Result<Self> {
        let open = || {
            let folder = Folder(path.into());
            folder.create()?;
            let handle = File::open(path)?;
            handle.try_lock().ok().context("another daemon is using it")?;
            let state_dir = Self {
                folder,
                history: History::open(Folder(path.join("history")))?,
                _handle: handle,
                max_count,
                max_bytes,
                pattern: Regex::new(&format!(r"^{STAMP}-[a-z_]+-\d+$"))?,
                is_closed: false.into(),
                failures: 0.into(),
            };
            state_dir.remove_leftovers()?;
            // Find out now, and not at the first incident, whether the folder can be written.
            match state_dir.folder.draft() {
                // A full disk is no reason not to trace, and there may be room by the time that a snapshot is saved.
                Err(error) if is_full(&error) => tracing::warn!("{} is full", path.display()),
                created => drop(created?),
            }
            state_dir.prune(None)?;
            state_dir.thin_history()?;
            anyhow::Ok(state_dir)
        };
        open().with_context(|| format!("can't use {} as the --state-dir", path.display()))
    }

    fn lock(&self) -> MutexGuard<'_, bool> {
        self.is_closed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Removes the partial files of a daemon that was killed while saving.
    fn remove_leftovers(&self) -> io::Result<()> {
        for (name, _) in self.folder.files(EVENTS)? {
            if self.pattern.is_match(&name) && !self.folder.path(&name, SNAPSHOT).exists() {
                fs::remove_file(self.folder.path(&name, EVENTS))?;
            }
        }
        self.folder.remove_drafts()
    }

    /// Saves the snapshot of an incident, named after the gravest of its `events`. Returns that name, or logs the error.
    pub fn save_incident(&self, events: &[Event], snapshot: &Packed) -> Option<String> {
        // A kill matters more than the threshold that was passed on the way to it.
        let first = events.iter().min_by_key(|it| it.kind() == Kind::RssThreshold)?;
        let time = stamp(UNIX_EPOCH + Duration::from_nanos(first.time_unix_ns));
        let pid = first.process.as_ref()?.pid;
        self.save(format!("{time}-{}-{pid}", event::kind_name(first.kind())), events, snapshot)
    }

    /// Saves the last snapshot of a daemon that has failed.
    pub fn save_after_failure(&self, snapshot: &Packed) -> Option<String> {
        self.save(format!("{}-daemon_failed-{}", stamp(SystemTime::now()), std::process::id()), &[], snapshot)
    }

    fn save(&self, name: String, events: &[Event], snapshot: &Packed) -> Option<String> {
        let _turn = self.lock();
        let named = |event: &Event| Event { saved_snapshot: name.clone(), ..event.clone() };
        let summary = SavedSnapshot {
            events: events.iter().take(MAX_EVENTS).map(named).collect(),
            ..Default::default()
        };
        let saved = self.making_room(
            || file_size(snapshot),
            0,
            || {
                self.folder.write(&name, EVENTS, |out| out.write_all(&summary.encode_to_vec()))?;
                self.folder.write(&name, SNAPSHOT, |out| write_packed(snapshot, out))
            },
        );
        if let Err(error) = saved {
            self.note_failure(&error);
            let _ = fs::remove_file(self.folder.path(&name, EVENTS));
            return None;
        }
        if let Err(error) = self.prune(Some(&name)).and_then(|()| self.thin_history()) {
            tracing::error!("can't tidy {}: {error}", self.folder.0.display());
        }
        tracing::info!("saved a snapshot; read it with `memtracectl snapshot --saved {name}`");
        Some(name)
    }

    fn note_failure(&self, error: &io::Error) {
        tracing::error!("can't save a snapshot in {}: {error}", self.folder.0.display());
        self.failures.fetch_add(1, Ordering::Relaxed);
    }

    /// If the disk is full, gives up enough of the oldest history for `size` bytes, but for the `spared` newest, and tries
    /// again. Another writer may take what is freed, so the whole history is not spent on one attempt.
    fn making_room(
        &self,
        size: impl Fn() -> u64,
        spared: usize,
        mut write: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut attempts = 0..3;
        loop {
            match write() {
                Err(error)
                    if is_full(&error)
                        && attempts.next().is_some()
                        && self.history.free(self.lack(size()), spared) => {}
                result => return result,
            }
        }
    }

    /// How much more room a file of this size needs.
    fn lack(&self, size: u64) -> u64 {
        let free =
            rustix::fs::statvfs(&self.folder.0).map_or(0, |it| it.f_bavail.saturating_mul(it.f_frsize));
        size.saturating_sub(free).max(1)
    }

    /// Saves a snapshot of the history, or logs the error. After that of the shutdown, no other is saved.
    pub fn add_to_history(&self, occasion: Occasion, snapshot: &Packed) {
        let mut is_closed = self.lock();
        if *is_closed {
            return;
        }
        *is_closed = matches!(occasion, Occasion::Shutdown);
        let name = occasion.name_at(SystemTime::now());
        let folder = &self.history.folder;
        let saved = self.making_room(
            || file_size(snapshot),
            1,
            || {
                folder.create()?;
                folder.write(&name, SNAPSHOT, |out| write_packed(snapshot, out))
            },
        );
        match saved.and_then(|()| self.thin_history()) {
            Ok(0) => self.note_failure(&io::Error::other(
                "--keep-snapshots or --max-state-size leaves no room for a history beside the incidents",
            )),
            Ok(_) => {}
            Err(error) => self.note_failure(&error),
        }
    }

    fn log_bytes(&self) -> u64 {
        MAX_LOG_BYTES.min(self.max_bytes / LOG_SHARE)
    }

    /// Returns how many snapshots stay.
    fn thin_history(&self) -> io::Result<usize> {
        let incidents = self.sizes()?;
        let taken = incidents.iter().map(|(_, size)| size).sum::<u64>() + 2 * self.log_bytes();
        self.history.thin(Room {
            count: self.max_count.map_or(USUAL_HISTORY, |count| count.saturating_sub(incidents.len())),
            bytes: self.max_bytes.saturating_sub(taken),
        })
    }

    /// Returns a function that stores an event. It logs the first of a run of errors.
    pub fn event_writer(self: Arc<Self>) -> io::Result<impl FnMut(Event)> {
        // On a full disk, the first event that fits will make it.
        let _ = self.history.folder.create();
        let open = |extension| EventLog::open(self.history.folder.clone(), extension, self.log_bytes());
        let (mut lifecycle, mut notable) = (open(LIFECYCLE_LOG)?, open(NOTABLE_LOG)?);
        // When the first of the events came that could not be stored.
        let mut failing_since = None;
        Ok(move |event: Event| {
            let time_unix_ns = event.time_unix_ns;
            let stored = match event.kind() {
                Kind::Started | Kind::Ended | Kind::Missed => lifecycle.append(event),
                _ => {
                    let _turn = self.lock();
                    self.making_room(|| 1, 1, || notable.append(event.clone()))
                }
            };
            match (stored, failing_since) {
                (Err(error), None) => {
                    tracing::error!("can't store events in {}: {error}", self.folder.0.display());
                    failing_since = Some(time_unix_ns);
                }
                (Ok(()), Some(since)) => {
                    let detail = format!("events could not be stored from {}", when::describe(since));
                    let missed =
                        Event { kind: Kind::Missed.into(), time_unix_ns, detail, ..Event::default() };
                    failing_since = lifecycle.append(missed).is_err().then_some(since);
                }
                _ => {}
            }
        })
    }

    /// Removes incidents until the rest are within the limits, but never `newest`.
    ///
    /// The oldest one with the commonest cause goes first. So neither a series of passed thresholds nor a job that
    /// keeps crashing pushes out the snapshot of a single out-of-memory kill.
    fn prune(&self, newest: Option<&str>) -> io::Result<()> {
        let mut kept = self.list()?;
        let newest = newest.map(String::from).or(kept.last().map(|it| it.name.clone()));
        let max_count = self.max_count.unwrap_or(USUAL_INCIDENTS);
        while kept.len() > max_count || kept.iter().map(|it| it.size_bytes).sum::<u64>() > self.max_bytes {
            let frequency = |&index: &usize| {
                let cause = Cause::of(&kept[index]);
                let same_kind = kept.iter().map(Cause::of).filter(|other| other.kind == cause.kind);
                (same_kind.clone().filter(|other| *other == cause).count(), same_kind.count())
            };
            // Newest first, since `max_by_key` picks the last of equals.
            let others = (0..kept.len()).rev().filter(|&index| Some(&kept[index].name) != newest.as_ref());
            let Some(index) = others.max_by_key(frequency) else { break };
            let name = kept.remove(index).name;
            fs::remove_file(self.folder.path(&name, SNAPSHOT))?;
            let _ = fs::remove_file(self.folder.path(&name, EVENTS));
        }
        Ok(())
    }
}

impl SavedSnapshots for StateDir {
    fn sizes(&self) -> io::Result<Vec<(String, u64)>> {
        let mut found = self.folder.files(SNAPSHOT)?;
        found.retain(|(name, _)| self.pattern.is_match(name));
        Ok(found)
    }

    fn list(&self) -> io::Result<Vec<SavedSnapshot>> {
        let describe = |(name, size_bytes): (String, u64)| {
            let bytes = fs::read(self.folder.path(&name, EVENTS)).unwrap_or_default();
            let time_unix_ns = time_of(&name).unwrap_or(0);
            SavedSnapshot {
                name,
                size_bytes,
                time_unix_ns,
                ..SavedSnapshot::decode(&*bytes).unwrap_or_default()
            }
        };
        Ok(self.sizes()?.into_iter().map(describe).collect())
    }

    fn history(&self) -> io::Result<Vec<SavedSnapshot>> {
        let describe = |it: thinning::Entry| SavedSnapshot {
            name: it.name,
            size_bytes: it.bytes,
            time_unix_ns: it.time_ns,
            in_history: true,
            events: Vec::new(),
        };
        Ok(self.history.entries()?.into_iter().map(describe).collect())
    }

    fn find(&self, name: &str) -> Option<PathBuf> {
        let name = name.strip_suffix(".memtrace").unwrap_or(name);
        let incident = self.pattern.is_match(name).then(|| self.folder.path(name, SNAPSHOT));
        incident.or_else(|| self.history.path(name)).filter(|path| path.is_file())
    }

    fn for_each_event(&self, visit: &mut dyn FnMut(Event)) -> io::Result<bool> {
        let logs = [NOTABLE_LOG, LIFECYCLE_LOG];
        logs.into_iter().try_for_each(|log| event_log::read(&self.history.folder, log, &mut *visit))?;
        Ok(self.history.folder.0.is_dir())
    }

    fn events_whole_since(&self, kinds: &[i32]) -> Option<u64> {
        let log_of = |&kind: &i32| {
            if [Kind::Started, Kind::Ended].map(i32::from).contains(&kind) {
                LIFECYCLE_LOG
            } else {
                NOTABLE_LOG
            }
        };
        let logs = if kinds.is_empty() {
            vec![LIFECYCLE_LOG, NOTABLE_LOG]
        } else {
            kinds.iter().map(log_of).collect()
        };
        logs.into_iter().filter_map(|log| event_log::whole_since(&self.history.folder, log)).max()
    }

    fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use memtrace_proto::Process;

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
        let state_dir = StateDir::open(folder.path(), Some(3), u64::MAX).unwrap();
        assert_eq!(save(&state_dir, Kind::OomKill, 1).unwrap(), "19700101T000001.000Z-oom_kill-7");
        (4..9).for_each(|second| drop(save(&state_dir, Kind::RssThreshold, second)));
        assert_eq!(seconds(&state_dir), [1, 7, 8]);
        // The clock has been set back.
        save(&state_dir, Kind::RssThreshold, 2);
        assert_eq!(seconds(&state_dir), [1, 2, 8]);
        assert!(
            format!("{:#}", StateDir::open(folder.path(), Some(3), 0).err().unwrap())
                .contains("another daemon")
        );

        let size = state_dir.sizes().unwrap()[0].1;
        drop(state_dir);
        assert_eq!(seconds(&StateDir::open(folder.path(), Some(3), size * 2).unwrap()), [1, 8]);
        assert_eq!(seconds(&StateDir::open(folder.path(), Some(3), 1).unwrap()), [8]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[test]
    fn the_history_has_only_the_room_that_incidents_leave() {
        let folder = tempfile::tempdir().unwrap();
        let state_dir = StateDir::open(folder.path(), Some(4), u64::MAX).unwrap();
        let add = |occasion| {
            std::thread::sleep(Duration::from_millis(2));
            state_dir.add_to_history(occasion, &memtrace_proto::sample::hostile().into());
            state_dir.history().unwrap()
        };
        save(&state_dir, Kind::OomKill, 1);
        assert_eq!([(); 5].map(|()| add(Occasion::Periodic).len()), [1, 2, 3, 3, 3]);
        (2..4).for_each(|second| drop(save(&state_dir, Kind::OomKill, second)));
        assert_eq!((seconds(&state_dir), state_dir.history().unwrap().len()), (vec![1, 2, 3], 1));

        let last = add(Occasion::Shutdown);
        assert!(last[0].name.ends_with("Z-shutdown") && state_dir.find(&last[0].name).is_some());
        assert_eq!(add(Occasion::Periodic), last);
    }

    #[test]
    fn a_log_that_has_lost_its_oldest_events_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let state_dir = Arc::new(StateDir::open(folder.path(), None, 32 << 13).unwrap());
        let mut store = state_dir.clone().event_writer().unwrap();
        assert_eq!(state_dir.events_whole_since(&[]), None);
        for time_unix_ns in 1..9 {
            std::thread::sleep(Duration::from_millis(2));
            store(Event {
                kind: Kind::Ended.into(),
                time_unix_ns,
                detail: "x".repeat(900),
                ..Event::default()
            });
        }
        assert!(state_dir.events_whole_since(&[Kind::Ended.into()]).is_some());
        assert_eq!(state_dir.events_whole_since(&[Kind::OomKill.into()]), None);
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
        let state_dir = StateDir::open(&state, Some(1), 0).unwrap();
        assert_eq!(fs::read_dir(&state).unwrap().count(), 1);
        assert_eq!([state_dir.find("mine"), state_dir.find(outside), state_dir.find("")], [None, None, None]);
        fs::remove_dir_all(&state).unwrap();
        assert_eq!((save(&state_dir, Kind::OomKill, 1), state_dir.failures()), (None, 1));
    }
}
