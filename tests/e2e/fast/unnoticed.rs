//! The recorder shows neither to the target nor in its books. `Report::parse` checks that no stack has its frames.

use std::collections::BTreeMap;

use super::record;
use crate::support::{Report, Sandbox, tool};

#[test]
fn errno_and_alignment_are_kept_even_with_4_kib_of_stack_left() {
    let sandbox = need!(Sandbox::fast());
    let program = sandbox.build("manners.c", "manners", &["-Wl,-z,now"]);
    let report = record(&sandbox, &[], &[&program]);
    let heap = report.processes[0].heap();
    let counts = [report.by("marked"), heap.under("on_small_stack")];
    let found = counts.map(|it| (it.allocated_count, it.failed_count, it.live_count));
    assert_eq!(found, [(1800, 900, 0), (600, 300, 0)]);
    record(&sandbox, &["--heap=sampled", "--sample-interval=4k"], &[&program]);
}

#[test]
fn its_own_memory_is_neither_mapped_nor_resident() {
    let plain = need!(Sandbox::new());
    let fast = need!(Sandbox::fast());
    let program = plain.program("handoff");
    let reports = [plain.trace(&[&program]), record(&fast, &[], &[&program])];
    for name in ["mapped", "resident"] {
        let [probed, recorded] = reports.each_ref().map(|report| report.processes[0].domain(name, None));
        assert!(recorded.stacks.iter().all(|it| it.kind.as_deref() != Some("shared")), "{recorded:#?}");
        assert!(recorded.counters.peak_bytes <= probed.counters.peak_bytes + (1 << 20), "{recorded:#?}");
    }
}

/// The figures of each stack of the heap, by the places of its frames.
fn books(report: &Report) -> BTreeMap<String, String> {
    let stacks = report.processes[0].heap().stacks.iter();
    let entries = stacks.map(|stack| {
        let places = stack.frames.iter().map(|frame| (&frame.function, &frame.module, frame.offset));
        (format!("{:?}", Vec::from_iter(places)), format!("{:?}", stack.counters))
    });
    entries.collect()
}

#[test]
fn every_stack_and_figure_equals_the_probes() {
    let plain = need!(Sandbox::new());
    let fast = need!(Sandbox::fast());
    let sqlite = need!(tool("sqlite3"));
    let script = "create table t(n, word); \
                  with recursive c(n) as (select 1 union all select n + 1 from c limit 5000) \
                  insert into t select n, printf('%x', n * 7919) from c; \
                  create index i on t(word); select length(group_concat(upper(word))) from t";
    for command in [&[&*plain.program("family")][..], &[sqlite.to_str().unwrap(), ":memory:", script]] {
        let probed = books(&plain.trace(command));
        let recorded = books(&record(&fast, &[], command));
        for (stack, figures) in &probed {
            assert_eq!(recorded.get(stack), Some(figures), "{stack}");
        }
        assert_eq!(recorded.keys().find(|stack| !probed.contains_key(*stack)), None);
    }
}

#[test]
fn a_block_is_never_booked_before_the_unmapping_that_made_room_for_it() {
    let sandbox = need!(Sandbox::fast());
    let report = record(&sandbox, &[], &[&sandbox.program("replaces_mappings")]);
    assert!(report.processes[0].notes.is_empty(), "{:?}", report.processes[0].notes);
}
