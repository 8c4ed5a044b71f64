//! `/metrics`: the figures of the traced processes and of the daemon itself, for Prometheus.

mod processes;
mod scrape;

use std::sync::atomic::Ordering;

use memtrace_core::SECOND;
use memtrace_proto::Status;
use memtrace_report::event::kind_name;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

pub use self::processes::{is_current, short_name};
use self::scrape::{Labels, Scrape};
use super::{State, saved::SavedSnapshots};

/// The body of the response. This blocks until the tracer has answered.
pub fn write(state: &State) -> Result<Vec<u8>, tonic::Status> {
    let tracer = &state.tracer;
    let mut scrape = Scrape::new();
    let running = tracer.totals()?;
    processes::add(&mut scrape, running, state.metrics_processes);
    add_status(&mut scrape, &tracer.status(None)?);
    let incidents =
        tracer.incidents().map(|(kind, count)| (Labels::default().with("kind", &kind_name(kind)), count));
    scrape.counters("incidents", "Processes that ran out of memory or passed --snapshot-at-rss", incidents);
    let refusals = state.refusals.load(Ordering::Relaxed);
    scrape.counter(
        "refusals",
        "Connections that were turned away, and requests that lacked credentials",
        refusals,
    );
    if let Some(saved) = &state.saved {
        add_saved_snapshots(&mut scrape, &**saved);
    }
    scrape.encode().map(Vec::from).map_err(|error| tonic::Status::internal(error.to_string()))
}

fn add_status(scrape: &mut Scrape, status: &Status) {
    let version = Labels::default().with("version", &status.version);
    scrape.gauges("build_info", "The daemon's version", [(version, 1)]);
    scrape.gauge("uptime_seconds", "How long the daemon has run", status.uptime_ns / SECOND);
    scrape.gauge("followed_processes", "Processes that are being traced", status.running_processes);
    scrape.counter("events", "Events that have been accounted for", status.events);
    scrape.counter("lost_events", "Events that were dropped", status.lost_events);
    scrape.gauge("stacks", "Distinct stacks that are kept", status.stacks);
    scrape.gauge("daemon_memory_bytes", "The daemon's memory, without its rings", status.memory_bytes);
    scrape.gauge("daemon_max_memory_bytes", "Its --max-memory", status.max_memory_bytes);
    scrape.gauge("daemon_ring_bytes", "The size of its rings", status.ring_bytes);
    let drops = status.times_detail_dropped;
    scrape.counter("detail_drops", "Times that detail was given up to stay within --max-memory", drops);
    if let Some(percent) = status.trees.iter().filter_map(|tree| tree.overhead_percent).reduce(f64::max) {
        let help = "The estimated slowdown of the tree that is slowed most";
        scrape.ratio("overhead_ratio", help, percent / 100.0);
    }
}

fn add_saved_snapshots(scrape: &mut Scrape, saved: &dyn SavedSnapshots) {
    scrape.counter("save_failures", "Snapshots that could not be saved", saved.failures());
    if let Ok(history) = saved.history() {
        scrape.gauge("history_snapshots", "Snapshots of --snapshot-every", history.len() as u64);
        scrape.gauge("history_bytes", "The size of those", history.iter().map(|it| it.size_bytes).sum());
    }
    if let Ok(sizes) = saved.sizes() {
        scrape.gauge("saved_snapshots", "Snapshots in --state-dir", sizes.len() as u64);
        scrape.gauge("saved_bytes", "Their size", sizes.iter().map(|(_, size)| size).sum());
    }
}
