//! The probes on one file.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use memtrace_common::{
    maps::MAX_SITES,
    site::{ProbeSite, role, site_key},
};
use memtrace_core::file::{FileInfo, Part};

use super::{Returns, guard::WriteGuard};
use crate::{
    bpf::{Maps, ProbePrograms, Tracefs, perf},
    files::{OpenFile, Unreadable},
    linux::share,
};

/// Several times what any allocator has.
const MAX_SITES_IN_FILE: usize = 1024;

/// What it takes to make probes.
pub struct Prober {
    tracefs: Tracefs,
    programs: ProbePrograms,
    maps: Arc<Maps>,
    unswappable: bool,
    last_cookie: AtomicU64,
    /// How many entries the kernel's map of sites has.
    sites: AtomicUsize,
}

impl Prober {
    pub fn new(programs: ProbePrograms, maps: Arc<Maps>) -> io::Result<Self> {
        let tracefs = Tracefs::open()?;
        let unswappable = perf::has_unswappable_scopes();
        Ok(Self {
            tracefs,
            programs,
            maps,
            unswappable,
            last_cookie: AtomicU64::new(0),
            sites: AtomicUsize::new(0),
        })
    }

    /// Fails unless a tree may have `more` sites. `held` counts those that it has.
    pub fn check_room(&self, more: usize, held: impl FnOnce() -> usize) -> io::Result<()> {
        if more > MAX_SITES_IN_FILE {
            return Err(io::Error::other(format!("it would take more than {MAX_SITES_IN_FILE} probes")));
        }
        let is_fair =
            share::is_fair(self.sites.load(Ordering::Relaxed) + more, MAX_SITES as usize, || held() + more);
        if is_fair { Ok(()) } else { Err(share::exceeded("probes")) }
    }
}

/// When a site's probe fires.
#[derive(Clone, Copy, PartialEq)]
enum Moment {
    /// At its instruction.
    Entry,
    /// When the function that it is in returns.
    Return,
}

/// One tracefs event, with any number of sites, and its program.
struct Event {
    prober: Arc<Prober>,
    name: String,
    id: u64,
    site_keys: Vec<u64>,
    link: Option<OwnedFd>,
}

impl Event {
    fn new(prober: &Arc<Prober>, file: &File, sites: &[ProbeSite], moment: Moment) -> io::Result<Self> {
        let on_return = moment == Moment::Return;
        let cookie = prober.last_cookie.fetch_add(1, Ordering::Relaxed) + 1;
        let name = format!("{}_{cookie}", if on_return { "return" } else { "entry" });
        let mut event = Self { prober: prober.clone(), name, id: 0, site_keys: Vec::new(), link: None };
        for probe in sites {
            prober.tracefs.add_site(&event.name, on_return, file, probe.file_offset)?;
            if !on_return {
                let key = site_key(cookie, probe.file_offset);
                prober.maps.add_site(key, probe.site).map_err(io::Error::other)?;
                event.site_keys.push(key);
                prober.sites.fetch_add(1, Ordering::Relaxed);
            }
        }
        event.id = prober.tracefs.id(&event.name)?;
        let program = if on_return { &prober.programs.exit } else { &prober.programs.entry };
        event.link = Some(perf::attach_program(event.id, program.as_fd(), cookie)?);
        Ok(event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.link = None;
        if let Err(error) = self.prober.tracefs.remove(&self.name)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("can't remove the probe {}: {error}. The next start will", self.name);
        }
        self.site_keys.iter().for_each(|&key| self.prober.maps.remove_site(key));
        self.prober.sites.fetch_sub(self.site_keys.len(), Ordering::Relaxed);
    }
}

/// Probes that are ready, and fire in no process until a scope is opened.
pub struct ProbeSet {
    /// In the order in which a running thread must get them. Nothing is counted as allocated until the return
    /// probes are in, and by then every free is seen.
    events: Vec<Event>,
    /// Goes after the events.
    pub guard: Arc<WriteGuard>,
    /// It stays open for as long as it has probes.
    pub file: Arc<OpenFile>,
    pub part: Part,
    pub returns: Returns,
}

/// Splits the sites so that no two in a group have one [`site_key`].
fn without_collisions(sites: &[ProbeSite]) -> Vec<Vec<ProbeSite>> {
    let mut groups: Vec<Vec<ProbeSite>> = Vec::new();
    for &probe in sites {
        let collides = |other: &ProbeSite| site_key(0, other.file_offset) == site_key(0, probe.file_offset);
        match groups.iter_mut().find(|group| !group.iter().any(collides)) {
            Some(group) => group.push(probe),
            None => groups.push(vec![probe]),
        }
    }
    groups
}

impl ProbeSet {
    pub fn new(
        prober: &Arc<Prober>,
        file: Arc<OpenFile>,
        part: Part,
        returns: Returns,
        sites: &[ProbeSite],
    ) -> io::Result<Self> {
        let guard = WriteGuard::new(&file)?;
        let mut set = Self { events: Vec::new(), guard, file, part, returns };
        let (rets, entries): (Vec<_>, Vec<_>) =
            sites.iter().partition(|probe| probe.site.role == role::RETURN);
        for group in [without_collisions(&entries), without_collisions(&rets)].concat() {
            set.events.push(Event::new(prober, &set.file.descriptor, &group, Moment::Entry)?);
        }
        let returning: Vec<_> = sites.iter().copied().filter(|it| it.site.needs_return_probe()).collect();
        if !returning.is_empty() {
            set.events.push(Event::new(prober, &set.file.descriptor, &returning, Moment::Return)?);
        }
        Ok(set)
    }

    /// Whether these probes are on that part of a file, and still fit its contents.
    pub fn is_on(&self, file: &FileInfo, part: Part) -> bool {
        self.part == part
            && self.file.info.shares_inode(file)
            && self.file.read(|_, _| ()) != Err(Unreadable::Overwritten)
    }

    pub fn site_count(&self) -> usize {
        self.events.iter().map(|event| event.site_keys.len()).sum()
    }

    /// How many steps [`Self::open_scope`] takes.
    pub fn steps(&self) -> usize {
        self.events.len()
    }

    /// The result must be closed before the set is dropped.
    pub fn open_scope(&self, step: usize, tid: u32) -> io::Result<OwnedFd> {
        let event = &self.events[step];
        perf::open_scope(event.id, tid, event.prober.unswappable)
    }

    /// See [`perf::open_pin`].
    pub fn pin(&self, tid: u32) -> io::Result<Vec<OwnedFd>> {
        self.events.iter().map(|event| perf::open_pin(event.id, tid)).collect()
    }

    pub fn open_everywhere(&self) -> io::Result<Vec<OwnedFd>> {
        self.events.iter().map(|event| perf::open_everywhere(event.id)).collect()
    }
}

impl Drop for ProbeSet {
    /// Closing an event waits for the kernel's grace periods, so they wait together.
    fn drop(&mut self) {
        std::thread::scope(|scope| {
            for event in self.events.drain(..) {
                // With no thread to be had, the event is dropped here.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || drop(event));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::catalogue::REFUSAL;

    #[test]
    fn sites_at_one_offset_in_different_pages_get_different_events() {
        let sites =
            [0x1230, 0x1240, 0x5230, 0x9230].map(|file_offset| ProbeSite { file_offset, site: REFUSAL });
        let offsets: Vec<Vec<u64>> = without_collisions(&sites)
            .iter()
            .map(|group| group.iter().map(|probe| probe.file_offset).collect())
            .collect();
        assert_eq!(offsets, [vec![0x1230, 0x1240], vec![0x5230], vec![0x9230]]);
    }
}
