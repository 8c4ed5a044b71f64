use memtrace_proto::{
    Counters, Domain, Frame, Gap, Limits, Snapshot, Verdict, limits::MaxIncrease, process::State,
    verdict::Outcome,
};
use regex_lite::Regex;

use super::check;
use crate::{
    Selection,
    model::made_up::{MIB, SECOND, add_usage, job, python, timeline},
};

/// `test_large` sets the process's peak. `test_small` holds so many MiB in `load`, twice over if it `copies` them.
fn suite(small: u64, copies: bool) -> Snapshot {
    let mut snapshot = job("pytest", 10);
    let mut hold = |frames: &[&str], second: u64, size| {
        let mut held = timeline([(size * MIB, size * MIB), (0, 0)]);
        held.start_ns = vec![second * SECOND, (second + 2) * SECOND];
        let frames = Vec::from_iter(frames.iter().map(|it| python(it, "/job/test_app.py")));
        add_usage(&mut snapshot, "heap", &frames, held);
    };
    hold(&["test_large"], 1, 400);
    hold(&["load", "test_small"], 5, small);
    if copies {
        hold(&["copy", "test_small"], 5, small);
    }
    for (usage, peak) in snapshot.usages.iter_mut().zip([400 * MIB, 0, 0]) {
        usage.counters.as_mut().unwrap().peak_bytes = peak;
    }
    snapshot
}

fn matching(pattern: &str) -> Selection {
    Selection { matching: Some(Regex::new(pattern).unwrap()), ..Selection::default() }
}

fn parse(options: &[&str]) -> Selection {
    use clap::{Args, FromArgMatches};
    let command = Selection::augment_args(clap::Command::new("check").no_binary_name(true));
    Selection::from_arg_matches(&command.get_matches_from(options)).unwrap()
}

fn max_peak(snapshot: Snapshot, mib: u64, selection: &Selection) -> Verdict {
    check(snapshot, None, &Limits { max_peak_bytes: Some(mib * MIB), ..Limits::default() }, selection)
        .unwrap()
}

fn increase(new: Snapshot, old: Snapshot, selection: &Selection) -> Verdict {
    let limits = Limits { max_increase: Some(MaxIncrease::MaxIncreasePercent(5.0)), ..Limits::default() };
    check(new, Some(old), &limits, selection).unwrap()
}

fn with_gap(mut snapshot: Snapshot, kind: &str) -> Snapshot {
    snapshot.processes[0].gaps.push(Gap { kind: kind.into(), detail: "why".into() });
    snapshot
}

#[test]
fn a_match_is_judged_at_its_own_peak() {
    let small = matching("test_small");
    assert_eq!(max_peak(suite(38, true), 80, &small).outcome(), Outcome::Passed);
    assert_eq!(max_peak(suite(38, true), 80, &Selection::default()).outcome(), Outcome::Failed);
    let [result] = &max_peak(suite(38, true), 70, &small).results[..] else { panic!() };
    assert_eq!((result.outcome(), result.bytes, result.lines.len()), (Outcome::Failed, Some(76 * MIB), 2));
    assert_eq!(
        result.text,
        "the heap of the chosen stacks in pid 100 (pytest) peaks at 76.0 MiB. The limit is 70.0 MiB."
    );
}

#[test]
fn a_function_that_has_grown_is_found_under_anothers_peak() {
    let verdict = increase(suite(153, false), suite(38, false), &Selection::default());
    let [whole, grown] = &verdict.results[..] else { panic!("{verdict:?}") };
    assert_eq!((whole.outcome(), verdict.outcome()), (Outcome::Passed, Outcome::Failed));
    assert_eq!(
        (grown.function(), grown.baseline_bytes, grown.bytes),
        ("test_small", Some(38 * MIB), Some(153 * MIB))
    );
    assert_eq!(grown.lines[0].frame.as_ref().unwrap().function(), "load");
    assert_eq!(
        increase(suite(39, false), suite(38, false), &Selection::default()).outcome(),
        Outcome::Passed
    );
    assert_eq!(
        increase(suite(38, true), suite(38, false), &matching("test_large")).outcome(),
        Outcome::Passed
    );
}

#[test]
fn it_never_passes_on_a_gap_but_may_fail_despite_one() {
    let all = Selection::default();
    for kind in [
        "attached_late",
        "lost_events",
        "heap_off",
        "allocator_not_probed",
        "unfollowed",
        "of_a_later_release",
    ] {
        let verdict = max_peak(with_gap(suite(1, false), kind), 500, &all);
        assert_eq!(
            (verdict.outcome(), &verdict.results[0].gaps[..]),
            (Outcome::Unknown, &[kind.to_owned()][..])
        );
        assert_eq!(
            increase(with_gap(suite(1, false), kind), suite(1, false), &all).outcome(),
            Outcome::Unknown
        );
        assert_eq!(
            increase(suite(99, false), with_gap(suite(1, false), kind), &all).outcome(),
            Outcome::Unknown
        );
    }
    assert_eq!(max_peak(with_gap(suite(1, false), "attached_late"), 300, &all).outcome(), Outcome::Failed);
    assert_eq!(max_peak(with_gap(suite(1, false), "lost_events"), 300, &all).outcome(), Outcome::Unknown);
    assert_eq!(max_peak(with_gap(suite(1, false), "filtered"), 500, &all).outcome(), Outcome::Passed);
    assert_eq!(
        max_peak(with_gap(suite(1, false), "filtered"), 500, &matching("load")).outcome(),
        Outcome::Unknown
    );
    assert_eq!(max_peak(job("pytest", 10), 500, &all).outcome(), Outcome::Unknown);
}

#[test]
fn a_stack_that_was_cut_may_have_matched() {
    let mut snapshot = suite(38, true);
    snapshot.stacks[2].frames.pop();
    snapshot.stacks[2].truncation = "too deep".into();
    assert_eq!(max_peak(snapshot, 50, &matching("test_small")).outcome(), Outcome::Unknown);
}

#[test]
fn a_leak_fails_and_a_short_trace_cannot_tell() {
    let no_leaks = |seconds: u64, level: fn(u64) -> u64| {
        let mut snapshot = job("server", seconds);
        add_usage(
            &mut snapshot,
            "heap",
            &[python("serve", "/job/app.py")],
            timeline((0..seconds).map(|it| (level(it), level(it)))),
        );
        check(snapshot, None, &Limits { no_leaks: true, ..Limits::default() }, &Selection::default())
            .unwrap()
            .outcome()
    };
    assert_eq!(no_leaks(20, |second| second * MIB), Outcome::Failed);
    assert_eq!(no_leaks(20, |second| second.min(3) * MIB), Outcome::Passed);
    assert_eq!(no_leaks(3, |_| MIB), Outcome::Unknown);
}

#[test]
fn a_name_that_matches_nothing_is_an_error() {
    let limits = Limits { max_increase: Some(MaxIncrease::MaxIncreaseBytes(0)), ..Limits::default() };
    let error = |pattern| {
        check(suite(1, true), Some(suite(1, false)), &limits, &matching(pattern)).unwrap_err().to_string()
    };
    assert_eq!(error("test_smal$"), "no stack has a frame that matches \"test_smal$\"");
    assert!(error("copy").starts_with("in the baseline: no stack"));
}

#[test]
fn what_the_daemon_gave_up_for_memory_is_a_doubt() {
    let all = Selection::default();
    let mut snapshot = with_gap(suite(1, false), "memory_limit");
    assert_eq!(max_peak(snapshot.clone(), 500, &all).outcome(), Outcome::Passed);
    snapshot.processes[0].set_state(State::Unfollowed);
    assert_eq!(max_peak(snapshot, 500, &all).outcome(), Outcome::Unknown);
}

#[test]
fn a_leak_is_found_in_the_domain_that_was_asked_for() {
    let mut snapshot = job("server", 20);
    for (domain, line, step) in [("heap", 1, 100 * MIB), ("torch", 2, MIB), ("resident", 3, 0)] {
        let frame = Frame { line: Some(line), ..python(domain, "/job/app.py") };
        add_usage(&mut snapshot, domain, &[frame], timeline((1..=20).map(|it| (it * step, it * step))));
    }
    for (domain, culprit) in [("torch", "torch (app.py:2)"), ("resident", "heap (app.py:1)")] {
        let selection = Selection { domain: Some(domain.into()), ..Selection::default() };
        let limits = Limits { no_leaks: true, ..Limits::default() };
        let verdict = check(snapshot.clone(), None, &limits, &selection).unwrap();
        assert!(
            verdict.outcome() == Outcome::Failed && verdict.results[0].text.contains(culprit),
            "{verdict:?}"
        );
    }
}

#[test]
fn a_heap_that_was_only_just_turned_on_cannot_be_cleared_of_leaks() {
    let mut snapshot = suite(1, false);
    snapshot.processes[0].domains[0].started_ns = Some(9 * SECOND);
    let limits = Limits { no_leaks: true, ..Limits::default() };
    assert_eq!(check(snapshot, None, &limits, &Selection::default()).unwrap().outcome(), Outcome::Unknown);
}

#[test]
fn a_process_that_is_no_longer_listed_may_have_run_in_a_window() {
    let mut snapshot = suite(1, false);
    let counters = Some(Counters { peak_bytes: 8192 * MIB, ..Counters::default() });
    let info = snapshot.info.as_mut().unwrap();
    info.folded_processes = 1;
    info.folded_domains = vec![Domain { name: "heap".into(), counters, ..Domain::default() }];
    let max_live = Limits { max_live_bytes: Some(MIB), ..Limits::default() };
    assert_eq!(
        check(snapshot.clone(), None, &max_live, &Selection::default()).unwrap().outcome(),
        Outcome::Passed
    );
    let verdict = max_peak(snapshot, 500, &parse(&["--from=4s"]));
    assert!(
        verdict.outcome() == Outcome::Unknown && verdict.results[0].text.contains("may have had 8.00 GiB"),
        "{verdict:?}"
    );
}

#[test]
fn a_pid_means_nothing_in_another_run() {
    let mut other = suite(1, false);
    other.info.as_mut().unwrap().started_unix_ns += 1;
    let limits = Limits { max_increase: Some(MaxIncrease::MaxIncreaseBytes(0)), ..Limits::default() };
    let against = |baseline| check(suite(1, false), Some(baseline), &limits, &parse(&["--pid=100"]));
    assert_eq!(against(suite(1, false)).unwrap().outcome(), Outcome::Passed);
    assert!(against(other).unwrap_err().to_string().contains("another run"));
}
