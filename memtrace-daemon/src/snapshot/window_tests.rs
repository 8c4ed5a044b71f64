//! Tests that the report crate's windows and checks work on the past as the ledger records it, from made-up events.

use memtrace_core::{
    SECOND,
    ledger::{Accounts, Amount},
};
use memtrace_proto::{Limits, Window, resolution::Accuracy, verdict::Outcome};
use memtrace_report::{Selection, View, apply_window, check};

use super::*;

const MB: u64 = 1_000_000;
const STACKS: [&str; 5] = ["enrich", "export", "summarize", "serve", "remember"];
const SPIKES: [u64; 3] = [300 * MB, 120 * MB, 200 * MB];
const TICK: u64 = SECOND / 100;

/// An hour in which `serve` holds up to 10 MB in a fast sawtooth and `remember` leaks. Each of the others takes 1 MB every
/// few seconds, so that its timeline is coarse, and has one spike of 0.3 s, in the three seconds from `first_spike`.
fn hour(first_spike: u64) -> Snapshot {
    let mut accounts = Accounts::default();
    let mut held = Vec::new();
    for tick in 1..360_000 {
        let time = tick * TICK;
        let mut hold = |stack: usize, bytes, ticks| {
            let amount = Amount { bytes, count: 1 };
            held.push((tick + ticks, accounts.add(time, &stack, None, amount), amount));
        };
        hold(3, tick * 7919 % MB, 10);
        for (stack, size) in SPIKES.into_iter().enumerate() {
            match tick {
                _ if time == (first_spike + stack as u64) * SECOND => hold(stack, size, 30),
                _ if tick % 307 == stack as u64 => hold(stack, MB, 5),
                _ => {}
            }
        }
        accounts.add(time, &4, None, Amount { bytes: 100, count: 1 });
        for (_, charge, amount) in held.extract_if(.., |it| it.0 == tick) {
            accounts.subtract(time + TICK / 2, charge, amount, false);
        }
    }

    let session = Session {
        started: 0,
        started_unix: 0,
        gaps: Vec::new(),
        health: Health::new(),
        perf_maps: PerfMaps::default(),
        pods: Default::default(),
    };
    let statement = accounts.statement();
    let domain = proto::Domain {
        peak_ns: statement.peak_time,
        timeline: Some(session.timeline(&statement.timeline)),
        moments: statement.moments.iter().map(|it| session.moment(it)).collect(),
        moment_interval_ns: statement.moment_interval,
        ..totals(Domain::Heap, &statement.total, 0)
    };
    let usage = |account: &memtrace_core::ledger::Account<usize>| {
        let figures = account.figures(&mut Figures::default()).clone();
        proto::Usage {
            stack: account.stack as u32,
            counters: Some(counters(&figures.counters)),
            timeline: Some(session.timeline(&figures.timeline)),
            samples: figures.samples(&statement.moments).map(sample).collect(),
            ..Default::default()
        }
    };
    let snapshot = Snapshot {
        info: Some(proto::Info { taken_ns: 3600 * SECOND, ..Default::default() }),
        processes: vec![proto::Process { id: 1, domains: vec![domain], ..Default::default() }],
        frames: STACKS.map(|name| proto::Frame { function: Some(name.into()), ..Default::default() }).into(),
        stacks: (0..5).map(|it| proto::Stack { frames: vec![it], ..Default::default() }).collect(),
        usages: statement.accounts.iter().map(usage).collect(),
        ..Snapshot::default()
    };
    Packed::from(snapshot).unpack()
}

fn window(mut snapshot: Snapshot, from_ns: u64, to_ns: u64) -> Snapshot {
    apply_window(&mut snapshot, Window { from_ns: Some(from_ns), to_ns: Some(to_ns), ..Window::default() })
        .unwrap();
    let domain = &snapshot.processes[0].domains[0];
    let of_stacks = snapshot.usages.iter().map(|it| (&it.timeline, it.counters));
    for (timeline, counters) in of_stacks.chain([(&domain.timeline, domain.counters)]) {
        let (timeline, counters) = (timeline.as_ref().unwrap(), counters.unwrap());
        assert_eq!(timeline.end_bytes.last().unwrap_or(&0), &counters.live_bytes);
        assert!(timeline.max_bytes.iter().max().unwrap_or(&0) >= &counters.peak_bytes);
    }
    snapshot
}

fn bytes(snapshot: &Snapshot, stack: usize, view: View) -> u64 {
    snapshot.usages.iter().find(|it| it.stack == stack as u32).map_or(0, |it| view.of(it.counters).bytes)
}

fn accuracy(snapshot: &Snapshot) -> proto::Resolution {
    snapshot.processes[0].domains[0].resolution.unwrap()
}

#[test]
fn each_spike_of_an_hour_is_found_in_its_own_window() {
    for first in [3, 1800, 3590] {
        let whole = hour(first);
        for (stack, size) in SPIKES.into_iter().enumerate() {
            let began = (first + stack as u64) * SECOND;
            let part = window(whole.clone(), began - SECOND / 3, began + SECOND * 2 / 3);
            assert!(bytes(&part, stack, View::Peak).abs_diff(size) <= MB, "{first}, {stack}");
            assert_eq!(accuracy(&part).peak(), Accuracy::Unspecified);
            assert!((0..3).all(|other| other == stack || bytes(&part, other, View::Peak) <= MB));
            assert!(bytes(&part, stack, View::Live) <= MB && bytes(&part, stack, View::Allocated) >= size);
            let during = window(whole.clone(), 0, began + SECOND / 7);
            assert!(bytes(&during, stack, View::Live).abs_diff(size) <= MB, "{first}, {stack}");
        }
    }
}

#[test]
fn a_window_has_what_a_leak_held_and_allocated_and_says_how_well() {
    let part = window(hour(3), 600 * SECOND, 1800 * SECOND);
    let leaked = |ns: u64| ns / TICK * 100;
    let slack = leaked(accuracy(&part).time_ns) + 100;
    assert!(accuracy(&part).time_ns < 60 * SECOND);
    assert!(bytes(&part, 4, View::Live).abs_diff(leaked(1800 * SECOND)) <= slack);
    assert!((0..=2 * slack).contains(&(bytes(&part, 4, View::Allocated) - leaked(1200 * SECOND))));
    assert!(bytes(&part, 0, View::Peak) <= MB);
}

#[test]
fn without_moments_the_same_window_has_upper_bounds() {
    let mut old = hour(1800);
    old.processes[0].domains[0].moments.clear();
    old.usages.iter_mut().for_each(|usage| usage.samples.clear());
    let part = window(old, 1801 * SECOND - TICK, 1801 * SECOND + SECOND / 2);
    assert_eq!(accuracy(&part).peak(), Accuracy::AtMost);
    assert!(bytes(&part, 1, View::Peak) >= SPIKES[1] && accuracy(&part).time_ns > 60 * SECOND);
}

#[test]
fn a_function_is_checked_at_its_own_peak_however_long_the_trace() {
    let selection = Selection {
        matching: Some(regex_lite::Regex::new("export|summarize").unwrap()),
        ..Selection::default()
    };
    let outcome = |limit| {
        let limits = Limits { max_peak_bytes: Some(limit * MB), ..Limits::default() };
        check(hour(1800), None, &limits, &selection).unwrap().outcome()
    };
    assert_eq!([195, 210].map(outcome), [Outcome::Failed, Outcome::Passed]);
}
