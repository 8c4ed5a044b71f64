//! Every process of the tree is traced from its first allocation, and no other process is touched.

use std::fs;

use crate::support::{Daemon, Gap, NOBODY, Report, Sandbox, Server, stdout, succeed};

/// Starts `count` processes in one way, and checks that each has exactly its marked allocations.
fn each_child_is_exact(way: &str, count: usize) -> Option<Report> {
    let sandbox = Sandbox::new()?;
    let report = sandbox.trace(&[&sandbox.program("children"), way, &count.to_string()]);
    let marked: Vec<_> =
        report.processes.iter().filter(|process| !process.stacks("marked").is_empty()).collect();
    assert_eq!(marked.len(), count);
    for process in marked {
        let counters = process.by("marked");
        assert_eq!((counters.allocated_count, counters.live_bytes), (10, 10_000), "{process:?}");
        assert_eq!((process.exited, process.exit_code), (true, Some(0)));
    }
    // Where a relative can exit before a task is pinned, the daemon can't know that nothing was missed, and says so.
    let mut gaps = report.gap_kinds();
    gaps.retain(|kind| {
        *kind != "unreliable_kernel" || !stdout(&mut sandbox.ctl(&["doctor"])).contains("can swap")
    });
    // Another test's daemon takes a child's lock on its mappings as it sets probes. If ours needs that just then, and the
    // child is gone before it can look again, it says so.
    let all = report.processes.iter().flat_map(|it| &it.gaps);
    let unreadable = Vec::from_iter(all.filter(|it| it.kind == "unreadable_file"));
    if unreadable.len() <= 2 && unreadable.iter().all(|it| it.detail.contains("could not be looked up")) {
        gaps.retain(|kind| *kind != "unreadable_file");
    }
    assert_eq!(gaps, [""; 0]);
    Some(report)
}

#[test]
fn fork_starts_with_empty_books() {
    let report = need!(each_child_is_exact("fork", 300));
    let (parent, children) = report.processes.split_first().unwrap();
    assert_eq!(parent.by("inherited").live_bytes, 77);
    for child in children {
        assert_eq!((child.parent_pid, &child.command), (parent.pid, &parent.command));
        assert_eq!((child.heap().counters.live_bytes, child.heap().unknown_frees), (10_000, 1));
    }
}

#[test]
fn exec_opens_a_new_entry_with_the_same_pid() {
    let report = need!(each_child_is_exact("fork-exec", 200));
    let pid = report.processes[1].pid;
    let entries: Vec<_> = report.processes.iter().filter(|process| process.pid == pid).collect();
    let found: Vec<_> = entries.iter().map(|entry| (&*entry.state, &*entry.command[1])).collect();
    assert_eq!(found, [("execed", "fork-exec"), ("exited", "leaf")]);
}

#[test]
fn vfork_and_exec() {
    assert_eq!(need!(each_child_is_exact("vfork-exec", 200)).processes.len(), 201);
}

#[test]
fn posix_spawn() {
    assert_eq!(need!(each_child_is_exact("spawn", 200)).processes.len(), 201);
}

#[test]
fn exec_from_a_thread() {
    each_child_is_exact("thread-exec", 100);
}

#[test]
fn fork_from_a_thread() {
    each_child_is_exact("thread-fork", 100);
}

#[test]
fn a_process_ends_with_its_last_thread() {
    each_child_is_exact("main-thread-exit", 50);
}

#[test]
fn daemons_that_outlive_the_command() {
    each_child_is_exact("daemon", 30);
}

#[test]
fn a_chain_of_two_hundred_generations() {
    each_child_is_exact("chain", 200);
}

#[test]
fn a_vfork_child_allocates_in_its_parents_books() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("children"), "vfork", "20"]);
    let [parent] = &report.processes[..] else { panic!("{report:?}") };
    assert_eq!(parent.by("marked").live_count, 200);
}

#[test]
fn small_exited_processes_are_folded_into_totals() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&["--keep-exited=5"], &[&sandbox.program("children"), "fork", "20"]));
    let report = sandbox.report();
    assert_eq!((report.processes.len(), report.folded.processes), (5, 16));
    assert_eq!(report.by("marked").live_bytes, 5 * 10_000);
    assert_eq!(report.folded.domains[0].counters.live_bytes, 15 * 10_000 + 77);
}

#[test]
fn a_process_outside_the_tree_has_no_breakpoints() {
    let sandbox = need!(Sandbox::new());
    let mut inside = Server::start(&sandbox);
    let mut older = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &inside.pid]);
    let mut newer = Server::start(&sandbox);
    assert_eq!([inside.order("t"), older.order("t"), newer.order("t")], ["trapped", "ok", "ok"]);
    for pid in [older.pid.clone(), newer.pid.clone(), daemon.pid().to_string()] {
        assert!(!fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("[uprobes]"));
    }
    assert_eq!(daemon.snapshot().processes.len(), 3);
    drop(daemon);
    assert_eq!(inside.order("t"), "ok");
}

#[test]
fn a_set_uid_program_is_probed_again_and_says_so() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("children");
    std::os::unix::fs::chown(&program, Some(NOBODY), None).unwrap();
    succeed(sandbox.command("chmod").args(["u+s", &program]));
    // These children allocate a tenth of a second after the first exec.
    let report = sandbox.trace(&[&program, "daemon", "1"]);
    assert_eq!(report.processes[0].gaps[0].kind, "probed_late");
    let last = report.processes.last().unwrap();
    let is_late = |gap: &Gap| matches!(&*gap.kind, "attached_late" | "probed_late");
    assert!(last.gaps.iter().all(is_late), "{last:?}");
    assert!(last.by("marked").live_count == 10 || last.gaps.iter().any(is_late), "{last:?}");
}

#[test]
fn set_uid_programs_leave_no_descriptors_behind() {
    let sandbox = need!(Sandbox::new());
    succeed(sandbox.command("sh").args(["-c", "cp /bin/sleep nap && chown 65534 nap && chmod u+s nap"]));
    let mut shell = Server::spawn(
        sandbox.command("sh").args(["-c", "echo ready; while read line; do ./nap 0.02; echo; done"]),
    );
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    let events = || {
        let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap();
        open.filter_map(|it| fs::read_link(it.ok()?.path()).ok())
            .filter(|it| it.ends_with("anon_inode:[perf_event]"))
            .count()
    };
    let before = events();
    (0..10).for_each(|_| drop(shell.order("")));
    assert!(daemon.snapshot().gap_kinds().contains(&"probed_late"));
    assert_eq!(events(), before);
}

#[test]
fn a_child_that_shares_memory_can_outlive_its_parent() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("children"), "share", "1"]);
    assert_eq!((report.processes[0].by("marked").live_count, report.processes[0].exited), (10, true));
}

#[test]
fn another_libc_is_probed_once_it_is_mapped() {
    let sandbox = need!(Sandbox::new());
    let libc = crate::support::stdout(sandbox.command("cc").arg("-print-file-name=libc.so.6"));
    fs::create_dir(sandbox.path("other libs")).unwrap();
    fs::copy(libc.trim(), sandbox.path("other libs/libc.so.6")).unwrap();
    let server = sandbox.program("server");
    let libraries = sandbox.path("other libs");
    let mut server = Server::spawn(sandbox.command(server).env("LD_LIBRARY_PATH", libraries));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    server.order("a");
    server.order("n");
    let report = daemon.snapshot();
    assert_eq!(
        ["in_main", "in_descendant", "in_new_child"].map(|name| report.by(name).live_count),
        [1, 2, 1]
    );
    assert_eq!(report.gap_kinds(), ["attached_late"]);
}

again_with_fast!(
    fork_starts_with_empty_books,
    exec_opens_a_new_entry_with_the_same_pid,
    vfork_and_exec,
    posix_spawn,
    exec_from_a_thread,
    fork_from_a_thread,
    a_process_ends_with_its_last_thread,
    daemons_that_outlive_the_command,
    a_chain_of_two_hundred_generations,
    a_vfork_child_allocates_in_its_parents_books,
    small_exited_processes_are_folded_into_totals,
    a_child_that_shares_memory_can_outlive_its_parent,
);
