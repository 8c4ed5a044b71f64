//! The daemon is stopped, killed, restarted or doubled in mid-trace.

use std::io::{self, Write};

use nix::sys::signal::Signal;

use crate::support::{Daemon, Sandbox, Server, wait_until};

#[test]
fn a_busy_target_computes_the_same_whatever_happens_to_the_daemon() {
    let sandbox = need!(Sandbox::new());
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("steady")));
    let untraced = target.order("r");
    for ending in [Signal::SIGKILL, Signal::SIGTERM] {
        let daemon = Daemon::start(&sandbox, &["--ring-size=256k", "--follow-pid", &target.pid]);
        assert_eq!([target.order("r"), target.order("t")], [&untraced, "trapped"]);
        assert!(daemon.snapshot().by("one_round").allocated_count >= 100);

        daemon.signal(Signal::SIGSTOP);
        (0..100).for_each(|_| assert_eq!(target.order("r"), untraced));
        daemon.signal(Signal::SIGCONT);
        assert!(daemon.snapshot().gap_kinds().contains(&"lost_events"));

        // The call's return address has been replaced, and must come back with no daemon there.
        assert_eq!(target.order("h"), "inside");
        daemon.signal(ending);
        daemon.wait();
        assert_eq!([target.order("h"), target.order("r")], ["returned", &untraced]);
        wait_until("its breakpoints are gone", || target.order("t") == "ok");
    }
}

#[test]
fn a_command_outlives_a_killed_daemon() {
    let sandbox = need!(Sandbox::new());
    let (input, mut typed) = io::pipe().unwrap();
    let (mut printed, output) = io::pipe().unwrap();
    let script = "touch started; read line; echo $line | tr a-z A-Z";
    let daemon =
        Daemon::spawn(&sandbox, sandbox.traced(&[], &["sh", "-c", script]).stdin(input).stdout(output));
    wait_until("the command has started", || sandbox.path("started").exists());
    daemon.signal(Signal::SIGKILL);
    daemon.wait();
    writeln!(typed, "alive").unwrap();
    assert_eq!(io::read_to_string(&mut printed).unwrap(), "ALIVE\n");
}

#[test]
fn two_daemons_on_one_target_are_both_exact_and_end_apart() {
    let first = need!(Sandbox::new());
    let second = need!(Sandbox::new());
    let mut target = Server::start(&first);
    let staying = Daemon::start(&first, &["--follow-pid", &target.pid]);
    let counts = |daemon: &Daemon| {
        let report = daemon.snapshot();
        assert_eq!((report.lost_events, report.gap_kinds()), (0, vec!["attached_late"]));
        ["in_main", "in_thread", "in_descendant", "in_new_child"].map(|name| report.by(name).live_count)
    };
    let mut rounds = 0;
    for (options, ending) in [(&[][..], Signal::SIGKILL), (&["--safe-returns"], Signal::SIGTERM)] {
        let leaving = Daemon::start(&second, &[options, &["--follow-pid", &target.pid]].concat());
        assert_eq!([target.order("a"), target.order("n")], ["ok", "ok"]);
        assert_eq!(counts(&leaving), [1, 1, 2, 1]);
        leaving.signal(ending);
        leaving.wait();
        assert_eq!([target.order("a"), target.order("n")], ["ok", "ok"]);
        rounds += 2;
        assert_eq!(counts(&staying), [rounds, rounds, 2 * rounds, rounds]);
    }
}

again_with_fast!(a_command_outlives_a_killed_daemon);
