//! Windows of snapshots that have only timelines, as old files do. The daemon's crate tests those with moments.

use memtrace_proto::{
    Detail, Domain, Pool, Snapshot, Window, detail::Kind, process::State, resolution::Accuracy,
};

use super::apply_window;
use crate::model::made_up::{MIB, SECOND, add_usage, job, python, timeline};

/// `enrich` holds 300 MiB for a part of the third second, and `export` 120 MiB from the sixth to the eighth.
fn old_file() -> Snapshot {
    let mut snapshot = job("python etl.py", 10);
    let mut enrich = timeline([(300 * MIB, 0)]);
    enrich.start_ns = vec![2 * SECOND];
    let mut export = timeline([(120 * MIB, 120 * MIB), (0, 0)]);
    export.start_ns = vec![5 * SECOND, 7 * SECOND];
    add_usage(&mut snapshot, "heap", &[python("enrich", "/job/etl.py")], enrich);
    add_usage(&mut snapshot, "heap", &[python("export", "/job/etl.py")], export);
    snapshot.usages[0].counters.as_mut().unwrap().peak_bytes = 300 * MIB;
    snapshot.processes[0].set_state(State::Exited);
    snapshot.processes[0].ended_ns = Some(10 * SECOND);
    snapshot
}

fn window(mut snapshot: Snapshot, from: f64, to: f64) -> Result<Snapshot, String> {
    let [from_ns, to_ns] = [from, to].map(|seconds| Some((seconds * 1e9) as u64));
    apply_window(&mut snapshot, Window { from_ns, to_ns, ..Window::default() })
        .map_err(|it| it.to_string())?;
    snapshot.validate().unwrap();
    Ok(snapshot)
}

#[test]
fn a_timeline_is_exact_between_its_intervals_and_a_bound_inside_one() {
    let heap = |from, to| {
        let domain = window(old_file(), from, to).unwrap().processes.remove(0).domains.remove(0);
        let counters = domain.counters.unwrap();
        (counters.live_bytes / MIB, domain.resolution.unwrap().live(), counters.peak_bytes / MIB)
    };
    assert_eq!(heap(4.0, 6.5), (120, Accuracy::Unspecified, 120));
    assert_eq!(heap(0.0, 2.5), (300, Accuracy::AtMost, 300));
    assert_eq!(heap(3.5, 4.5), (0, Accuracy::Unspecified, 0));
}

#[test]
fn a_timeline_ends_with_what_is_live_wherever_the_window_ends() {
    for tenths in 1..100 {
        let part = window(old_file(), 0.0, f64::from(tenths) / 10.0).unwrap();
        for usage in &part.usages {
            let last = usage.timeline.as_ref().and_then(|it| it.end_bytes.last().copied());
            assert_eq!(last.unwrap_or(0), usage.counters.unwrap().live_bytes, "{tenths}");
        }
    }
}

#[test]
fn a_process_that_ended_later_is_running_and_idle_stacks_are_gone() {
    let part = window(old_file(), 4.0, 6.5).unwrap();
    assert_eq!((part.processes[0].state(), part.processes[0].ended_ns), (State::Running, None));
    assert_eq!((part.usages.len(), part.info.unwrap().taken_ns), (1, 6_500_000_000));
}

#[test]
fn refuses_times_outside_the_trace_and_windows_that_run_backwards() {
    assert!(window(old_file(), 1.0, 10.05).is_ok());
    assert!(
        window(old_file(), 1.0, 11.0)
            .unwrap_err()
            .starts_with("11s is outside the trace, which runs from 0s (")
    );
    assert_eq!(
        window(old_file(), 5.0, 2.25).unwrap_err(),
        "the window ends at 2.25s, before it starts at 5s"
    );
    let saved = window(old_file(), 4.0, 8.0).unwrap();
    assert!(window(saved, 1.0, 5.0).unwrap_err().contains("runs from 4s ("));
}

#[test]
fn pytorchs_later_events_are_undone() {
    let detail = |kind: Kind, second: u64, address, size| Detail {
        kind: kind.into(),
        time_ns: second * SECOND,
        address,
        size,
        total_allocated: 10,
        total_reserved: 100,
        ..Detail::default()
    };
    let mut snapshot = job("python train.py", 10);
    snapshot.processes[0].domains.push(Domain {
        name: "torch".into(),
        pool: Some(Pool::default()),
        ..Domain::default()
    });
    snapshot.details = vec![
        detail(Kind::ExpandableSegment, 0, 0, 60),
        detail(Kind::Segment, 0, 500, 50),
        detail(Kind::Block, 0, 500, 20),
        detail(Kind::SegmentMap, 1, 0, 100),
        detail(Kind::Alloc, 2, 70, 10),
        detail(Kind::FreeRequested, 6, 70, 10),
        detail(Kind::FreeCompleted, 6, 70, 10),
        detail(Kind::SegmentUnmap, 7, 60, 40),
        detail(Kind::SegmentAlloc, 8, 500, 50),
        detail(Kind::Alloc, 8, 500, 20),
    ];
    let part = window(snapshot.clone(), 1.5, 5.0).unwrap();
    let found = Vec::from_iter(part.details.iter().map(|it| (it.kind(), it.address, it.size)));
    assert_eq!(found, [(Kind::ExpandableSegment, 0, 100), (Kind::Block, 70, 10), (Kind::Alloc, 70, 10)]);
    assert_eq!(part.processes[0].domains[0].pool.unwrap().free_bytes, 90);

    snapshot.processes[0].domains[0].pool = Some(Pool { dropped_events: 1, ..Pool::default() });
    let part = window(snapshot, 0.0, 0.5).unwrap();
    assert_eq!((part.processes[0].domains[0].pool, part.details.len()), (None, 0));
}
