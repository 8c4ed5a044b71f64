//! Fragmentation and copy-on-write, against malloc's and the kernel's own figures, and healthy programs that look alike.

use crate::support::{Daemon, Report, Sandbox, Server, repository, stdout, succeed, text};

const MIB: u64 = 1 << 20;

/// Within 10%, and a few samples.
fn is_near(ours: u64, theirs: u64) -> bool {
    ours.abs_diff(theirs) <= theirs / 10 + MIB
}

/// The findings of one kind, each with its bytes and its text.
fn findings(report: &Report, kind: &str) -> Vec<(u64, String)> {
    report.findings.iter().filter(|it| it.kind == kind).map(|it| (it.bytes, it.text.clone())).collect()
}

fn saved_findings(sandbox: &Sandbox, kind: &str) -> Vec<(u64, String)> {
    findings(&sandbox.report(), kind)
}

#[test]
fn what_malloc_holds_free_is_charged_to_the_blocks_that_pin_it_beside_an_untouched_reserve() {
    let sandbox = need!(Sandbox::new());
    let output = succeed(&mut sandbox.traced(&[], &[&sandbox.program("holes"), "rfw"]));
    let theirs: u64 = text(&output.stdout).trim().parse().unwrap();
    let process = sandbox.report().processes.remove(0);
    let it = process.footprint.as_ref().unwrap();
    let pin = &process.heap().pins[0];
    assert_eq!((pin.frames[0].function.as_deref(), pin.live_bytes), (Some("open_session"), 200 * 96));
    let [(found, sentence)] = &saved_findings(&sandbox, "fragmentation")[..] else { panic!("{it:?}") };
    for ours in [it.allocator_unused_bytes, it.pinned_bytes.unwrap(), pin.pinned_bytes, *found] {
        assert!(theirs > 50 * MIB && is_near(ours, theirs), "{ours} for {theirs} in {it:?}");
    }
    assert!(it.heap_untouched_bytes.abs_diff(400 * MIB) < 3 * MIB, "{it:?}");
    assert!(sentence.contains("from open_session (holes.c:"), "{sentence}");
    assert!(text(&output.stderr).contains("open_session (holes.c:"));
    let report = stdout(&mut sandbox.ctl(&["report", "out.memtrace"]));
    let (_, pins) = report.split_once("by 200 live blocks (18.8 KiB), pid").expect(&report);
    assert!(pins.lines().nth(1).unwrap().contains("open_session"), "{report}");
}

#[test]
fn pins_that_are_freed_just_before_the_exit_are_still_named_and_the_freed_bodies_are_not() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("holes"), "fwwc"]);
    let [only] = &report.findings[..] else { panic!("{:#?}", report.findings) };
    assert_eq!((&*only.kind, only.own_function()), ("fragmentation", Some("open_session")));
    assert!(is_near(only.bytes, 2000 * 30_000), "{}", only.text);
}

#[test]
fn fragmentation_shows_after_an_attach_and_goes_with_a_trim() {
    let sandbox = need!(Sandbox::new());
    let mut server = Server::spawn(&mut sandbox.command(sandbox.program("holes")));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    let theirs: u64 = server.order("fw").parse().unwrap();
    let [(ours, sentence)] = &findings(&daemon.snapshot(), "fragmentation")[..] else { panic!() };
    assert!(is_near(*ours, theirs) && sentence.contains("open_session"), "{sentence} for {theirs}");
    server.order("t");
    let trimmed = daemon.snapshot();
    let it = trimmed.processes[0].footprint.as_ref().unwrap();
    assert!(it.pinned_bytes.unwrap() < 4 * MIB && findings(&trimmed, "fragmentation").is_empty(), "{it:?}");
}

#[test]
fn a_sampled_heap_has_its_free_memory_and_names_no_pin() {
    let sandbox = need!(Sandbox::new());
    let output = succeed(&mut sandbox.traced(&["--heap=sampled"], &[&sandbox.program("holes"), "rfw"]));
    let theirs: u64 = text(&output.stdout).trim().parse().unwrap();
    let process = sandbox.report().processes.remove(0);
    let it = process.footprint.as_ref().unwrap();
    assert!(it.pinned_bytes.is_none() && process.heap().pins.is_empty());
    assert!((theirs / 2..theirs + 4 * MIB).contains(&it.allocator_unused_bytes), "{theirs} in {it:?}");
    assert!(saved_findings(&sandbox, "fragmentation").iter().all(|(_, text)| text.contains("--heap exact")));
}

#[test]
fn free_memory_that_is_used_again_or_given_back_is_no_finding() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("holes");
    // A pool; a heap with nothing to pin it, and a reserve; and frees just before the exit.
    let script = format!("{program} faaw & {program} raw & {program} f; wait");
    let report = sandbox.trace(&["sh", "-c", &script]);
    let pinned = report.processes.iter().filter_map(|it| it.footprint.as_ref()?.pinned_bytes);
    assert_eq!(pinned.filter(|&size| size > 50 * MIB).count(), 2);
    assert_eq!(saved_findings(&sandbox, "fragmentation"), []);
}

/// Returns what the workers say that they have copied between them.
fn run_readers(sandbox: &Sandbox, data: &str) -> u64 {
    let script = repository().join("tests/programs/forked_readers.py");
    let command = ["/usr/bin/python3", script.to_str().unwrap(), data];
    stdout(&mut sandbox.traced(&["--heap=off"], &command)).lines().map(|it| it.parse::<u64>().unwrap()).sum()
}

#[test]
fn workers_that_read_an_inherited_list_are_one_finding() {
    let sandbox = need!(Sandbox::new());
    let theirs = run_readers(&sandbox, "list");
    let [(ours, sentence)] = &saved_findings(&sandbox, "copy_on_write")[..] else { panic!() };
    assert!(theirs > 90 * MIB && is_near(*ours, theirs), "{sentence} for {theirs}");
    assert!(sentence.starts_with("2 forked workers") && sentence.contains("read_all (forked_readers.py:"));
}

#[test]
fn workers_that_leave_an_inherited_array_alone_have_it_as_inherited_and_no_finding() {
    let sandbox = need!(Sandbox::new());
    for data in ["array", "file"] {
        run_readers(&sandbox, data);
        assert_eq!(saved_findings(&sandbox, "copy_on_write"), [], "{data}");
        for worker in &sandbox.report().processes[1..3] {
            let it = worker.footprint.as_ref().unwrap();
            assert!((44 * MIB..60 * MIB).contains(&it.inherited_bytes), "{it:?}");
            assert!(it.unexplained_bytes.unsigned_abs() < 3 * MIB, "{it:?}");
        }
    }
}

again_with_fast!(what_malloc_holds_free_is_charged_to_the_blocks_that_pin_it_beside_an_untouched_reserve);
