//! The series of each process. Only the largest running processes get any, and no label comes from a command line.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use memtrace_proto::{Domain, Gpu, Process};
use memtrace_report::{is_of_pages, library_name, printable};

use super::scrape::{Labels, Scrape};
use crate::linux;

/// For each process, since one can report any number of made-up devices.
const MAX_DOMAINS: usize = 64;

/// For each of its GPUs.
const MAX_LIBRARIES: usize = 8;

/// The kernel's name for a process, up to its first space. A process that sets its title often puts arguments there.
pub fn short_name(process: &Process) -> String {
    let name = linux::process::name(process.pid).unwrap_or_default();
    let first = name.split_whitespace().next().unwrap_or("?").trim_end_matches(':');
    if first.is_empty() { "?".into() } else { printable(first).into() }
}

/// False for a heap that is no longer traced. It keeps its last figures, which a scraper would take for present ones.
pub fn is_current(process: &Process, domain: &Domain) -> bool {
    domain.name != "heap" || process.gaps.iter().all(|gap| gap.kind != "heap_off")
}

fn rss(process: &Process) -> Option<u64> {
    process.footprint.map(|footprint| footprint.rss_bytes)
}

/// What processes are ranked by: the resident set or the largest allocator's live bytes, whichever is more. A process
/// that fills a GPU may have a small resident set.
fn size(process: &Process) -> Option<u64> {
    let allocators = process.domains.iter().filter(|it| !is_of_pages(&it.name) && is_current(process, it));
    allocators.filter_map(|domain| Some(domain.counters?.live_bytes)).chain(rss(process)).max()
}

fn process_labels(process: &Process) -> Labels {
    Labels::default()
        .with("pid", &process.pid.to_string())
        .with("name", &short_name(process))
        .with("uid", &process.uid.map(|uid| uid.to_string()).unwrap_or_default())
        .with("unit", &process.unit)
        .with("container_id", &process.container_id)
        .with("namespace", &process.namespace)
        .with("pod", &process.pod)
        .with("container", &process.container)
        .with("job", &process.job)
}

/// Adds the series of the `limit` largest processes, and totals for the rest.
pub fn add(scrape: &mut Scrape, mut processes: Vec<Process>, limit: usize) {
    processes.sort_by_cached_key(|process| (Reverse(size(process)), process.pid));
    let unlisted = processes.split_off(limit.min(processes.len()));
    scrape.gauge("unlisted_processes", "Running processes beyond --metrics-processes", unlisted.len() as u64);
    scrape.gauge(
        "unlisted_rss_bytes",
        "The sum of their resident sets",
        unlisted.iter().filter_map(rss).sum(),
    );

    let listed = Vec::from_iter(processes.iter().map(|process| (process_labels(process), process)));
    let resident_sets = listed.iter().filter_map(|(labels, process)| Some((labels.clone(), rss(process)?)));
    scrape.gauges("process_rss_bytes", "A process's resident set", resident_sets);
    let gaps = listed.iter().flat_map(|(labels, process)| {
        let kinds = BTreeSet::from_iter(process.gaps.iter().map(|gap| &*gap.kind));
        kinds.into_iter().map(move |kind| (labels.clone().with("kind", kind), 1))
    });
    scrape.gauges("process_gap", "1 for each reason why a process's figures are incomplete", gaps);
    add_domains(scrape, &listed);
    add_gpus(scrape, &listed);
}

fn add_domains(scrape: &mut Scrape, processes: &[(Labels, &Process)]) {
    let mut domains = Vec::new();
    for (labels, process) in processes {
        for domain in process.domains.iter().filter(|it| is_current(process, it)).take(MAX_DOMAINS) {
            let labels = labels
                .clone()
                .with("domain", &domain.name)
                .with("device", domain.device.as_deref().unwrap_or_default())
                .with("estimated", &domain.estimated.to_string());
            domains.push((labels, domain));
        }
    }
    let series = |figure: fn(&Domain) -> Option<u64>| {
        domains.iter().filter_map(move |(labels, domain)| Some((labels.clone(), figure(domain)?)))
    };
    let live = series(|domain| Some(domain.counters?.live_bytes));
    scrape.gauges("live_bytes", "Allocated and not yet freed. Never add domains together", live);
    let peak = series(|domain| Some(domain.counters?.peak_bytes));
    scrape.gauges("peak_bytes", "The most that has been live", peak);
    let allocated = series(|domain| Some(domain.counters?.allocated_bytes));
    scrape.counters("allocated_bytes", "Ever allocated", allocated);
    let reserved = series(|domain| domain.reserved_bytes);
    scrape.gauges("reserved_bytes", "What the allocator has set aside", reserved);
    let private = series(|domain| domain.pool?.private_pool_bytes);
    scrape.gauges("private_pool_bytes", "Reserved for PyTorch's private pools, and in no block", private);
}

fn add_gpus(scrape: &mut Scrape, processes: &[(Labels, &Process)]) {
    let mut gpus = Vec::new();
    for (labels, process) in processes {
        for gpu in process.gpus.iter().take(MAX_DOMAINS) {
            let labels = labels
                .clone()
                .with("device", gpu.device.as_deref().unwrap_or_default())
                .with("gpu", &gpu.index.map(|index| index.to_string()).unwrap_or_default())
                .with("uuid", gpu.uuid.as_deref().unwrap_or_default());
            gpus.push((labels, gpu));
        }
    }
    let series = |figure: fn(&Gpu) -> Option<u64>| {
        gpus.iter().filter_map(move |(labels, gpu)| Some((labels.clone(), figure(gpu)?)))
    };
    let counted = series(|gpu| gpu.counted_bytes);
    scrape.gauges(
        "gpu_counted_bytes",
        "PyTorch's segments on a GPU, and what other code has allocated there",
        counted,
    );
    let of_driver = series(|gpu| gpu.driver_bytes);
    scrape.gauges("gpu_driver_bytes", "What NVML says that the process holds on a GPU", of_driver);
    let outside = gpus.iter().flat_map(|(labels, gpu)| {
        // Two files can have one name, and two series can't.
        let mut by_name = BTreeMap::<_, u64>::new();
        for share in gpu.outside.iter().take(MAX_LIBRARIES) {
            let sum = by_name.entry(library_name(share)).or_default();
            *sum = sum.saturating_add(share.bytes);
        }
        by_name.into_iter().map(move |(name, bytes)| (labels.clone().with("library", name), bytes))
    });
    scrape.gauges("gpu_outside_bytes", "What a library holds on a GPU, outside PyTorch's segments", outside);
}
