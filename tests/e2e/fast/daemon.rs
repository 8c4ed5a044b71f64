//! The daemon is stopped, killed, gone or doubled while a process is recorded.

use std::{
    io::{self, BufRead, BufReader, Lines, PipeReader, PipeWriter, Write},
    process::Stdio,
};

use nix::sys::signal::Signal;

use super::{assert_source, callers};
use crate::support::{Daemon, Sandbox};

/// tests/programs/obedient.c, which can outlive the daemon that has launched it. It ends when its input is closed.
struct Target {
    orders: PipeWriter,
    answers: Lines<BufReader<PipeReader>>,
    pid: String,
}

impl Target {
    /// `before` are the words that go before the program's name.
    fn launch<'a>(sandbox: &'a Sandbox, options: &[&str], before: &[&str]) -> (Daemon<'a>, Self) {
        let (input, orders) = io::pipe().unwrap();
        let (answers, output) = io::pipe().unwrap();
        let program = sandbox.program("obedient");
        let daemon = Daemon::spawn(
            sandbox,
            sandbox
                .traced(options, &[before, &[&program]].concat())
                .stdin(input)
                .stdout(output)
                .stderr(Stdio::null()),
        );
        let mut answers = BufReader::new(answers).lines();
        let pid = answers.next().unwrap().unwrap();
        (daemon, Self { orders, answers, pid })
    }

    fn obey(&mut self, orders: &str) {
        for order in orders.chars() {
            // In one write, since the target reads both bytes at once.
            self.orders.write_all(format!("{order}\n").as_bytes()).unwrap();
            let answer = self.answers.next().map(Result::unwrap);
            assert_eq!(answer.as_deref(), Some("ok"), "the target has died at the order {order}");
        }
    }

    /// Checks that a new daemon counts its calls, and those of a new child.
    fn is_counted_by_a_new_daemon(&mut self, sandbox: &Sandbox) {
        let daemon = Daemon::start(sandbox, &["--follow-pid", &self.pid]);
        self.obey("af");
        let report = daemon.snapshot();
        let counts: Vec<_> = report.processes.iter().map(|it| it.by("marked").live_count).collect();
        // It can't tell that the recorder's own daemon has gone.
        assert_eq!(
            (counts, report.gap_kinds()),
            (vec![100, 100], vec!["allocator_not_probed", "attached_late"])
        );
        report.processes.iter().for_each(|process| assert_source(process, "probes"));
    }
}

#[test]
fn a_snapshot_has_every_call_that_an_idle_target_has_made() {
    let sandbox = need!(Sandbox::fast());
    let (daemon, mut target) = Target::launch(&sandbox, &[], &[]);
    for round in 1..=3 {
        target.obey("a");
        let report = daemon.snapshot();
        assert_eq!((report.by("marked").live_count, report.gap_kinds()), (100 * round, vec![]));
        assert_source(&report.processes[0], "recorder");
    }
}

#[test]
fn a_full_ring_loses_nothing_while_the_daemon_runs() {
    let sandbox = need!(Sandbox::fast());
    let (daemon, mut target) = Target::launch(&sandbox, &[], &[]);
    target.obey("h");
    let report = daemon.snapshot();
    let hoard = report.by("hoard");
    assert_eq!((hoard.allocated_count, hoard.peak_bytes, hoard.live_count), (1_000_000, 8_000_000, 0));
    assert_eq!(report.gap_kinds(), [""; 0]);
}

fn goes_on_without_a_stopped_daemon(first_orders: &str) {
    let sandbox = need!(Sandbox::fast());
    let (daemon, mut target) = Target::launch(&sandbox, &[], &[]);
    target.obey(first_orders);
    daemon.signal(Signal::SIGSTOP);
    target.obey("h");
    daemon.signal(Signal::SIGCONT);
    let before = daemon.snapshot();
    assert!(before.processes[0].gaps.iter().any(|gap| gap.kind == "lost_events"), "{:?}", before.gap_kinds());
    target.obey("a");
    let after = daemon.snapshot();
    assert_eq!([before.by("marked").allocated_count, after.by("marked").allocated_count], [100, 200]);
}

#[test]
fn a_stopped_daemon_costs_a_gap_and_counts_again_when_it_goes_on() {
    goes_on_without_a_stopped_daemon("a");
}

#[test]
fn waiting_for_a_stopped_daemon_takes_no_system_call_that_a_filter_forbids() {
    goes_on_without_a_stopped_daemon("as");
}

#[test]
fn a_child_that_is_forked_while_the_daemon_is_stopped_goes_on_and_is_counted_or_has_a_gap() {
    let sandbox = need!(Sandbox::fast());
    let (daemon, mut target) = Target::launch(&sandbox, &[], &[]);
    daemon.signal(Signal::SIGSTOP);
    target.obey("f");
    daemon.signal(Signal::SIGCONT);
    let report = daemon.snapshot();
    let child = &report.processes[1];
    assert!(!child.gaps.is_empty() || child.by("marked").live_count == 100, "{child:?}");
}

fn outlives_a_killed_daemon(orders_in_between: &str) {
    let sandbox = need!(Sandbox::fast());
    let (daemon, mut target) = Target::launch(&sandbox, &[], &[]);
    target.obey("a");
    assert_source(&daemon.snapshot().processes[0], "recorder");
    daemon.signal(Signal::SIGKILL);
    daemon.wait();
    target.obey(orders_in_between);
    target.is_counted_by_a_new_daemon(&sandbox);
}

#[test]
fn a_busy_target_outlives_a_killed_daemon_and_the_next_one_counts_it() {
    outlives_a_killed_daemon("hfa");
}

#[test]
fn an_idle_target_outlives_a_killed_daemon_and_the_next_one_counts_it() {
    outlives_a_killed_daemon("");
}

#[test]
fn what_the_command_leaves_running_goes_on_and_the_next_daemon_counts_it() {
    let sandbox = need!(Sandbox::fast());
    // A shell gives what it runs in the background no input of its own accord.
    let in_background = ["sh", "-c", r#"exec 3<&0; "$0" <&3 & until [ -e go ]; do sleep 0.05; done"#];
    let (daemon, mut target) = Target::launch(&sandbox, &["--linger=100ms"], &in_background);
    target.obey("a");
    std::fs::write(sandbox.path("go"), "").unwrap();
    assert!(daemon.wait().success());
    assert_source(callers(&sandbox.report(), "marked")[0], "recorder");
    target.is_counted_by_a_new_daemon(&sandbox);
    target.obey("h");
}

#[test]
fn a_second_daemon_says_that_it_misses_the_calls_and_the_first_stays_exact() {
    let first = need!(Sandbox::fast());
    let second = need!(Sandbox::new());
    let (recording, mut target) = Target::launch(&first, &[], &[]);
    let following = Daemon::start(&second, &["--follow-pid", &target.pid]);
    target.obey("a");
    let gaps = following.snapshot().processes.remove(0).gaps;
    drop(following);
    target.obey("a");
    let report = recording.snapshot();
    assert_eq!((report.by("marked").live_count, report.gap_kinds()), (200, vec![]));
    assert!(gaps.iter().any(|gap| gap.kind == "allocator_not_probed"), "{gaps:?}");
}
