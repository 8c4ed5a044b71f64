//! `--at`, `--from` and `--to`: making a snapshot say what was so in a part of its trace.
//!
//! | File | Job |
//! | --- | --- |
//! | `times.rs` | The options, and the part of the trace that they stand for |
//! | `figures.rs` | Where one domain's figures come from, and how accurate they are |
//! | `narrow.rs` | Putting them in its place |
//! | `timelines.rs` | The part of a timeline |
//! | `pools.rs` | PyTorch's segments and blocks, by undoing its later events |
//! | `page.rs` | What the page needs to choose windows by itself |

mod figures;
mod narrow;
mod page;
mod pools;
#[cfg(test)]
mod tests;
mod timelines;
mod times;

use memtrace_proto::{Process, Snapshot, Usage, Window, process::State};

pub(crate) use self::page::sample_for_page;
pub use self::times::Times;
use super::{error::Error, filter::retain_processes};
use crate::model::{process::traced_span, timeline::TimeSpan};

/// Leaves the snapshot with the figures of a window, and with the processes that ran in it. It fails if that is not a part
/// of the trace.
pub fn apply_window(snapshot: &mut Snapshot, window: Window) -> Result<(), Error> {
    let span = times::span_of(snapshot, window)?;
    let first_ns = if window.only_running { span.to_ns } else { span.from_ns };
    // The end of a job's trace is after that of its processes.
    let last_end_ns = snapshot.processes.iter().map(|it| traced_span(snapshot, it).to_ns).max().unwrap_or(0);
    retain_processes(snapshot, |snapshot, it| {
        it.started_ns <= span.to_ns && traced_span(snapshot, it).to_ns >= first_ns.min(last_end_ns)
    });

    let traced = Vec::from_iter(snapshot.processes.iter().map(|it| traced_span(snapshot, it)));
    snapshot.usages.sort_by_key(|it| (it.process, it.domain));
    let mut rest = &mut snapshot.usages[..];
    for ((index, process), traced) in (0..).zip(&mut snapshot.processes).zip(&traced) {
        let part = Part::new(span, *traced);
        let has_every_stack = process.gaps.iter().all(|gap| gap.kind != "filtered");
        for (domain_index, domain) in (0..).zip(&mut process.domains) {
            let count = rest.partition_point(|it| (it.process, it.domain) == (index, domain_index));
            let usages = rest.split_off_mut(..count).unwrap_or_default();
            narrow::narrow(domain, usages, part, has_every_stack);
        }
        rewind(process, part);
    }
    snapshot.usages.retain(has_figures);
    pools::rewind(snapshot, span, &traced);

    let info = snapshot.info.get_or_insert_default();
    if span.from_ns > 0 || span.to_ns < info.taken_ns {
        // Nothing says when the processes that are no longer listed ran. Their number and their gaps stay.
        info.folded_domains.clear();
    }
    info.taken_ns = span.to_ns;
    info.window =
        Some(Window { from_ns: Some(span.from_ns), to_ns: Some(span.to_ns), is_unix: false, ..window });
    Ok(())
}

/// The part of a window in which one process was traced.
#[derive(Clone, Copy)]
struct Part {
    span: TimeSpan,
    /// Whether it begins with the process's trace.
    has_start: bool,
    /// Whether it ends with it.
    has_end: bool,
}

impl Part {
    fn new(window: TimeSpan, traced: TimeSpan) -> Self {
        let to_ns = window.to_ns.min(traced.to_ns);
        let span = TimeSpan { from_ns: window.from_ns.max(traced.from_ns).min(to_ns), to_ns };
        Self { span, has_start: window.from_ns <= traced.from_ns, has_end: window.to_ns >= traced.to_ns }
    }
}

fn has_figures(usage: &Usage) -> bool {
    let held = usage.timeline.iter().flat_map(|it| &it.max_bytes).any(|&bytes| bytes > 0);
    held || usage.counters.unwrap_or_default() != Default::default()
}

/// Takes back what is only known of a process's end, or of its whole life.
fn rewind(process: &mut Process, part: Part) {
    if part.has_start && part.has_end {
        return;
    }
    process.peak_rss_bytes = None;
    process.rss.iter_mut().for_each(|rss| timelines::clip(rss, part.span));
    if !part.has_end {
        process.set_state(State::Running);
        process.ended_ns = None;
        process.exit_code = None;
        process.exit_signal = None;
        process.oom_killed = false;
        process.footprint = None;
        process.gpus.retain(|it| it.device.is_some());
        for gpu in &mut process.gpus {
            gpu.counted_bytes = None;
            gpu.driver_bytes = None;
            gpu.outside.clear();
        }
        process.domains.iter_mut().for_each(|it| _ = it.stopped_ns.take_if(|time| *time > part.span.to_ns));
    }
}
