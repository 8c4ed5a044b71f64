//! Following processes that are already running.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Daemon, Sandbox, Server, refused, stdout, succeed, wait_until};

fn status(sandbox: &Sandbox) -> Value {
    serde_json::from_str(&stdout(&mut sandbox.ctl(&["status", "--format=json"]))).unwrap()
}

#[test]
fn covers_existing_threads_and_descendants_of_each_pid() {
    let sandbox = need!(Sandbox::new());
    let mut first = Server::start(&sandbox);
    let mut second = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &first.pid, "--follow-pid", &second.pid]);
    for round in 1..=3 {
        first.order("a");
        second.order("a");
        first.order("n");
        // With no pause: a snapshot has all that happened before it was asked for.
        let report = daemon.snapshot();
        let counts =
            ["in_main", "in_thread", "in_descendant", "in_new_child"].map(|name| report.by(name).live_count);
        assert_eq!(counts, [2 * round, 2 * round, 4 * round, round]);
        assert_eq!(report.processes[0].heap().unknown_frees, 1);
        for process in &report.processes {
            let kinds: Vec<_> = process.gaps.iter().map(|gap| &*gap.kind).collect();
            assert_eq!(kinds, if process.exited { vec![] } else { vec!["attached_late"] });
        }
    }
    let text = stdout(&mut sandbox.ctl(&["snapshot", "--top=1", "--domain=heap"]));
    let places = ["└─ server", "already running", "11.7 KiB", "in_main"].map(|words| text.rfind(words));
    assert!(places[0].is_some() && places.is_sorted() && !text.contains("in_thread"), "{text}");
    assert_eq!(stdout(&mut sandbox.ctl(&["ps"])).matches("exited 0").count(), 3);
}

#[test]
fn a_client_can_follow_and_unfollow() {
    let sandbox = need!(Sandbox::new());
    let mut server = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &[]);
    let pid = server.pid.clone();
    assert!(stdout(&mut sandbox.ctl(&["snapshot"])).contains("No process is followed"));
    assert!(stdout(&mut sandbox.ctl(&["follow", &pid])).contains("3 processes"));
    assert!(stdout(&mut sandbox.ctl(&["follow", &pid])).contains("already"));
    assert_eq!(status(&sandbox)["followed_pids"].to_string(), format!("[{pid}]"));
    server.order("a");

    let child = daemon.snapshot().processes[1].pid.to_string();
    refused(&mut sandbox.ctl(&["unfollow", &child]), 1, &[&format!("Unfollow {pid} instead")]);
    assert!(stdout(&mut sandbox.ctl(&["unfollow", &pid])).contains("3 processes"));
    refused(&mut sandbox.ctl(&["unfollow", &pid]), 1, &["not followed"]);
    assert_eq!(server.order("t"), "ok");
    server.order("a");
    succeed(&mut sandbox.ctl(&["follow", &pid]));
    server.order("a");
    server.order("a");

    let report = daemon.snapshot();
    let entries = report.processes.iter().filter(|process| process.pid.to_string() == pid);
    let found: Vec<_> =
        entries.map(|entry| (&*entry.state, entry.exited, entry.by("in_main").live_count)).collect();
    assert_eq!(found, [("unfollowed", false, 1), ("running", false, 2)]);
    assert_eq!((report.lost_events, report.gap_kinds()), (0, vec!["attached_late", "unfollowed"]));
}

#[test]
fn keeps_serving_after_its_targets_and_writes_the_output_when_signalled() {
    let sandbox = need!(Sandbox::new());
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut server = Server::start(&sandbox);
        let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid, "--output", "out.memtrace"]);
        server.order("a");
        drop(server);
        wait_until("the tree is let go", || status(&sandbox)["followed_pids"] == Value::Array(Vec::new()));
        assert!(daemon.snapshot().processes.iter().all(|process| process.exited));
        daemon.signal(signal);
        assert!(daemon.wait().success());
        assert_eq!(sandbox.report().by("in_thread").live_bytes, 3000);
        assert!(!sandbox.path("socket").exists());
        fs::remove_file(sandbox.path("out.memtrace")).unwrap();
    }
}

#[test]
fn every_event_is_either_counted_or_reported_lost() {
    let sandbox = need!(Sandbox::new());
    let mut busy = Server::start(&sandbox);
    let mut calm = Server::start(&sandbox);
    let daemon =
        Daemon::start(&sandbox, &["--ring-size=256k", "--follow-pid", &busy.pid, "--follow-pid", &calm.pid]);
    calm.order("a");
    busy.order("a");
    let before = status(&sandbox)["events"].as_u64().unwrap();
    daemon.signal(Signal::SIGSTOP);
    busy.order("c");
    daemon.signal(Signal::SIGCONT);

    let report = daemon.snapshot();
    assert!(report.lost_events > 300_000);
    assert_eq!(status(&sandbox)["events"].as_u64().unwrap() - before + report.lost_events, 400_000);
    for process in &report.processes {
        let lost = if process.pid.to_string() == busy.pid { report.lost_events } else { 0 };
        assert_eq!(
            (process.lost_events, process.gaps.iter().any(|gap| gap.kind == "lost_events")),
            (lost, lost > 0)
        );
    }
    assert!(stdout(&mut sandbox.ctl(&["snapshot"])).contains("events lost"));
}

#[test]
fn a_title_that_a_process_gives_itself_is_its_label() {
    let sandbox = need!(Sandbox::new());
    let perl = need!(crate::support::tool("perl"));
    let script = r#"$| = 1; print "ready\n"; while (<STDIN>) { chomp; $0 = $_; print "ok\n" }"#;
    let mut server = Server::spawn(sandbox.command(perl).args(["-e", script]));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    assert_eq!(daemon.snapshot().processes[0].label, None);
    server.order("worker \x1b[31m7");
    let process = daemon.snapshot().processes.remove(0);
    assert_eq!((process.label.as_deref(), &*process.command[2]), (Some("worker \x1b[31m7"), script));
    assert!(stdout(&mut sandbox.ctl(&["ps"])).contains(r"worker \u{1b}[31m7"));
}

#[test]
fn a_killed_daemon_harms_nothing_and_the_next_one_clears_up() {
    let sandbox = need!(Sandbox::new());
    // The mount is in a namespace of its own, and goes with it.
    let list = "mount -t tracefs none /sys/kernel/tracing 2>/dev/null; cat /sys/kernel/tracing/uprobe_events";
    let has_probes = |pid: u32| {
        stdout(sandbox.command("unshare").args(["--mount", "sh", "-c", list]))
            .contains(&format!("memtrace_{pid}_"))
    };
    let mut server = Server::start(&sandbox);
    let killed = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    let killed_pid = killed.pid();
    assert!(has_probes(killed_pid));
    killed.signal(Signal::SIGKILL);
    killed.wait();
    assert_eq!([server.order("a"), server.order("t")], ["ok", "ok"]);

    let next = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    let next_pid = next.pid();
    server.order("a");
    assert_eq!(next.snapshot().by("in_main").live_count, 1);
    drop(next);
    assert!(!has_probes(killed_pid) && !has_probes(next_pid));
}
