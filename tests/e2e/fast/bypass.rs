//! Calls that go around the recorder are counted by the probes, once, and in order with the recorder's own.

use super::{assert_near, assert_source, record};
use crate::support::{Report, Sandbox, library, repository};

/// Each way to allocate in tests/programs/bypass.c makes this many blocks that are freed, and keeps three more.
const FREED: u64 = 3 * 2000;
const SIZE: u64 = 1000;

const GLIBC_WAYS: &[&str] = &[
    "by_malloc",
    "by_own_name",
    "by_dlsym",
    "by_valloc",
    "by_own_realloc",
    "by_realloc",
    "by_deepbind",
    "by_dlmopen",
];
const OTHER_WAYS: &[&str] = &["by_malloc", "by_own_name", "by_new", "by_own_realloc"];

fn on_glibc(sandbox: &Sandbox, options: &[&str]) -> Report {
    let library = |name: &str| {
        sandbox.build("bypass.c", &format!("{name}.so"), &["-shared", "-fPIC", &format!("-DLIBRARY={name}")])
    };
    record(sandbox, options, &[&sandbox.program("bypass"), &library("by_deepbind"), &library("by_dlmopen")])
}

/// The program, built for each of the other allocators.
fn on_the_others(sandbox: &Sandbox) -> Option<Vec<String>> {
    let build = |(name, [malloc, realloc, free]): (&str, [&str; 3])| {
        library(sandbox, &format!("lib{name}.so"))?;
        let flags = [
            &*format!("-DOWN_MALLOC={malloc}"),
            &format!("-DOWN_REALLOC={realloc}"),
            &format!("-DOWN_FREE={free}"),
            &format!("-l{name}"),
        ];
        Some(sandbox.build("bypass.c", name, &flags))
    };
    let allocators = [
        ("jemalloc", ["mallocx", "rallocx", "dallocx"]),
        ("tcmalloc_minimal", ["tc_malloc", "tc_realloc", "tc_free"]),
        ("mimalloc", ["mi_malloc", "mi_realloc", "mi_free"]),
    ];
    allocators.into_iter().map(build).collect()
}

fn assert_exact(report: &Report, ways: &[&str]) {
    let process = &report.processes[0];
    for way in ways {
        let it = process.by(way);
        // by_realloc also makes the block that it resizes.
        let (count, bytes) = if *way == "by_realloc" { (2, SIZE + 24) } else { (1, SIZE) };
        assert_eq!(
            (it.allocated_count, it.allocated_bytes, it.live_count, it.live_bytes),
            ((FREED + 3) * count, (FREED + 3) * bytes, 3, 3 * SIZE),
            "{way} in {}",
            process.command[0]
        );
    }
    let resized = process.by("before_resizing");
    assert_eq!((resized.allocated_count, resized.live_count), (FREED + 3, 0));
    assert_eq!((process.heap().under("crossing").live_count, process.heap().unknown_frees), (0, 0));
}

const SAMPLED: &[&str] = &["--heap=sampled", "--sample-interval=10k"];

/// Some 600 blocks of each way are sampled, so the standard error is 4%.
fn assert_estimated(report: &Report, ways: &[&str]) {
    let process = &report.processes[0];
    for way in ways {
        let what = format!("{way} in {}", process.command[0]);
        assert_near(process.by(way).allocated_bytes, FREED * SIZE, 25, &what);
    }
    assert_eq!((process.heap().estimated, process.heap().under("crossing").live_bytes), (true, 0));
}

#[test]
fn a_block_can_come_from_glibc_one_way_and_go_back_another() {
    let sandbox = need!(Sandbox::fast());
    assert_exact(&on_glibc(&sandbox, &[]), GLIBC_WAYS);
}

#[test]
fn the_same_with_the_own_names_and_operators_of_other_allocators() {
    let sandbox = need!(Sandbox::fast());
    for program in need!(on_the_others(&sandbox)) {
        assert_exact(&record(&sandbox, &[], &[&program]), OTHER_WAYS);
    }
}

#[test]
fn a_sampled_block_is_released_whichever_way_it_is_freed() {
    let sandbox = need!(Sandbox::fast());
    assert_estimated(&on_glibc(&sandbox, SAMPLED), GLIBC_WAYS);
    for program in need!(on_the_others(&sandbox)) {
        assert_estimated(&record(&sandbox, SAMPLED, &[&program]), OTHER_WAYS);
    }
}

#[test]
fn ctypes_can_call_libc_directly() {
    let sandbox = need!(Sandbox::fast());
    let script = repository().join("tests/programs/by_ctypes.py");
    let report = sandbox.trace(&["/usr/bin/python3", script.to_str().unwrap()]);
    assert_source(&report.processes[0], "recorder");
    for (function, size) in [("from_libc", 123_001), ("from_process", 123_002)] {
        let stacks = report.processes[0].heap().through(function);
        let large = stacks.iter().map(|stack| stack.counters).filter(|it| it.allocated_bytes >= size);
        let found: Vec<_> = large.map(|it| (it.allocated_count, it.live_bytes)).collect();
        assert_eq!(found, [(100, 60 * size)], "{function}");
    }
}
