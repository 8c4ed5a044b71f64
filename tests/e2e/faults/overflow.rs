//! A ring or a map is full: the loss is marked, and the books recover.

use nix::sys::signal::Signal;

use super::shell;
use crate::support::{Daemon, Process, Sandbox, Server, succeed, wait_until};

/// Each CPU has a ring, and a process that moved would find an empty one.
fn pin(sandbox: &Sandbox, target: &Server) {
    let cpu = rustix::thread::sched_getcpu().to_string();
    succeed(sandbox.command("taskset").args(["--cpu-list", "--pid", &cpu, &target.pid]));
}

fn is_marked(process: &Process) -> bool {
    process.gaps.iter().any(|gap| gap.kind == "lost_events")
}

#[test]
fn lost_exits_are_closed_and_lost_starts_are_found() {
    let sandbox = need!(Sandbox::new());
    let mut shell = shell(&sandbox);
    pin(&sandbox, &shell);
    shell.order("for n in 1 2 3 4 5; do tail -f /dev/null --pid $$ & old=\"$old $!\"; done");
    let daemon = Daemon::start(&sandbox, &["--ring-size=256k", "--follow-pid", &shell.pid]);
    let old: Vec<_> = daemon.snapshot().processes.iter().map(|process| process.pid).collect();

    daemon.signal(Signal::SIGSTOP);
    // Execs fill even the part of the ring that is kept for the tree, and forks fill what they leave.
    shell.order("for n in $(seq 150); do /bin/true; done; for n in $(seq 50); do (:); done");
    shell.order("kill $old; wait 2>/dev/null; tail -f /dev/null --pid $$ &");
    // An exec that came after the stop would be seen, and its program would have lost nothing.
    shell.order("until read name </proc/$!/comm && [ $name = tail ]; do :; done");
    daemon.signal(Signal::SIGCONT);

    wait_until("only the shell and its new child are running", || {
        let running: Vec<_> = daemon.snapshot().processes.into_iter().filter(|it| !it.exited).collect();
        matches!(&running[..], [_, new] if !old.contains(&new.pid) && new.command[0] == "tail")
            && running.iter().all(is_marked)
    });
    let report = daemon.snapshot();
    let gone = report.processes.iter().filter(|it| it.exited && it.exit_code.or(it.exit_signal).is_none());
    let gone: Vec<_> = gone.filter(|it| it.state == "exited" && old.contains(&it.pid)).collect();
    assert!(gone.len() == 5 && gone.iter().copied().all(is_marked), "{gone:?}");
}

#[test]
fn a_block_whose_free_was_lost_goes_when_its_address_is_used_again() {
    let sandbox = need!(Sandbox::new());
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("batches")));
    pin(&sandbox, &target);
    // The first round moves the start of the free memory.
    assert_eq!([target.order("a"), target.order("f")], ["ok", "ok"]);
    let daemon = Daemon::start(&sandbox, &["--ring-size=1m", "--follow-pid", &target.pid]);
    for round in 1..=4 {
        target.order("a");
        assert_eq!(daemon.snapshot().by("batch").allocated_count, 1000 * round);
        daemon.signal(Signal::SIGSTOP);
        target.order("f");
        daemon.signal(Signal::SIGCONT);
        let report = daemon.snapshot();
        assert_eq!(report.by("batch").live_count, 1000);
        assert!(report.gap_kinds().contains(&"lost_events"));
    }
}

#[test]
fn a_child_that_the_full_map_of_processes_cannot_take_runs_and_its_parent_is_marked() {
    let sandbox = need!(Sandbox::new());
    let mut target = Server::start(&sandbox);
    let mut calm = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid, "--follow-pid", &calm.pid]);
    let mut fill = sandbox.command(sandbox.program("fill_map"));
    let full = Server::spawn(fill.args([&daemon.pid().to_string(), "PROCESSES"]));
    assert_eq!([target.order("n"), target.order("a")], ["ok", "ok"]);
    drop(full);
    target.order("n");

    let report = daemon.snapshot();
    assert_eq!(["in_main", "in_new_child"].map(|name| report.by(name).live_count), [1, 1]);
    let marked = report.processes.iter().filter(|process| is_marked(process));
    assert_eq!(
        marked.map(|it| (it.pid.to_string(), it.lost_events)).collect::<Vec<_>>(),
        [(target.pid.clone(), 1)]
    );
    let gaps: Vec<_> =
        report.processes.iter().flat_map(|it| &it.gaps).filter(|it| it.kind == "lost_events").collect();
    assert!(matches!(gaps[..], [gap] if gap.detail.contains("too many processes")), "{gaps:?}");
    assert_eq!(calm.order("a"), "ok");
}
