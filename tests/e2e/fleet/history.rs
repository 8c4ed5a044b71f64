//! `--snapshot-every`: the history's snapshots and events, across restarts, kills and a full disk.

use std::{fs, thread, time::Duration};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{address, busy, event, json, logging, report, watch};
use crate::support::{Daemon, Sandbox, refused, stdout, succeed, text, wait_until};

const EVERY: [&str; 2] = ["--state-dir=state", "--snapshot-every=200ms"];

fn history(sandbox: &Sandbox) -> Vec<Value> {
    json(&mut sandbox.ctl(&["saved"]))["history"].as_array().unwrap().clone()
}

/// Waits for a snapshot that was taken after this call, and returns its name.
fn next_snapshot(sandbox: &Sandbox) -> String {
    let newest = || history(sandbox).pop().map(|it| it["name"].as_str().unwrap().to_owned());
    for _ in 0..2 {
        let before = newest();
        wait_until("a snapshot is saved", || newest() != before);
    }
    newest().unwrap()
}

#[test]
fn a_step_below_every_threshold_is_found_afterwards_and_after_a_restart() {
    let sandbox = need!(Sandbox::new());
    let mut server = busy(&sandbox);
    let pid = server.pid.clone();
    fs::write(sandbox.path("token"), "0123456789abcdef").unwrap();
    let over_tcp = ["--insecure", "--token-file=token"];
    let options = [&EVERY[..], &over_tcp, &["--listen=127.0.0.1:0", "--follow-pid", &pid]].concat();
    let daemon = logging(&sandbox, &options);
    let before = next_snapshot(&sandbox);
    server.order("ll");
    let after = next_snapshot(&sandbox);

    // A name begins with its time.
    let time = before.split('-').next().unwrap();
    let target = address(&sandbox, "log", "gRPC");
    let remote = [&over_tcp[..], &["--connect", &target]].concat();
    assert_eq!(report(sandbox.ctl(&["snapshot", "--saved", time]).args(&remote)).by("leak").live_count, 0);
    let remote_diff = [&remote[..], &["--saved", time]].concat();
    for sides in [&["--saved", time][..], &["--saved", &before, "--saved", &after], &remote_diff] {
        let diff = json(sandbox.ctl(&["diff", "--domain=heap"]).args(sides));
        assert_eq!(diff["domains"][0]["stacks"][0]["change_bytes"], 128 << 20, "{diff}");
    }
    assert_eq!(report(&mut sandbox.ctl(&["snapshot", "--saved=now"])).by("leak").live_count, 128);
    succeed(&mut sandbox.ctl(&["leaks", "--saved=latest"]));
    refused(&mut sandbox.ctl(&["diff", "--saved=8h"]), 1, &["no snapshot was saved near", "The nearest is"]);
    refused(&mut sandbox.as_nobody(&sandbox.ctl(&["events", "--to=now"])), 1, &["for root"]);

    server.order("o");
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().success());
    let _next = Daemon::start(&sandbox, &options);
    let last = history(&sandbox).into_iter().find(|it| it["name"].as_str().unwrap().ends_with("shutdown"));
    let last = format!("--saved={}", last.unwrap()["name"].as_str().unwrap());
    assert_eq!(report(&mut sandbox.ctl(&["snapshot", &last])).by("leak").live_count, 129);
    assert!(stdout(&mut sandbox.ctl(&["diff", &last])).contains("the daemon was restarted in between"));

    let past = stdout(&mut sandbox.ctl(&["events", "--kind=growth", "--from=1h", "--to=now"]));
    assert!(past.contains(&format!("pid {pid} (busy")), "{past}");
    assert_eq!(stdout(&mut sandbox.ctl(&["events", "--to=1h"])), "");
    refused(&mut sandbox.ctl(&["events", "--from=1m", "--to=1h"]), 1, &["ends before it starts"]);
    let _events = watch(&sandbox, "events", sandbox.ctl(&["events", "--from=1h", "--kind=growth,ended"]));
    assert_eq!(event(&sandbox, "events", "growth")["process"]["pid"].to_string(), pid);
    drop(server);
    super::line_with(&sandbox, "events.out", r#""exit_code":0"#);
}

#[test]
fn a_history_needs_its_folder_and_stored_events_need_a_history() {
    let sandbox = need!(Sandbox::new());
    refused(sandbox.memtraced().arg(EVERY[1]), 2, &["needs a --state-dir"]);
    for (command, advice) in [
        (sandbox.memtraced().args([EVERY[0], "--snapshot-every=10"]), "such as 10m"),
        (&mut sandbox.ctl(&["snapshot", "--saved=3"]), "an age such as 8h"),
    ] {
        let output = command.output().unwrap();
        assert!(output.status.code() == Some(2) && text(&output.stderr).contains(advice), "{output:?}");
    }
    let _daemon = Daemon::start(&sandbox, &EVERY[..1]);
    refused(&mut sandbox.ctl(&["events", "--from=1h"]), 1, &["--snapshot-every"]);
    refused(&mut sandbox.ctl(&["snapshot", "--saved=1h"]), 1, &["--snapshot-every"]);
}

#[test]
fn a_kill_leaves_no_broken_file() {
    let sandbox = need!(Sandbox::new());
    let server = busy(&sandbox);
    for millis in [3, 41, 97] {
        let daemon =
            Daemon::start(&sandbox, &[EVERY[0], "--snapshot-every=100ms", "--follow-pid", &server.pid]);
        next_snapshot(&sandbox);
        thread::sleep(Duration::from_millis(millis));
        daemon.signal(Signal::SIGKILL);
        daemon.wait();
    }
    let _daemon = Daemon::start(&sandbox, &EVERY[..1]);
    for entry in fs::read_dir(sandbox.path("state/history")).unwrap() {
        let path = entry.unwrap().path();
        match path.extension().and_then(|it| it.to_str()) {
            Some("memtrace") => drop(succeed(sandbox.ctl(&["report"]).arg(&path))),
            extension => assert!(matches!(extension, Some("lifecycle" | "notable")), "{path:?}"),
        }
    }
    assert_eq!(stdout(&mut sandbox.ctl(&["events", "--kind=started", "--to=now"])).lines().count(), 3);
}

#[test]
fn a_full_disk_costs_the_oldest_of_the_history_and_no_incident() {
    let sandbox = need!(Sandbox::new());
    let mut server = busy(&sandbox);
    // The mount is in a namespace of its own, and goes with the daemon.
    let script = r#"mkdir state && mount -t tmpfs -o size=80k none state && exec "$@""#;
    let daemon = sandbox.memtraced();
    let mut confined = sandbox.command("unshare");
    confined.args(["--mount", "sh", "-c", script, "sh"]).arg(daemon.get_program()).args(daemon.get_args());
    confined.args([
        EVERY[0],
        "--snapshot-every=100ms",
        "--snapshot-at-rss=48MiB",
        "--follow-pid",
        &server.pid,
    ]);
    let _daemon = Daemon::spawn(&sandbox, &mut confined);
    let first = next_snapshot(&sandbox);
    wait_until("the disk is full", || history(&sandbox)[0]["name"].as_str().unwrap() > &*first);

    server.order("l");
    let incidents = || json(&mut sandbox.ctl(&["saved"]))["snapshots"].as_array().unwrap().len();
    wait_until("the incident is saved", || incidents() == 1);
    next_snapshot(&sandbox);
    next_snapshot(&sandbox);
    assert_eq!(incidents(), 1);
    assert!(report(&mut sandbox.ctl(&["snapshot", "--saved=latest"])).by("leak").live_count < 64);
}
