//! `--python-objects` puts Python's small objects in the heap, each under its own line.

use std::fs;

use super::{assert_near, assert_source};
use crate::support::{Report, Sandbox, pythons, repository, stdout};

const REQUESTS: u64 = 30_000;

/// Traces tests/programs/small_objects.py, and returns also the bytes that Python says it has kept.
fn trace(sandbox: &Sandbox, options: &[&str], python: &str, search: &str) -> (Report, u64) {
    let script = repository().join("tests/programs/small_objects.py");
    let options = [&["--python-objects"], options].concat();
    let printed = stdout(&mut sandbox.traced(&options, &[python, script.to_str().unwrap(), search]));
    let report = sandbox.report();
    assert_source(&report.processes[0], "recorder");
    assert_eq!(report.gap_kinds(), [""; 0], "{python}");
    (report, printed.trim().parse().unwrap())
}

fn line_of_remember() -> u32 {
    let source = fs::read_to_string(repository().join("tests/programs/small_objects.py")).unwrap();
    source.lines().position(|line| line.starts_with("def remember")).unwrap() as u32 + 2
}

#[test]
fn each_object_is_counted_under_its_line() {
    let sandbox = need!(Sandbox::new());
    let line = line_of_remember();
    for python in pythons() {
        let (report, kept) = trace(&sandbox, &[], &python, "strings");
        let heap = report.processes[0].heap();
        // One of each request's two numbers is made by the loop, outside `remember`.
        assert_near(heap.under("remember").live_bytes, kept, 12, &python);
        assert!(heap.under("search").allocated_count >= 5 * REQUESTS, "{python}");
        assert!(heap.under("search").live_bytes < kept / 100, "{python}");
        for stack in heap.through("remember").into_iter().filter(|it| it.counters.live_count > 100) {
            let innermost = stack.frames.iter().find(|frame| frame.kind == "python").unwrap();
            assert_eq!((innermost.function.as_deref(), innermost.line), (Some("remember"), Some(line)));
        }
        let text = stdout(&mut sandbox.ctl(&["report", "out.memtrace"]));
        assert!(!text.contains("PYTHONMALLOC=malloc"), "{python}: {text}");
    }
}

#[test]
fn a_sample_of_them_is_near_the_truth() {
    let sandbox = need!(Sandbox::new());
    for python in pythons() {
        let (report, kept) = trace(&sandbox, &["--heap=sampled", "--sample-interval=8k"], &python, "strings");
        let heap = report.processes[0].heap();
        assert_near(heap.under("remember").live_bytes, kept, 22, &python);
        assert!(heap.estimated && heap.under("search").live_bytes < kept / 100, "{python}");
    }
}

/// Charged to whoever first had them from the allocator, the dicts that `remember` keeps would be `search`'s.
#[test]
fn an_object_from_a_free_list_is_charged_to_its_present_owner() {
    let sandbox = need!(Sandbox::new());
    for python in pythons() {
        let (report, kept) = trace(&sandbox, &[], &python, "dicts");
        let wrongly_charged = report.processes[0].heap().under("search").live_bytes;
        assert!(wrongly_charged < kept / 20, "{python}: search has {wrongly_charged} of {kept} bytes");
    }
}

#[test]
fn a_large_object_is_counted_once_although_pymalloc_hands_it_to_malloc() {
    let sandbox = need!(Sandbox::new());
    let script =
        "import os\ndef large(): return bytes(70_000)\nheld = [large() for _ in range(200)]\nos._exit(0)";
    for python in pythons() {
        stdout(&mut sandbox.traced(&["--python-objects"], &[&python, "-c", script]));
        assert_near(sandbox.report().processes[0].heap().under("large").live_bytes, 200 * 70_000, 1, &python);
    }
}
