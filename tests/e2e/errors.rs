//! What goes wrong gets one line that says what to do.

use std::fs;

use crate::support::{Daemon, Sandbox, Server, refused, stdout, succeed, text};

#[test]
fn nothing_is_started_that_could_not_be_traced_or_saved() {
    let sandbox = need!(Sandbox::new());
    let with = |options: &[&str]| {
        let mut daemon = sandbox.memtraced();
        daemon.args(options).args(["--", "touch", "started"]);
        daemon
    };
    refused(&mut with(&["--output=missing/out"]), 1, &["can't write missing/out", "folder doesn't exist"]);
    refused(&mut with(&["--output=."]), 1, &["it is a folder"]);
    refused(&mut with(&["--output=/proc/out"]), 1, &["can't write /proc/out"]);
    refused(&mut with(&["--follow-pid=4194305"]), 1, &["no process 4194305"]);
    refused(&mut sandbox.as_nobody(&with(&[])), 1, &["needs root", "sudo"]);
    let _running = Daemon::start(&sandbox, &[]);
    refused(&mut with(&[]), 1, &["in use", "--socket"]);
    succeed(&mut sandbox.ctl(&["status"]));
    assert!(!sandbox.path("started").exists());
}

#[test]
fn a_command_that_cannot_run_gets_a_shells_status() {
    let sandbox = need!(Sandbox::new());
    fs::write(sandbox.path("data"), "").unwrap();
    refused(&mut sandbox.traced(&[], &["./missing"]), 127, &["can't run ./missing", "no such file"]);
    refused(&mut sandbox.traced(&[], &["./data"]), 126, &["can't run ./data", "executable"]);
    assert!(!sandbox.path("out.memtrace").exists());
}

#[test]
fn only_a_process_can_be_followed() {
    let sandbox = need!(Sandbox::new());
    let server = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &[]);
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid)).unwrap();
    let thread =
        threads.map(|entry| entry.unwrap().file_name().into_string().unwrap()).find(|tid| *tid != server.pid);
    refused(&mut sandbox.ctl(&["follow", &thread.unwrap()]), 1, &[&format!("Follow {} instead", server.pid)]);
    refused(&mut sandbox.ctl(&["follow", &daemon.pid().to_string()]), 1, &["memtraced itself"]);
    refused(&mut sandbox.ctl(&["follow", "0"]), 1, &["no process 0"]);
    refused(&mut sandbox.ctl(&["snapshot", "--pid", &server.pid]), 1, &["not in the trace"]);
}

#[test]
fn with_no_daemon_each_command_says_how_to_start_one() {
    let sandbox = Sandbox::without_root();
    for command in [&["snapshot"][..], &["ps"], &["status"], &["follow", "1"], &["unfollow", "1"]] {
        refused(&mut sandbox.ctl(command), 1, &["no daemon", "sudo memtraced"]);
    }
}

#[test]
fn a_private_socket_is_for_root_and_the_chosen_group() {
    let sandbox = need!(Sandbox::new());
    let mut status = sandbox.as_nobody(&sandbox.ctl(&["status"]));
    for options in [&["--private-socket"][..], &["--private-socket", "--socket-group=1"]] {
        let _daemon = Daemon::start(&sandbox, options);
        refused(&mut status, 1, &["no permission", "--socket-group"]);
    }
    let _daemon = Daemon::start(&sandbox, &["--private-socket", "--socket-group=65534"]);
    assert!(stdout(&mut status).contains("following"));
}

#[test]
fn doctor_tells_root_from_others() {
    let sandbox = need!(Sandbox::new());
    let found = stdout(&mut sandbox.ctl(&["doctor"]));
    assert!(
        !found.contains("failed")
            && found.contains("can be traced")
            && found.contains("probes")
            && found.contains("accepts them"),
        "{found}"
    );
    let output = sandbox.as_nobody(&sandbox.ctl(&["doctor"])).output().unwrap();
    let failed: Vec<_> =
        text(&output.stdout).lines().filter(|line| line.starts_with("failed")).map(String::from).collect();
    assert!(output.status.code() == Some(1) && failed.len() == 1 && failed[0].contains("sudo"), "{failed:?}");
}

#[test]
fn a_kernel_is_not_refused_for_its_version_number() {
    let sandbox = need!(Sandbox::new());
    // This makes uname report Linux 2.6.
    let mut doctor = sandbox.command("setarch");
    doctor.args(["--uname-2.6", env!("CARGO_BIN_EXE_memtracectl"), "doctor"]);
    let checks = crate::support::stdout(&mut doctor);
    assert!(checks.contains("Linux 2.6") && checks.contains("the kernel accepts them"), "{checks}");
}
