//! A process can write anything in its own rings, and nothing in another's.

use super::{assert_source, record};
use crate::support::{Sandbox, stdout};

#[test]
fn a_forked_child_has_no_mapping_of_its_parents_rings() {
    let sandbox = need!(Sandbox::fast());
    let report = record(&sandbox, &[], &[&sandbox.program("rings"), "inherit"]);
    let counts: Vec<_> = report.processes.iter().map(|it| it.by("marked").live_count).collect();
    assert_eq!(counts, [500; 3]);
}

#[test]
fn damaged_rings_harm_neither_the_daemon_nor_the_books_of_relatives() {
    let sandbox = need!(Sandbox::fast());
    let program = sandbox.program("rings");
    let printed = stdout(&mut sandbox.traced(&[], &[&program, "damage"]));
    assert_eq!(printed, "damaging\n".repeat(12));
    let report = sandbox.report();
    assert_eq!(report.processes.len(), 14);
    for (process, kept) in report.processes.iter().zip([500, 10_000]) {
        let it = process.by("marked");
        assert_eq!((it.allocated_count, it.live_bytes), (2 * kept, 100 * kept));
        assert!(process.gaps.is_empty() && process.lost_events == 0, "{:?}", process.gaps);
        assert_source(process, "recorder");
    }
}
