//! `/metrics`. Only the largest running processes get series, and no label comes from a command line.

use std::{cmp::Reverse, collections::BTreeSet, fmt, sync::atomic::Ordering};

use memtrace_proto::{Domain, Process, Status};
use memtrace_report::{event::kind_name, is_of_pages, printable};

use self::MetricType::{Counter, Gauge};
use super::State;
use crate::{
    process::running,
    tracer::{Query, Subset},
};

/// A process can make up any number of devices.
const MAX_DOMAINS: usize = 64;

type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Copy)]
enum MetricType {
    Counter,
    Gauge,
}

struct Family {
    name: &'static str,
    kind: MetricType,
    help: &'static str,
    series: Vec<(Labels, f64)>,
}

#[derive(Default)]
struct Scrape(Vec<Family>);

/// Prometheus's text format, which every scraper reads; promtool can't check OpenMetrics.
impl fmt::Display for Scrape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Family { name, kind, help, series } in self.0.iter().filter(|family| !family.series.is_empty()) {
            let (name, kind) = match kind {
                Counter => (format!("memtrace_{name}_total"), "counter"),
                Gauge => (format!("memtrace_{name}"), "gauge"),
            };
            writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for (labels, value) in series {
                let pair = |(key, text): &(_, String)| {
                    format!("{key}=\"{}\"", printable(text).replace('\\', r"\\").replace('"', "\\\""))
                };
                match Vec::from_iter(labels.iter().map(pair)).join(",").as_str() {
                    "" => writeln!(out, "{name} {value}")?,
                    labels => writeln!(out, "{name}{{{labels}}} {value}")?,
                }
            }
        }
        Ok(())
    }
}

/// The kernel's name for a process, up to its first space: a title, which may have arguments, often sets it.
pub fn name(process: &Process) -> String {
    let name = running::name(process.pid).unwrap_or_default();
    let first = name.split_whitespace().next().unwrap_or("?").trim_end_matches(':');
    if first.is_empty() { "?".into() } else { printable(first).into() }
}

/// A heap that is no longer traced keeps its last figures, which would pass for today's.
pub fn is_current(process: &Process, domain: &Domain) -> bool {
    domain.name != "heap" || process.gaps.iter().all(|gap| gap.kind != "heap_off")
}

fn rss(process: &Process) -> Option<u64> {
    process.footprint.map(|it| it.rss_bytes)
}

/// A process that fills a GPU may have a small resident set.
fn size(process: &Process) -> Option<u64> {
    let blocks = process.domains.iter().filter(|it| !is_of_pages(&it.name) && is_current(process, it));
    blocks.filter_map(|it| Some(it.counters?.live_bytes)).chain(rss(process)).max()
}

fn with(labels: &[(&'static str, String)], more: &[(&'static str, &str)]) -> Labels {
    let more = more.iter().filter(|(_, value)| !value.is_empty());
    labels.iter().cloned().chain(more.map(|&(key, value)| (key, value.into()))).collect()
}

impl Scrape {
    fn add(
        &mut self,
        name: &'static str,
        kind: MetricType,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let series = series.into_iter().map(|(labels, value)| (labels, value as f64)).collect();
        self.0.push(Family { name, kind, help, series });
    }

    fn one(&mut self, name: &'static str, kind: MetricType, help: &'static str, value: u64) {
        self.add(name, kind, help, [(Vec::new(), value)]);
    }

    fn processes(&mut self, mut processes: Vec<Process>, limit: usize) {
        processes.sort_by_cached_key(|process| (Reverse(size(process)), process.pid));
        let others = processes.split_off(limit.min(processes.len()));
        self.one(
            "unlisted_processes",
            Gauge,
            "Running processes beyond --metrics-processes.",
            others.len() as u64,
        );
        self.one(
            "unlisted_rss_bytes",
            Gauge,
            "The sum of their resident sets.",
            others.iter().filter_map(rss).sum(),
        );

        let label = |it: &Process| {
            let pid = it.pid.to_string();
            let uid = it.uid.map(|uid| uid.to_string()).unwrap_or_default();
            with(
                &[],
                &[
                    ("pid", &pid),
                    ("name", &name(it)),
                    ("uid", &uid),
                    ("unit", &it.unit),
                    ("container_id", &it.container_id),
                ],
            )
        };
        let listed: Vec<_> = processes.iter().map(|process| (label(process), process)).collect();
        let sets = listed.iter().filter_map(|(labels, process)| Some((labels.clone(), rss(process)?)));
        self.add("process_rss_bytes", Gauge, "A process's resident set.", sets);
        let gaps = listed.iter().flat_map(|(labels, process)| {
            let kinds = BTreeSet::from_iter(process.gaps.iter().map(|gap| &*gap.kind));
            kinds.into_iter().map(move |kind| (with(labels, &[("kind", kind)]), 1))
        });
        self.add("process_gap", Gauge, "1 for each reason why a process's figures are incomplete.", gaps);

        let mut domains = Vec::new();
        for (labels, process) in &listed {
            for it in process.domains.iter().filter(|it| is_current(process, it)).take(MAX_DOMAINS) {
                let device = it.device.as_deref().unwrap_or("");
                let estimated = if it.estimated { "true" } else { "false" };
                domains.push((
                    with(labels, &[("domain", &it.name), ("device", device), ("estimated", estimated)]),
                    it,
                ));
            }
        }
        let mut each = |name, kind, help, figure: fn(&Domain) -> Option<u64>| {
            self.add(
                name,
                kind,
                help,
                domains.iter().filter_map(|(labels, it)| Some((labels.clone(), figure(it)?))),
            );
        };
        each("live_bytes", Gauge, "Allocated and not yet freed. Never add domains together.", |it| {
            Some(it.counters?.live_bytes)
        });
        each("peak_bytes", Gauge, "The most that has been live.", |it| Some(it.counters?.peak_bytes));
        each("allocated_bytes", Counter, "Ever allocated.", |it| Some(it.counters?.allocated_bytes));
        each("reserved_bytes", Gauge, "What the allocator has set aside.", |it| it.reserved_bytes);
    }

    fn daemon(&mut self, status: &Status) {
        self.add(
            "build_info",
            Gauge,
            "The daemon's version.",
            [(with(&[], &[("version", &status.version)]), 1)],
        );
        self.one(
            "uptime_seconds",
            Gauge,
            "How long the daemon has run.",
            status.uptime_ns / crate::clock::SECOND,
        );
        self.one("followed_processes", Gauge, "Processes that are being traced.", status.running_processes);
        self.one("events", Counter, "Events that have been accounted for.", status.events);
        self.one("lost_events", Counter, "Events that were dropped.", status.lost_events);
        self.one("stacks", Gauge, "Distinct stacks that are kept.", status.stacks);
        self.one(
            "daemon_memory_bytes",
            Gauge,
            "The daemon's memory, without its rings.",
            status.memory_bytes,
        );
        self.one("daemon_max_memory_bytes", Gauge, "Its --max-memory.", status.max_memory_bytes);
        self.one("daemon_ring_bytes", Gauge, "The size of its rings.", status.ring_bytes);
        self.one(
            "detail_drops",
            Counter,
            "Times that detail was given up to stay within --max-memory.",
            status.times_detail_dropped,
        );
        let worst = status.trees.iter().filter_map(|tree| tree.overhead_percent).reduce(f64::max);
        let series = Vec::from_iter(worst.map(|percent| (Vec::new(), percent / 100.0)));
        self.0.push(Family {
            name: "overhead_ratio",
            kind: Gauge,
            help: "The estimated slowdown of the tree that is slowed most.",
            series,
        });
    }
}

pub fn write(state: &State) -> Result<Vec<u8>, tonic::Status> {
    let tracer = &state.tracer;
    let mut scrape = Scrape::default();
    scrape.processes(
        tracer.snapshot(Query::default(), Subset::Running, false)?.processes,
        state.metrics_processes,
    );
    scrape.daemon(&tracer.status(None)?);
    let incidents = tracer.incidents().map(|(kind, count)| (vec![("kind", kind_name(kind))], count));
    scrape.add(
        "incidents",
        Counter,
        "Processes that ran out of memory or passed --snapshot-at-rss.",
        incidents,
    );
    scrape.one(
        "refusals",
        Counter,
        "Connections that were turned away, and requests that lacked credentials.",
        state.refusals.load(Ordering::Relaxed),
    );
    if let Some(store) = &state.store {
        scrape.one(
            "save_failures",
            Counter,
            "Snapshots that could not be saved.",
            store.failures.load(Ordering::Relaxed),
        );
        if let Ok(sizes) = store.sizes() {
            scrape.one("saved_snapshots", Gauge, "Snapshots in --state-dir.", sizes.len() as u64);
            scrape.one("saved_bytes", Gauge, "Their size.", sizes.iter().map(|(_, size)| size).sum());
        }
    }
    Ok(scrape.to_string().into())
}
