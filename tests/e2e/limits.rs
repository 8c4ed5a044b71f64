//! Tracing within limits: a sampled heap, a budget for overhead, and one for the daemon's memory.

use std::{fs, path::Path};

use serde_json::Value;

use crate::support::{Daemon, Sandbox, Server, Stack, stdout, wait_until};

fn follow<'a>(sandbox: &'a Sandbox, options: &[&str]) -> (Server, Daemon<'a>) {
    let server = Server::spawn(&mut sandbox.command(sandbox.program("busy")));
    let mut daemon = sandbox.memtraced();
    daemon
        .args(["--follow-pid", &server.pid])
        .args(options)
        .stderr(fs::File::create(sandbox.path("log")).unwrap());
    (server, Daemon::spawn(sandbox, &mut daemon))
}

fn has(log: &Path, words: &str) -> bool {
    fs::read_to_string(log).unwrap().contains(words)
}

/// The daemon's own memory, which is what the limit is on.
fn private_bytes(daemon: &Daemon) -> u64 {
    procfs::process::Process::new(daemon.pid() as i32).unwrap().status().unwrap().rssanon.unwrap() << 10
}

fn status(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&stdout(&mut sandbox.ctl(&["status", "--format=json"]))).unwrap()
}

#[test]
fn a_sampled_heap_is_estimated_without_bias_and_sends_nothing_for_the_rest() {
    let sandbox = need!(Sandbox::new());
    let (mut server, daemon) = follow(&sandbox, &["--heap=sampled", "--sample-interval=10k"]);
    server.order("s");
    let report = daemon.snapshot();
    let small = report.by("small");
    let large = report.by("large");
    let passing = report.by("passing");
    // A thousand samples have a standard error of 3%.
    for (estimate, truth) in [
        (small.live_bytes, 10_000_000),
        (small.live_count, 100_000),
        (passing.allocated_bytes, 120_000_000),
        (passing.allocated_count, 200_000),
    ] {
        assert!(estimate.abs_diff(truth) < truth / 6, "{estimate} for {truth}");
    }
    assert_eq!(
        (large.live_bytes, large.live_count, passing.live_bytes, passing.live_count),
        (10 << 20, 10, 0, 0)
    );
    assert!(report.processes[0].heap().estimated && report.processes[0].heap().unknown_frees == 0);
    // Of 400,000 calls, 13,000 are sampled, and 12,000 of those blocks are freed.
    assert!(status(&sandbox)["events"].as_u64().unwrap() < 30_000);
}

#[test]
fn over_its_budget_a_tree_steps_down_to_sampled_and_then_off() {
    let sandbox = need!(Sandbox::new());
    let (mut server, daemon) = follow(&sandbox, &["--max-overhead=1%"]);
    wait_until("the probes are off", || server.order("b") == "ok");
    let process = daemon.snapshot().processes.remove(0);
    let steps: Vec<_> = process.gaps.iter().filter(|gap| gap.kind == "over_budget").collect();
    assert!(steps[0].detail.contains("sampled") && steps[1].detail.contains("turned off"), "{steps:?}");
    assert!(
        process.heap().estimated
            && process.by("passing").live_count <= 600
            && process.by("passing").allocated_count > 0
    );
    assert!(has(&sandbox.path("log"), "over --max-overhead"));
}

#[test]
fn with_no_budget_a_slowed_tree_gets_a_warning_and_stays_exact() {
    let sandbox = need!(Sandbox::new());
    let (mut server, daemon) = follow(&sandbox, &[]);
    wait_until("it warns", || {
        server.order("b") == "trapped" && has(&sandbox.path("log"), "--heap sampled costs less")
    });
    assert!(!daemon.snapshot().processes[0].heap().estimated);
}

#[test]
fn near_its_memory_limit_the_daemon_drops_idle_stacks_first_and_then_a_heap() {
    let sandbox = need!(Sandbox::new());
    let (mut server, daemon) = follow(&sandbox, &["--max-memory=64MiB"]);
    server.order("d");
    wait_until("stacks are dropped", || has(&sandbox.path("log"), "stacks that hold nothing"));
    let report = daemon.snapshot();
    let heap = report.processes[0].heap();
    let stacks = heap.stacks.len();
    let calls = heap.counters.allocated_count + report.lost_events;
    assert!(stacks < 120_000 && calls >= 131_072, "{stacks} stacks for {calls} calls");
    assert!(report.gap_kinds().contains(&"memory_limit") && !report.gap_kinds().contains(&"heap_off"));

    server.order("k");
    wait_until("the heap is turned off", || has(&sandbox.path("log"), "no longer tracing the heap"));
    server.order("l");
    status(&sandbox);
    assert!(private_bytes(&daemon) < 64 << 20, "{} B", private_bytes(&daemon));
    let process = daemon.snapshot().processes.remove(0);
    assert!(process.by("small").live_count > 100_000 && process.stacks("leak").is_empty());
    assert!(process.domain("resident", None).under("leak").live_bytes > 50 << 20);
    assert!(
        process.gaps.iter().any(|gap| gap.detail.contains("its heap was turned off")),
        "{:?}",
        process.gaps
    );
}

#[test]
fn near_its_memory_limit_the_daemon_merges_small_stacks_and_goes_on() {
    const PATHS: u64 = 150_000;
    let sandbox = need!(Sandbox::new());
    let mut target = Server::spawn(sandbox.command(sandbox.program("many_paths")).arg(PATHS.to_string()));
    let daemon = Daemon::start(&sandbox, &["--max-memory=64MiB", "--follow-pid", &target.pid]);
    while target.order("") == "more" {
        // This waits for the books, so that nothing is lost however slow the machine is.
        status(&sandbox);
        assert!(private_bytes(&daemon) < 64 << 20, "{} B", private_bytes(&daemon));
    }
    let report = daemon.snapshot();
    let process = &report.processes[0];
    assert_eq!((&*process.state, report.lost_events), ("running", 0));
    assert_eq!(report.gap_kinds(), ["attached_late", "memory_limit"]);
    let heap = process.heap();
    assert_eq!(
        (heap.counters.allocated_count, heap.counters.live_bytes),
        (PATHS + 3, (3 << 20) + PATHS / 2 * 32)
    );
    assert_eq!(
        (process.by("large").live_bytes, &process.stacks("large")[0].functions()[1]),
        (3 << 20, &"main")
    );

    // Every small block is from one call site, which the merged stacks keep, with some of their callers.
    let is_merged = |stack: &&Stack| stack.functions().contains(&"[merged calls]");
    let merged: Vec<_> = heap.through("north").into_iter().filter(is_merged).collect();
    assert!(merged.iter().map(|it| it.counters.live_bytes).sum::<u64>() > PATHS / 2 * 32 / 2);
    assert_eq!(process.by("go_on").live_bytes, PATHS / 2 * 32);
    assert!(heap.stacks.len() < 60_000, "{}", heap.stacks.len());
}

/// A library whose debug information takes `megabytes` once it is unpacked.
fn library_with_debug_info(sandbox: &Sandbox, megabytes: u64) -> String {
    let filler = format!(
        ".section .note.GNU-stack,\"\",@progbits\n.section .debug_ranges,\"\",@progbits\n.fill {megabytes}000000,1,1\n"
    );
    fs::write(sandbox.path("filler.s"), filler).unwrap();
    let filler = sandbox.path("filler.s");
    let flags = ["-shared", "-fPIC", "-gz", "-DNAME=in_plugin", "-DFRAME=700", filler.to_str().unwrap()];
    sandbox.build("plugin.c", "libplugin.so", &flags)
}

#[test]
fn a_snapshot_of_many_files_with_debug_information_stays_within_the_memory_limit() {
    const COPIES: usize = 12;
    let sandbox = need!(Sandbox::new());
    let library = library_with_debug_info(&sandbox, 12);
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    let daemon = Daemon::start(&sandbox, &["--max-memory=64MiB", "--follow-pid", &target.pid]);
    for copy in (0..COPIES).map(|index| format!("{library}.{index}")) {
        fs::copy(&library, &copy).unwrap();
        target.order(&format!("load {copy}"));
    }
    status(&sandbox);
    // This resets the kernel's record of its largest resident set.
    fs::write(format!("/proc/{}/clear_refs", daemon.pid()), "5").unwrap();
    let highest =
        || procfs::process::Process::new(daemon.pid() as i32).unwrap().status().unwrap().vmhwm.unwrap() << 10;
    let not_its_own = highest() - private_bytes(&daemon);
    let report = daemon.snapshot();
    let own = highest() - not_its_own;
    assert!(own < 64 << 20, "{own} B");
    let stacks = report.stacks("in_plugin");
    assert!(
        stacks.len() == COPIES && stacks.iter().all(|stack| stack.frames[0].line == Some(6)),
        "{stacks:?}"
    );
}

#[test]
fn debug_information_that_would_not_fit_is_a_gap_and_the_names_stay() {
    let sandbox = need!(Sandbox::new());
    let library = library_with_debug_info(&sandbox, 80);
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    let daemon = Daemon::start(&sandbox, &["--max-memory=64MiB", "--follow-pid", &target.pid]);
    target.order(&format!("load {library}"));
    let process = daemon.snapshot().processes.remove(0);
    assert_eq!(process.stacks("in_plugin")[0].frames[0].line, None);
    let is_about_it =
        |gap: &&crate::support::Gap| gap.kind == "memory_limit" && gap.detail.contains(&library);
    assert_eq!(process.gaps.iter().filter(is_about_it).count(), 1, "{:?}", process.gaps);
}
