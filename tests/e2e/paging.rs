//! Mapped ranges and resident pages, against the kernel's own figures.

use crate::support::{Daemon, Sandbox, Server, repository, succeed, tool};

const MIB: u64 = 1 << 20;

/// Within 15%, and a few samples.
fn is_near(ours: u64, theirs: u64) -> bool {
    ours.abs_diff(theirs) <= theirs * 15 / 100 + MIB
}

#[test]
fn ranges_come_out_exact_with_their_kinds() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("ranges")]);
    let mapped = report.processes[0].domain("mapped", None);
    for (function, pages, ranges, kind) in [
        ("with_a_hole", 75, 2, "anonymous"),
        ("underneath", 46, 2, "anonymous"),
        ("on_top", 4, 1, "anonymous"),
        ("before_moving", 10, 1, "shared"),
        ("moved", 700, 1, "shared"),
        ("shrunk", 2, 1, "anonymous"),
        ("of_a_file", 3, 1, "file"),
        ("of_zero", 5, 1, "anonymous"),
        ("of_a_memfd", 6, 1, "shared"),
        ("in_dev_shm", 7, 1, "shared"),
        ("of_system_v", 8, 1, "shared"),
        ("by_the_break", 11, 1, "anonymous"),
        ("raw", 13, 1, "anonymous"),
        ("racing", 64, 4, "anonymous"),
    ] {
        let it = mapped.under(function);
        assert_eq!((it.live_bytes, it.live_count), (pages * procfs::page_size(), ranges), "{function}");
        assert!(
            mapped.through(function).iter().all(|stack| stack.kind.as_deref() == Some(kind)),
            "{function}"
        );
    }
    assert_eq!((mapped.under("racing").allocated_count, mapped.under("failing").failed_count), (20_004, 1));
    assert_eq!((mapped.estimated, report.gap_kinds()), (false, vec![]));
}

/// Also run in the guests.
#[test]
fn pages_are_charged_to_whoever_made_them_and_add_up_to_the_kernels_count() {
    let sandbox = need!(Sandbox::new());
    let mut server = Server::spawn(&mut sandbox.command(sandbox.program("pages")));
    let daemon = Daemon::start(&sandbox, &["--heap=off", "--follow-pid", &server.pid]);
    let counts = ["", "w", "h", "of"].map(|orders| server.order(orders).parse::<u64>().unwrap() << 10);
    let report = daemon.snapshot();
    let [parent, child] = [0, 1].map(|index| report.processes[index].domain("resident", None));
    for (domain, function, bytes, kind) in [
        (parent, "written", 100 * MIB, "anonymous"),
        (parent, "scattered", 100 * MIB, "anonymous"),
        // 100 MiB, unless the kernel has had no huge pages to give.
        (parent, "huge", counts[2] - counts[1], "anonymous"),
        (parent, "only_read", 0, "anonymous"),
        (parent, "by_the_kernel", 20 * MIB, "anonymous"),
        (parent, "populated", 20 * MIB, "anonymous"),
        (parent, "shared", 20 * MIB, "shared"),
        (parent, "given_back", 20 * MIB, "anonymous"),
        (parent, "moved", 20 * MIB, "anonymous"),
        (parent, "no_longer_shared", 0, "copied"),
        (child, "copied", 60 * MIB, "copied"),
    ] {
        let live = domain.under(function).live_bytes;
        assert!(is_near(live, bytes), "{function}: {live} for {bytes}");
        let largest = domain.through(function).into_iter().max_by_key(|stack| stack.counters.live_bytes);
        assert!(bytes < MIB || largest.unwrap().kind.as_deref() == Some(kind), "{function}");
    }
    assert!(parent.estimated && is_near(parent.counters.live_bytes, counts[3] - counts[0]));
    assert_eq!((report.lost_events, report.gap_kinds()), (0, vec!["attached_late", "heap_off"]));
}

#[test]
fn the_resident_set_is_reconciled_with_the_heap() {
    let sandbox = need!(Sandbox::new());
    let mut server = Server::spawn(&mut sandbox.command(sandbox.program("pages")));
    server.order("w");
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    let own = server.order("mw").parse::<u64>().unwrap() << 10;
    let it = daemon.snapshot().processes.remove(0).footprint.unwrap();
    assert_eq!((it.heap_live_bytes, it.heap_untouched_bytes), (Some(50 * MIB), 0));
    for (ours, theirs) in [
        (it.allocator_unused_bytes, 50 * MIB),
        (it.other_private_bytes, 100 * MIB),
        (it.unexplained_bytes as u64, 100 * MIB),
        (it.rss_bytes - it.file_bytes, own),
        (it.pss_bytes.unwrap(), own),
    ] {
        assert!(is_near(ours, theirs), "{ours} for {theirs} in {it:?}");
    }
    let explained =
        50 * MIB + it.allocator_unused_bytes + it.other_private_bytes + it.shared_bytes + it.file_bytes;
    assert_eq!(explained as i64 + it.unexplained_bytes, it.rss_bytes as i64);
}

#[test]
fn the_peak_rss_is_the_kernels_however_a_process_ends() {
    let sandbox = need!(Sandbox::new());
    let output = succeed(&mut sandbox.traced(&["--heap=off"], &[&sandbox.program("peaks")]));
    let printed = crate::support::text(&output.stdout);
    let report = sandbox.report();
    assert_eq!(printed.lines().count(), 3);
    for line in printed.lines() {
        let (pid, kibibytes) = line.split_once(' ').unwrap();
        let process = report.processes.iter().rfind(|it| it.pid.to_string() == pid).unwrap();
        let theirs = kibibytes.parse::<u64>().unwrap() << 10;
        let ours = process.peak_rss_bytes.unwrap();
        assert!(theirs > 20 * MIB && ours.abs_diff(theirs) < 2 * MIB, "{ours} for {line}");
    }
}

#[test]
fn a_forked_python_worker_that_only_reads_is_shown_to_copy() {
    let sandbox = need!(Sandbox::new());
    let example = repository().join("examples/reading_worker.py");
    let output =
        succeed(&mut sandbox.traced(&["--heap=off"], &["/usr/bin/python3", example.to_str().unwrap()]));
    let printed = crate::support::text(&output.stdout);
    let theirs: u64 = printed.split(' ').find_map(|word| word.parse().ok()).unwrap();
    let report = sandbox.report();
    let stacks = report.processes[1].domain("resident", None).through("total_length");
    let copied: u64 = stacks
        .iter()
        .filter(|it| it.kind.as_deref() == Some("copied"))
        .map(|it| it.counters.live_bytes)
        .sum();
    assert!(theirs > 100 && is_near(copied, theirs * MIB), "{copied} for {printed}");
}

#[test]
fn a_go_program_has_its_pages_by_function_and_a_gap_for_its_heap() {
    let sandbox = need!(Sandbox::new());
    let go = need!(tool("go/bin/go"));
    let mut build = sandbox.command(go);
    succeed(
        build
            .args(["build", "-o", "hoard"])
            .arg(repository().join("tests/programs/hoard.go"))
            .env("CGO_ENABLED", "0"),
    );
    let process = sandbox.trace(&["./hoard"]).processes.remove(0);
    let resident = process.domain("resident", None);
    assert!(is_near(resident.under("main.hoard").live_bytes, 200 * MIB), "{:?}", resident.counters);
    assert!(resident.through("main.main").iter().all(|stack| stack.by_frame_pointers));
    assert!(process.gaps.iter().any(|gap| gap.kind == "allocator_not_probed" && gap.detail.contains("Go's")));
}

again_with_fast!(ranges_come_out_exact_with_their_kinds);
