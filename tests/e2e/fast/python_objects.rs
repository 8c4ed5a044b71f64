//! `--python-objects` puts Python's small objects in the heap, each under its own line.

use std::{fs, process::Command};

use super::{assert_near, assert_source};
use crate::support::{Report, Sandbox, pythons, repository, some_pythons, stdout};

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
fn no_kind_of_object_is_charged_to_the_function_that_has_just_dropped_one() {
    let sandbox = need!(Sandbox::new());
    let script = repository().join("tests/programs/free_lists.py");
    for python in pythons() {
        for place in ["main", "thread", "tracemalloc"] {
            let command = [&python, script.to_str().unwrap(), place];
            let printed = stdout(&mut sandbox.traced(&["--python-objects"], &command));
            // The interpreter's start has far more stacks.
            let options =
                ["report", "out.memtrace", "--format=json", "--domain=heap", "--match=^(keep|drop)_"];
            let report = serde_json::from_str::<Report>(&stdout(&mut sandbox.ctl(&options))).unwrap();
            let heap = report.processes[0].heap();
            assert_eq!(printed.lines().count(), 7, "{python}: {printed}");
            for (kind, kept) in printed.lines().map(|line| line.split_once(' ').unwrap()) {
                // Keys that a dict has outgrown stay on their list while another allocator is in front.
                if (place, kind) == ("tracemalloc", "grown") {
                    continue;
                }
                let kept: u64 = kept.parse().unwrap();
                let keeper = heap.under(&format!("keep_{kind}")).live_bytes;
                assert!(keeper > kept / 100 * 97, "{python}, {place}, {kind}: {keeper} of {kept} bytes");
                // In blocks, because tracemalloc's own table can grow in any function.
                let dropper = heap.under(&format!("drop_{kind}")).live_count;
                assert!(dropper < 100, "{python}, {place}, {kind}: {dropper} blocks");
            }
        }
    }
}

#[test]
fn objects_end_as_they_do_untraced() {
    let sandbox = need!(Sandbox::new());
    let script = repository().join("tests/programs/dying_objects.py");
    for python in some_pythons() {
        // The development mode checks that each block goes back to the allocator that it has come from.
        for options in [&[][..], &["-Xdev"]] {
            let command = [&[&*python], options, &[script.to_str().unwrap()]].concat();
            let untraced = stdout(Command::new(&python).args(&command[1..]));
            assert!(untraced.ends_with("1792\nfinalized True\n"), "{python}: {untraced}");
            let traced = stdout(&mut sandbox.traced(&["--python-objects", "--heap=sampled"], &command));
            assert_eq!(traced, untraced, "{python}");
        }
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

#[test]
fn they_are_still_counted_after_a_second_py_initialize() {
    let sandbox = need!(Sandbox::new());
    for python in some_pythons() {
        let ask = |code: &str| {
            let script = format!("from sysconfig import get_config_var as var; print({code})");
            stdout(Command::new(&python).args(["-c", &script])).trim().to_owned()
        };
        let folder = ask("var('LIBDIR')");
        let library = format!("{folder}/libpython{}.so", ask("var('LDVERSION')"));
        if !fs::exists(&library).unwrap() {
            eprintln!("{python} is passed over: it has no {library}");
            assert_ne!(python, "/usr/bin/python3", "libpython3-dev is missing");
            continue;
        }
        let flags = [format!("-I{}", ask("var('INCLUDEPY')")), format!("-Wl,-rpath,{folder}"), library];
        let program = sandbox.build("embed_twice.c", "embed_twice", &flags.each_ref().map(String::as_str));
        // With that variable, every version sets its allocators anew.
        for allocator in ["", "debug"] {
            let mut traced = sandbox.traced(&["--python-objects"], &[&program]);
            stdout(traced.env("PYTHONHOME", ask("var('prefix')")).env("PYTHONMALLOC", allocator));
            let kept = sandbox.report().processes[0].heap().under("second").live_count;
            assert_near(kept, 20_000, 1, &format!("{python}, {allocator:?}"));
        }
    }
}
