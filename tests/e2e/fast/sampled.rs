//! The recorder's estimates have no bias. Each tolerance is at least five standard errors.

use super::{assert_near, record};
use crate::support::{Report, Sandbox};

fn sample(sandbox: &Sandbox, command: &[&str]) -> Report {
    let report = record(sandbox, &["--heap=sampled", "--sample-interval=16KiB"], command);
    assert!(report.processes[0].heap().estimated);
    report
}

#[test]
fn blocks_of_any_size() {
    let sandbox = need!(Sandbox::fast());
    let report = sample(&sandbox, &[&sandbox.program("proportions")]);
    for (site, size) in [("small", 200), ("medium", 16_000), ("large", 1_000_000), ("resized", 4000)] {
        let it = report.by(site);
        assert_near(it.allocated_bytes, 32_000_000, 12, site);
        assert_near(it.live_bytes, 16_000_000, 17, site);
        assert_near(it.live_count, 16_000_000 / size, 17, site);
    }
}

#[test]
fn threads_that_each_allocate_less_than_the_interval() {
    let sandbox = need!(Sandbox::fast());
    let report = sample(&sandbox, &[&sandbox.program("threads"), "churn"]);
    assert_near(report.by("marked").live_bytes, 2000 * 9000, 16, "the threads' blocks");
}

/// If they took their parent's place in the random sequence, all or none of them would have a sample.
#[test]
fn forked_children_that_each_allocate_less_than_the_interval() {
    let sandbox = need!(Sandbox::fast());
    let report = sample(&sandbox, &[&sandbox.program("children"), "fork", "500"]);
    assert_near(report.by("marked").live_bytes, 500 * 10_000, 30, "the children's blocks");
}

#[test]
fn blocks_that_other_threads_resize_and_free() {
    let sandbox = need!(Sandbox::fast());
    let report = sample(&sandbox, &[&sandbox.program("handoff")]);
    assert_near(report.by("produce").allocated_bytes, 80_000 * 2000, 6, "produce");
    assert_near(report.by("enlarge").allocated_bytes, 80_000 * 9000, 6, "enlarge");
    // Eight blocks are left, and a sampled one stands for a little more than the interval.
    assert!(report.by("produce").live_bytes <= 8 * 20_000, "{:?}", report.by("produce"));
    assert_eq!(report.by("enlarge").live_bytes, 0);
}
