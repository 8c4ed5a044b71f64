//! `memtracectl check`: judging a snapshot by limits.
//!
//! A limit holds only if the most that the figure can be is within it, and no gap may have made that too low.
//!
//! | File | Job |
//! | --- | --- |
//! | `subject.rs` | The books and stacks that are judged |
//! | `measure.rs` | The own peak of some stacks, with its bounds |
//! | `doubts.rs` | The gaps that keep a figure from being trusted |
//! | `ruling.rs` | One figure against its limit |
//! | `baseline.rs` | The same against a baseline, and the search for functions that have grown |

mod baseline;
mod doubts;
mod measure;
mod ruling;
mod subject;
#[cfg(test)]
mod tests;

use memtrace_proto::{LimitResult, Limits, LineShare, Process, Snapshot, Verdict, verdict::Outcome};

use self::{baseline::Comparison, doubts::Question, subject::Subject};
use super::{
    error::{Error, Reason},
    filter::{Filter, drop_matching, keep_matching},
    findings,
    leaks::{MIN_GROWTH_NS, MIN_TRACED_NS, domain_span},
    needs::Needs,
    selection::Selection,
};
use crate::{
    display::units::duration,
    model::{
        process::{size, traced_span},
        view::View,
    },
};

/// Drops the processes and the time that were not asked for. Every domain and stack stays, since the others bound what
/// the chosen ones can have held.
fn narrow(snapshot: &mut Snapshot, selection: &Selection) -> Result<(), Error> {
    let Selection { pid, host, pod, domain, device, .. } = selection;
    Filter {
        pids: pid,
        host: host.as_deref(),
        pod: pod.as_deref(),
        domain: domain.as_deref(),
        device: device.as_deref(),
    }
    .check(snapshot)?;
    let whole = Selection { domain: None, device: None, matching: None, exclude: None, ..selection.clone() };
    let folded = snapshot.info.as_ref().map(|it| it.folded_domains.clone()).unwrap_or_default();
    whole.filter(snapshot, Needs::NONE)?;
    // The processes that are no longer listed may have run in a window, and then held up to their peak.
    if let Some(info) =
        snapshot.info.as_mut().filter(|it| it.folded_processes > 0 && selection.times.is_set())
    {
        info.folded_domains = folded;
        info.folded_domains
            .iter_mut()
            .flat_map(|it| &mut it.counters)
            .for_each(|it| it.live_bytes = it.peak_bytes);
    }
    Ok(())
}

/// Judges what the selection leaves of a snapshot. `max_increase` needs the baseline. It compares peaks, unless the
/// selection has another view.
pub fn check(
    mut snapshot: Snapshot,
    baseline: Option<Snapshot>,
    limits: &Limits,
    selection: &Selection,
) -> Result<Verdict, Error> {
    narrow(&mut snapshot, selection)?;
    let subject = Subject::new(&snapshot, selection)?;
    let mut results = Vec::new();
    let mut notes = Vec::new();
    results.extend(limits.max_peak_bytes.map(|it| ruling::of_size("max_peak", it, &subject, View::Peak)));
    results.extend(limits.max_live_bytes.map(|it| ruling::of_size("max_live", it, &subject, View::Live)));
    if let Some(increase) = limits.max_increase {
        let mut baseline = baseline.ok_or(Reason::NoBaseline)?;
        let trace = |it: &Snapshot| it.info.as_ref().map(|it| (it.started_unix_ns, it.host.clone()));
        if !selection.pid.is_empty() && trace(&baseline) != trace(&snapshot) {
            return Err(Reason::PidInOtherRun.into());
        }
        // Another run has another host and pod.
        let selection = Selection { host: None, pod: None, ..selection.clone() };
        let in_baseline = |error| Reason::InBaseline(Box::new(error));
        narrow(&mut baseline, &selection).map_err(in_baseline)?;
        let old = Subject::new(&baseline, &selection).map_err(in_baseline)?;
        let view = selection.view.unwrap_or(View::Peak);
        results.extend(Comparison { new: &subject, old: &old, increase, view }.results(&mut notes));
    }
    let largest = subject.books.iter().max_by_key(|it| View::Peak.of(it.domain.counters));
    if let Some(books) = largest.filter(|_| !results.is_empty() && subject.domain == "heap") {
        let of_figures = books.process.notes.iter().filter(|it| !crate::model::noise::is_about_names(it));
        notes.extend(of_figures.map(|it| it.detail.clone()));
    }
    let domain = subject.domain.to_owned();
    if limits.no_leaks {
        results.extend(leaks(snapshot, &domain, selection)?);
    }
    let outcome = results.iter().map(|it| it.outcome).max().ok_or(Reason::NoLimit)?;
    Ok(Verdict { outcome, results, notes })
}

/// A result for each leak, or one that says that there is none.
fn leaks(mut snapshot: Snapshot, domain: &str, selection: &Selection) -> Result<Vec<LimitResult>, Error> {
    selection.matching.iter().try_for_each(|pattern| keep_matching(&mut snapshot, pattern))?;
    selection.exclude.iter().for_each(|pattern| drop_matching(&mut snapshot, pattern));
    let result = |text| LimitResult { limit: "no_leaks".into(), text, ..LimitResult::default() };
    let found = findings::find_leaks(
        &snapshot,
        &selection.own,
        selection.domain.as_deref(),
        selection.device.as_deref(),
    );
    if !found.is_empty() {
        let failure = |mut leak: memtrace_proto::Finding| {
            let process =
                snapshot.processes.iter().find(|it| Some(it.id) == leak.processes.first().map(|it| it.id));
            let gaps = process.iter().flat_map(|it| &it.gaps).filter(|gap| doubts::may_be_too_high(gap));
            let doubts = Vec::from_iter(gaps.map(|gap| doubts::Doubt { process, gap }));
            let line = leak.own_frame.map(|at| leak.frames.swap_remove(at as usize));
            let lines = Vec::from_iter(line.map(|it| LineShare {
                frame: Some(it),
                bytes: leak.bytes,
                baseline_bytes: None,
            }));
            let failure = LimitResult {
                bytes: Some(leak.bytes),
                process: leak.processes.into_iter().next(),
                lines,
                ..result(leak.text)
            };
            ruling::conclude(failure, Outcome::Failed, &doubts)
        };
        return Ok(found.into_iter().map(failure).collect());
    }

    let traced = |process| traced_span(&snapshot, process).duration_ns();
    // A heap can have been turned on for a part of that.
    let in_domain = |process: &Process| {
        let spans = process
            .domains
            .iter()
            .filter(|it| it.name == domain)
            .map(|it| domain_span(&snapshot, process, it));
        spans.map(|it| it.duration_ns()).max().unwrap_or(traced_span(&snapshot, process).duration_ns())
    };
    let longest = snapshot.processes.iter().max_by_key(|it| size(it, View::Peak)).map_or(0, in_domain);
    if longest < MIN_GROWTH_NS {
        let text = format!(
            "{} is too short a trace to show a leak. Repeat the work for some seconds, or use --max-live.",
            duration(longest)
        );
        return Ok(vec![ruling::conclude(result(text), Outcome::Unknown, &[])]);
    }
    let question = Question { domain, needs_frames: selection.has_pattern(), is_of_growth: true };
    let mut doubts = question.doubts(&snapshot, None);
    doubts.retain(|it| it.process.is_some_and(|process| traced(process) >= MIN_TRACED_NS));
    Ok(vec![ruling::conclude(
        result(format!("nothing keeps growing in {} of tracing.", duration(longest))),
        Outcome::Passed,
        &doubts,
    )])
}
