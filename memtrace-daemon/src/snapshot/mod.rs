//! Turning the engine's books into the messages that clients and files get.

mod devices;
mod tables;

use memtrace_common::maps::DAEMON_ID_BIT;
use memtrace_proto::{self as proto, Snapshot, process::State};

use self::tables::Tables;
use crate::{
    VERSION,
    engine::Capture,
    ledger::{Counters, Timeline},
    memory::{Domain, DomainSummary},
    process::{
        End, ImageId, Summary,
        gap::{self, Gap},
        python::{self, ObjectAllocator},
        text,
    },
    report::units::number,
    stack::Symbols,
};

/// What holds for every snapshot of one run of the daemon.
pub struct Session {
    pub started: u64,
    pub started_unix: u64,
    pub traces_heap: bool,
    /// Gaps that every process has.
    pub gaps: Vec<Gap>,
}

impl Session {
    /// With no `symbols`, the snapshot has no stacks.
    pub fn snapshot(&self, mut capture: Capture, symbols: Option<&mut Symbols>) -> Snapshot {
        capture.images.sort_by_key(|image| (image.identity.started, image.identity.id));
        let mut snapshot = Snapshot { info: Some(self.info(&capture)), ..Snapshot::default() };
        let mut tables = symbols.map(|symbols| Tables::new(symbols, &capture.images));
        for (index, image) in capture.images.iter().enumerate() {
            let mut gaps = [gap::all(image, self.traces_heap), self.gaps.clone()].concat();
            if let Some(tables) = &mut tables {
                for (domain, summary) in (0..).zip(self.domains(image)) {
                    let process = index as u32;
                    snapshot.usages.extend(summary.statement.accounts.iter().map(|account| proto::Usage {
                        process,
                        domain,
                        stack: tables.stack(&account.stack),
                        counters: Some(counters(&account.counters)),
                        timeline: Some(self.timeline(&account.timeline)),
                        ..Default::default()
                    }));
                    let base = proto::Detail { process, domain, ..Default::default() };
                    devices::details(self, tables, summary, base, &mut snapshot.details);
                }
                gaps.extend(tables.unreadable_files(image));
            }
            snapshot.processes.push(self.process(image, &gaps));
        }
        if let Some(tables) = tables {
            (snapshot.frames, snapshot.stacks) = (tables.frames, tables.stacks);
        }
        snapshot
    }

    fn shows(&self, domain: Domain) -> bool {
        domain != Domain::Heap || self.traces_heap
    }

    fn domains<'a>(&self, image: &'a Summary) -> impl Iterator<Item = &'a DomainSummary> {
        image.domains.iter().filter(|summary| self.shows(summary.domain))
    }

    fn since_start(&self, time: u64) -> u64 {
        time.saturating_sub(self.started)
    }

    fn info(&self, capture: &Capture) -> proto::Info {
        let folded = &capture.folded;
        let domains = folded.domains.iter().filter(|(domain, _)| self.shows(**domain));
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
                .collect(),
        }
    }

    fn process(&self, image: &Summary, gaps: &[Gap]) -> proto::Process {
        let (state, status) = match image.end {
            None => (State::Running, None),
            Some((End::Exit(status), _)) => (State::Exited, status.map(|status| status as i32)),
            Some((End::Exec, _)) => (State::Execed, None),
            Some((End::Unfollow, _)) => (State::Unfollowed, None),
        };
        let domain = |summary: &DomainSummary| proto::Domain {
            peak_ns: self.since_start(summary.statement.peak_time),
            timeline: Some(self.timeline(&summary.statement.timeline)),
            reserved_bytes: matches!(summary.domain, Domain::Torch(_)).then_some(summary.pool.reserved),
            pool: devices::pool(summary, &image.domains),
            ..totals(summary.domain, &summary.statement.total, summary.statement.unknown_frees)
        };
        let identity = &image.identity;
        let note =
            identity.objects.filter(|_| image.is_python && self.traces_heap).and_then(ObjectAllocator::note);
        proto::Process {
            id: public_id(identity.id),
            parent_id: identity.parent.map_or(0, public_id),
            pid: identity.pid,
            parent_pid: identity.parent_pid,
            command: identity.command.to_vec(),
            label: match &*identity.label {
                "" if image.is_python => python::label(identity, image.accounts()).unwrap_or_default(),
                title => title.into(),
            },
            notes: note
                .map(|(kind, detail)| proto::Note { kind: kind.into(), detail: detail.into() })
                .into_iter()
                .collect(),
            state: state.into(),
            exit_code: status.filter(|&it| libc::WIFEXITED(it)).map(|it| libc::WEXITSTATUS(it) as u32),
            exit_signal: status.filter(|&it| libc::WIFSIGNALED(it)).map(|it| libc::WTERMSIG(it) as u32),
            started_ns: self.since_start(identity.started),
            ended_ns: image.end.map(|(_, time)| self.since_start(time)),
            lost_events: image.lost_events,
            gaps: gaps
                .iter()
                .map(|gap| proto::Gap { kind: gap.kind().into(), detail: gap.detail() })
                .collect(),
            domains: self.domains(image).map(domain).collect(),
            ..Default::default()
        }
    }

    fn timeline(&self, timeline: &Timeline) -> proto::Timeline {
        let points = || timeline.points().iter();
        proto::Timeline {
            interval_ns: timeline.interval(),
            start_ns: points().map(|point| self.since_start(point.start)).collect(),
            max_bytes: points().map(|point| point.max).collect(),
            end_bytes: points().map(|point| point.end).collect(),
        }
    }
}

/// Interleaves the kernel's ids and the daemon's, so that they stay small enough for a JSON number.
fn public_id(id: ImageId) -> u64 {
    (id.0 & !DAEMON_ID_BIT) * 2 - u64::from(id.0 & DAEMON_ID_BIT != 0)
}

fn totals(domain: Domain, total: &Counters, unknown_frees: u64) -> proto::Domain {
    proto::Domain {
        name: domain.name().into(),
        device: domain.device(),
        counters: Some(counters(total)),
        unknown_frees,
        ..proto::Domain::default()
    }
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
