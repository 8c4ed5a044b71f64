//! Turning the engine's books into the messages that clients and files get.

mod devices;
mod events;
mod footprint;
mod gaps;
mod pss;
mod python;
mod stacks;
mod tables;
#[cfg(test)]
mod trend_tests;
mod unnamed;
#[cfg(test)]
mod window_tests;

use std::collections::BTreeMap;

use memtrace_common::maps::DAEMON_ID_BIT;
use memtrace_core::{
    ImageId,
    domain::{Domain, DomainSummary},
    ledger::{Backing, Counters, Figures, Level, Moment, Timeline},
    process::{Capture, DomainTotals, End, Gap, Identity, Summary, Totals},
    text,
};
use memtrace_proto::{self as proto, Packed, Snapshot, process::State};
use memtrace_report::units::number;

pub use self::{pss::Pss, tables::await_debug_files};
use self::{stacks::Stacks, tables::Tables};
use crate::{
    VERSION,
    linux::{cgroup, health::Health, memory, pods::Pods},
    symbols::{Names, PerfMaps},
};

/// From this many accounts, a snapshot takes long enough that giving back freed memory adds little.
const LARGE: usize = 100_000;

/// What holds for every snapshot of one run of the daemon.
#[derive(Clone)]
pub struct Session {
    pub started: u64,
    pub started_unix: u64,
    /// Gaps that every process has.
    pub gaps: Vec<Gap>,
    pub health: Health,
    pub perf_maps: PerfMaps,
    pub pods: Pods,
}

impl Session {
    /// The same as if the daemon had started with the capture's first process.
    pub fn since_first_process(&self, capture: &Capture) -> Self {
        let first = capture.images.iter().map(|image| image.identity.started).min();
        let later = first.map_or(0, |time| self.since_start(time));
        Self { started: self.started + later, started_unix: self.started_unix + later, ..self.clone() }
    }

    /// A snapshot with no stacks.
    pub fn listing(&self, mut capture: Capture) -> Snapshot {
        sort(&mut capture);
        let processes = capture.images.iter().map(|it| self.process(it, &self.with_own_gaps(it.all_gaps())));
        Snapshot { info: Some(self.info(&capture)), processes: processes.collect(), ..Snapshot::default() }
    }

    /// The whole snapshot. Its lists are packed as they are made.
    pub fn snapshot(&self, mut capture: Capture, names: &mut Names) -> Packed {
        sort(&mut capture);
        let is_large = capture.images.iter().flat_map(|image| image.account_counts()).sum::<usize>() > LARGE;
        // Building large books, naming their frames and packing them each leave much freed memory, in an arena that
        // the next step doesn't use.
        let trim = || is_large.then(memory::trim);
        trim();
        let mut tables = Tables::new(names, &self.perf_maps, &capture.images);
        trim();
        let mut stacks = Stacks::new(&capture.images);
        let mut processes = Vec::new();
        for (process, image) in (0..).zip(&capture.images) {
            let mut gaps = self.with_own_gaps(image.all_gaps());
            gaps.extend(tables.begin(image));
            stacks.begin();
            for (domain, summary) in (0..).zip(&image.domains) {
                let stopped = image.heap.stopped.filter(|_| summary.domain == Domain::Heap);
                let now = stopped.or(image.end.map(|(_, time)| time)).unwrap_or(capture.time);
                let mut usage = proto::Usage { process, domain, ..Default::default() };
                let mut spare = Figures::default();
                for account in &summary.statement.accounts {
                    let figures = account.figures(&mut spare);
                    usage.stack = stacks.index(&account.stack, &mut tables);
                    usage.counters = Some(counters(&figures.counters));
                    self.fill_timeline(usage.timeline.get_or_insert_default(), &figures.timeline);
                    account.backing.map_or("", kind).clone_into(&mut usage.kind);
                    usage.live_age_ns = summary.statement.age(figures, now);
                    usage.samples.clear();
                    usage.samples.extend(figures.samples(&summary.statement.moments).map(sample));
                    tables.packer.add_usage(&usage);
                }
                let base = proto::Detail { process, domain, ..Default::default() };
                let index = |stack: &_| stacks.index(stack, &mut tables);
                let details = match summary.domain {
                    Domain::Heap => footprint::pins(self, image, &gaps, index, base),
                    _ => devices::details(self, index, summary, base),
                };
                details.into_iter().for_each(|detail| tables.packer.add_detail(detail));
            }
            gaps.extend(tables.gaps_in_names(image));
            let mut process = self.process(image, &gaps);
            process.notes.extend(unnamed::notes(image, &process, &gaps, &tables));
            for (domain, DomainSummary { statement, .. }) in process.domains.iter_mut().zip(&image.domains) {
                domain.moments = statement.moments.iter().map(|it| self.moment(it)).collect();
                domain.moment_interval_ns = statement.moment_interval;
            }
            processes.push(process);
        }
        trim();
        tables.packer.finish(Some(self.info(&capture)), processes)
    }

    /// What the metrics need of a running process: no timelines, of its footprint only the resident set, and of
    /// PyTorch's pools only what is private.
    pub fn totals(&self, image: Totals) -> proto::Process {
        let domain = |DomainTotals { domain, counters, unknown_frees, reserved, private_free }| {
            let totals = totals(domain, &counters, unknown_frees);
            let estimated = totals.estimated || (domain == Domain::Heap && image.heap.was_sampled);
            let pool =
                reserved.map(|_| proto::Pool { private_pool_bytes: private_free, ..Default::default() });
            proto::Domain { estimated, reserved_bytes: reserved, pool, ..totals }
        };
        proto::Process {
            lost_events: image.lost_events,
            gaps: self.with_own_gaps(image.gaps).iter().map(gaps::describe).collect(),
            domains: image.domains.into_iter().map(domain).collect(),
            gpus: image.gpus.iter().map(devices::gpu).collect(),
            footprint: image.rss.map(|rss_bytes| proto::Footprint { rss_bytes, ..Default::default() }),
            heap_source: heap_source(image.heap),
            ..self.identity(&image.identity, None)
        }
    }

    /// Adds the gaps that every process has.
    fn with_own_gaps(&self, mut gaps: Vec<Gap>) -> Vec<Gap> {
        gaps.extend(self.gaps.iter().cloned());
        gaps.extend(self.health.failed_thread().map(|_| Gap::DaemonFailed));
        gaps
    }

    fn since_start(&self, time: u64) -> u64 {
        time.saturating_sub(self.started)
    }

    fn info(&self, capture: &Capture) -> proto::Info {
        let folded = &capture.folded;
        let domains = folded.domains.iter();
        proto::Info {
            version: VERSION.into(),
            host: text::from_bytes(nix::unistd::gethostname().unwrap_or_default().as_encoded_bytes()),
            started_unix_ns: self.started_unix,
            taken_ns: self.since_start(capture.time),
            lost_events: capture.lost_events,
            folded_processes: folded.images,
            folded_gaps: (folded.gaps.iter())
                .map(|(&kind, &processes)| proto::Gap {
                    kind: kind.into(),
                    detail: format!(
                        "{} of the processes that were not kept had the gap {kind}",
                        number(processes)
                    ),
                })
                .collect(),
            folded_domains: domains
                .map(|(&domain, (total, unknown_frees))| totals(domain, total, *unknown_frees))
                .map(|it| proto::Domain {
                    estimated: it.estimated || (it.name == "heap" && folded.sampled),
                    ..it
                })
                .collect(),
            findings: None,
            window: None,
        }
    }

    /// What can be said of a process without its books.
    fn identity(&self, identity: &Identity, end: Option<(End, u64)>) -> proto::Process {
        let (state, status) = match end {
            None => (State::Running, None),
            Some((End::Exit(status), _)) => (State::Exited, status.map(|status| status as i32)),
            Some((End::Exec, _)) => (State::Execed, None),
            Some((End::Unfollow, _)) => (State::Unfollowed, None),
        };
        let cgroup = identity.cgroup.as_deref().unwrap_or_default();
        let names = cgroup::container_id(cgroup).and_then(|id| self.pods.find(id)).unwrap_or_default();
        proto::Process {
            id: public_id(identity.id),
            parent_id: identity.parent.map_or(0, public_id),
            pid: identity.pid,
            parent_pid: identity.parent_pid,
            command: identity.command.to_vec(),
            label: identity.title.clone().unwrap_or_default(),
            state: state.into(),
            exit_code: status.filter(|&it| libc::WIFEXITED(it)).map(|it| libc::WEXITSTATUS(it) as u32),
            exit_signal: status.filter(|&it| libc::WIFSIGNALED(it)).map(|it| libc::WTERMSIG(it) as u32),
            started_ns: self.since_start(identity.started),
            ended_ns: end.map(|(_, time)| self.since_start(time)),
            uid: identity.uid,
            cgroup: cgroup.into(),
            container_id: cgroup::container_id(cgroup).unwrap_or_default().into(),
            unit: cgroup::unit(cgroup).unwrap_or_default().into(),
            namespace: names.namespace,
            pod: names.pod,
            container: names.container,
            job: cgroup::job(cgroup).unwrap_or_default().into(),
            oom_killed: identity.oom_killed,
            ..Default::default()
        }
    }

    fn process(&self, image: &Summary, gaps: &[Gap]) -> proto::Process {
        let identity = &image.identity;
        let objects =
            identity.objects.filter(|_| image.is_python && image.heap.was_traced && !image.heap.has_objects);
        let notes = [
            objects.and_then(python::objects_note),
            image.outside_heap.as_ref().map(gaps::outside_heap_note),
        ];
        // What only forks to exec has its parent's frames.
        let is_passing = identity.forked && matches!(image.end, Some((End::Exec, _)));
        let python_label =
            || (image.is_python && !is_passing).then(|| python::label(identity, image.accounts()))?;
        proto::Process {
            label: identity
                .title
                .clone()
                .filter(|it| !it.is_empty())
                .or_else(python_label)
                .unwrap_or_default(),
            notes: notes.into_iter().flatten().collect(),
            lost_events: image.losses.iter().sum(),
            gaps: gaps.iter().map(gaps::describe).collect(),
            domains: image.domains.iter().map(|summary| self.domain(image, summary)).collect(),
            rss: Some(self.timeline(&image.rss.timeline)),
            peak_rss_bytes: image.rss.peak,
            gpus: image.gpus.iter().map(devices::gpu).collect(),
            footprint: footprint::footprint(image, gaps),
            heap_source: heap_source(image.heap),
            ..self.identity(identity, image.end)
        }
    }

    fn domain(&self, image: &Summary, summary: &DomainSummary) -> proto::Domain {
        let statement = &summary.statement;
        let mut kinds = BTreeMap::<_, u64>::new();
        for (backing, account) in statement.accounts.iter().filter_map(|it| Some((it.backing?, it))) {
            *kinds.entry(backing).or_default() += account.counters().live.bytes;
        }
        let totals = totals(summary.domain, &statement.total, statement.unknown_frees);
        let of_heap = |time: Option<u64>| {
            time.filter(|_| summary.domain == Domain::Heap).map(|it| self.since_start(it))
        };
        proto::Domain {
            estimated: totals.estimated || (summary.domain == Domain::Heap && image.heap.was_sampled),
            started_ns: of_heap(image.heap.started),
            stopped_ns: of_heap(image.heap.stopped),
            peak_ns: self.since_start(statement.peak_time),
            timeline: Some(self.timeline(&statement.timeline)),
            reserved_bytes: matches!(summary.domain, Domain::Torch(_)).then_some(summary.pool.reserved),
            pool: devices::pool(summary, &image.gpus),
            kinds: kinds
                .into_iter()
                .map(|(it, live_bytes)| proto::KindTotal { kind: kind(it).into(), live_bytes })
                .collect(),
            ..totals
        }
    }

    fn moment(&self, moment: &Moment) -> proto::Moment {
        proto::Moment {
            from_ns: self.since_start(moment.from),
            until_ns: moment.until.map(|time| self.since_start(time)),
            counters: Some(level(moment.total)),
            low_bytes: moment.low,
            high_bytes: moment.high,
        }
    }

    fn timeline(&self, timeline: &Timeline) -> proto::Timeline {
        let mut message = proto::Timeline::default();
        self.fill_timeline(&mut message, timeline);
        message
    }

    /// The same in the memory of an earlier message.
    fn fill_timeline(&self, message: &mut proto::Timeline, timeline: &Timeline) {
        let proto::Timeline { interval_ns, start_ns, max_bytes, end_bytes } = message;
        *interval_ns = timeline.interval();
        [&mut *start_ns, max_bytes, end_bytes].into_iter().for_each(Vec::clear);
        for point in timeline.points() {
            start_ns.push(self.since_start(point.start));
            max_bytes.push(point.max);
            end_bytes.push(point.end);
        }
    }
}

/// Puts the processes in the order in which they started.
fn sort(capture: &mut Capture) {
    capture.images.sort_by_key(|image| (image.identity.started, image.identity.id));
}

/// Interleaves the kernel's ids and the daemon's, so that they stay small enough for a JSON number.
fn public_id(id: ImageId) -> u64 {
    (id.0 & !DAEMON_ID_BIT) * 2 - u64::from(id.0 & DAEMON_ID_BIT != 0)
}

fn kind(backing: Backing) -> &'static str {
    match backing {
        Backing::Anonymous => "anonymous",
        Backing::Shared => "shared",
        Backing::File => "file",
        Backing::Copied => "copied",
    }
}

fn heap_source(heap: memtrace_core::process::HeapHistory) -> String {
    match (heap.was_traced, heap.has_recorder) {
        (false, _) => "",
        (true, false) => "probes",
        (true, true) => "recorder",
    }
    .into()
}

fn totals(domain: Domain, total: &Counters, unknown_frees: u64) -> proto::Domain {
    proto::Domain {
        name: domain.name().into(),
        device: domain.device(),
        estimated: domain == Domain::Resident,
        counters: Some(counters(total)),
        unknown_frees,
        ..proto::Domain::default()
    }
}

fn sample((moment, figures): (usize, Level)) -> proto::Sample {
    proto::Sample { moment: moment as u32, counters: Some(level(figures)) }
}

fn level(Level { live, allocated, temporary }: Level) -> proto::Counters {
    counters(&Counters { live, allocated, temporary, ..Counters::default() })
}

fn counters(counters: &Counters) -> proto::Counters {
    proto::Counters {
        live_bytes: counters.live.bytes,
        live_count: counters.live.count,
        peak_bytes: counters.peak.bytes,
        peak_count: counters.peak.count,
        allocated_bytes: counters.allocated.bytes,
        allocated_count: counters.allocated.count,
        temporary_bytes: counters.temporary.bytes,
        temporary_count: counters.temporary.count,
        failed_count: counters.failed,
    }
}
