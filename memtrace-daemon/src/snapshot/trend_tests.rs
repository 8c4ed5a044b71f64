//! Tests that the report crate's search for leaks works on timelines as the ledger records them.

use memtrace_core::{SECOND, ledger};
use memtrace_proto::Timeline;
use memtrace_report::{
    leaks::{Ending, Shape, Trend},
    timeline::TimeSpan,
};

/// Records `live`, a function of the share of the time that has passed, as the daemon would.
fn verdict(seconds: u64, ended: bool, live: impl Fn(f64) -> f64) -> Option<Trend> {
    let mut recorded = ledger::Timeline::default();
    let mut before = 0;
    for step in 0..=6000 {
        let value = live(step as f64 / 6000.0) as u64;
        if std::mem::replace(&mut before, value) != value {
            recorded.record(step * seconds * SECOND / 6000, value, 32);
        }
    }
    let points = || recorded.points().iter();
    let timeline = Timeline {
        interval_ns: recorded.interval(),
        start_ns: points().map(|it| it.start).collect(),
        max_bytes: points().map(|it| it.max).collect(),
        end_bytes: points().map(|it| it.end).collect(),
    };
    let ending = if ended { Ending::Exit } else { Ending::StillRunning };
    Trend::of(&timeline, TimeSpan { from_ns: 0, to_ns: seconds * SECOND }, ending)
}

fn noise(t: f64) -> f64 {
    ((t * 12_345.678).sin() * 43_758.545).fract().abs()
}

#[test]
fn a_leak_is_steady_and_has_its_rate() {
    type Live = fn(f64) -> f64;
    let leaks: [(&str, bool, Live); 8] = [
        ("smooth", false, |t| 6e6 * t),
        ("in ten steps", false, |t| 6e5 * (t * 10.0 + 0.5).floor()),
        ("after a cache on its stack", false, |t| 1e9 * (t * 50.0).min(1.0) + 6e6 * t),
        ("under a fast sawtooth", false, |t| 6e6 * t + 2e6 * (t * 400.0).fract()),
        ("after a burst", false, |t| 6e6 * t + if t < 0.05 { 1e9 } else { 0.0 }),
        ("around a burst", false, |t| 6e6 * t + if (0.5..0.6).contains(&t) { 1e9 } else { 0.0 }),
        ("freed at the exit", true, |t| if t < 1.0 { 6e6 * t } else { 0.0 }),
        ("freed slowly at the exit", true, |t| 6e6 * t.min((1.0 - t) * 9.0)),
    ];
    for ((name, ended, live), seconds) in
        leaks.iter().flat_map(|it| (20..70).map(move |seconds| (it, seconds)))
    {
        let trend = verdict(seconds, *ended, live).unwrap_or_else(|| panic!("{name}, {seconds}s"));
        let error = trend.bytes_per_minute / (6e6 * 60.0 / seconds as f64) - 1.0;
        assert!(trend.shape == Shape::Steady && error.abs() < 0.1, "{name}, {seconds}s: {trend:?}");
    }
}

#[test]
fn a_table_that_doubles_is_steady_until_it_is_overdue() {
    for seconds in 20..70 {
        let table = |full: f64| {
            let entries = 1e6 * (1.0 + seconds as f64 / 37.0);
            verdict(seconds, false, |t| ((entries * t.min(full)) as u64).next_power_of_two() as f64)
        };
        assert!(table(1.0).is_some_and(|it| it.shape == Shape::Steady && it.doubles), "{seconds}s");
        assert!(table(0.3).is_none(), "{seconds}s: {:?}", table(0.3));
    }
}

#[test]
fn caches_sawtooths_and_noise_are_not() {
    for (seconds, ended) in (20..70).flat_map(|seconds| [(seconds, false), (seconds, true)]) {
        let shape = |live: &dyn Fn(f64) -> f64| verdict(seconds, ended, live).map(|it| it.shape);
        for full in [0.001, 0.1, 0.5, 0.7] {
            assert_eq!(shape(&|t| 1e9 * (t / full).min(1.0)), None, "full at {full} of {seconds}s");
        }
        for teeth in (13..90).map(|tenths| f64::from(tenths) / 10.0 - 0.01).chain([16.1, 31.0, 100.5, 1234.0])
        {
            assert_eq!(shape(&|t| 1e9 * (t * teeth).fract()), None, "{teeth} teeth in {seconds}s");
        }
        assert_eq!(shape(&|t| 1e9 * (1.0 + noise(t + seconds as f64))), None, "noise, {seconds}s");
        assert_eq!(
            shape(&|t| if (t * 300.0).fract() < 0.1 { 1e9 * t } else { 0.0 }),
            None,
            "buffer, {seconds}s"
        );
        assert_eq!(shape(&|t| 1e9 * (1.0 - (-4.0 * t).exp())), Some(Shape::Slowing), "{seconds}s");
        assert_eq!(shape(&|t| 1e9 * (t - 0.6)), Some(Shape::Recent), "{seconds}s");
    }
}
