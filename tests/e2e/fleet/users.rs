//! What somebody who is not root can do on the socket.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
};

use rustix::fs::{StatVfsMountFlags, statvfs};

use super::{busy, event, json, report, watch};
use crate::support::{Daemon, NOBODY, Sandbox, Server, refused, skip, succeed, text};

/// A program that becomes the user 1.
fn set_uid_program(sandbox: &Sandbox) -> Option<String> {
    if statvfs(sandbox.path("")).unwrap().f_flag.contains(StatVfsMountFlags::NOSUID) {
        return skip("the temporary folder is mounted nosuid. Set TMPDIR");
    }
    let program = sandbox.build("busy.c", "set-uid", &[]);
    chown(&program, Some(1), None).unwrap();
    fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
    Some(program)
}

#[test]
fn a_user_sees_and_follows_only_their_own_processes_and_never_set_uid_ones() {
    let sandbox = need!(Sandbox::new());
    let roots = busy(&sandbox);
    let program = need!(set_uid_program(&sandbox));
    let start = |program: &str| Server::spawn(&mut sandbox.as_nobody(&sandbox.command(program)));
    let mut own = start("busy");
    let set_uid = start(&program);
    let _daemon = Daemon::start(&sandbox, &["--state-dir=state"]);
    let user = |words: &[&str]| sandbox.as_nobody(&sandbox.ctl(words));
    let _events = watch(&sandbox, "events", user(&["events"]));

    for pid in [&roots.pid, &set_uid.pid] {
        refused(&mut user(&["follow", pid]), 1, &["only root"]);
        succeed(&mut sandbox.ctl(&["follow", pid]));
        refused(&mut user(&["follow", pid, "--heap=off"]), 1, &["only root"]);
        refused(&mut user(&["unfollow", pid]), 1, &["only root"]);
        refused(&mut user(&["snapshot", "--pid", pid]), 1, &["not in the trace"]);
    }
    succeed(&mut user(&["follow", &own.pid]));
    own.order("l");
    let books = report(&mut user(&["snapshot"]));
    assert_eq!((books.processes.len(), books.by("leak").live_count), (1, 64));
    assert_eq!(json(&mut user(&["ps"]))["processes"].as_array().unwrap().len(), 1);
    assert_eq!(json(&mut user(&["status"]))["followed_pids"].to_string(), format!("[{}]", own.pid));
    assert_eq!(event(&sandbox, "events", "started")["process"]["pid"].to_string(), own.pid);
    succeed(&mut sandbox.ctl(&["follow", &own.pid, "--heap=sampled", "--for=1h"]));
    refused(&mut user(&["unfollow", &own.pid]), 1, &["only root"]);
    succeed(&mut sandbox.ctl(&["unfollow", &own.pid]));
    succeed(&mut user(&["unfollow", &own.pid]));

    // What root has asked for, the user can see but not end.
    succeed(&mut sandbox.ctl(&["follow", &own.pid]));
    refused(&mut user(&["unfollow", &own.pid]), 1, &["only root"]);
    refused(&mut user(&["follow", &own.pid, "--heap=off"]), 1, &["only root"]);

    // A set-uid or unreadable program that the user's own tree starts runs as it would, and is not shown.
    let unreadable = sandbox.build("busy.c", "like-set-uid", &[]);
    fs::set_permissions(unreadable, Permissions::from_mode(0o711)).unwrap();
    let run = succeed(&mut user(&[
        "run",
        "-o",
        "out.memtrace",
        "sh",
        "-c",
        "echo l | ./set-uid; ./like-set-uid < /dev/null",
    ]));
    assert!(text(&run.stdout).starts_with("ready\n"));
    for books in [sandbox.report(), report(&mut user(&["snapshot"]))] {
        assert!(books.processes.iter().all(|it| !it.command[0].contains("set-uid")), "{books:?}");
    }
}

#[test]
fn a_user_runs_a_command_in_their_own_environment_traced_from_its_first_allocation() {
    let sandbox = need!(Sandbox::new());
    sandbox.program("busy");
    let _daemon = Daemon::start(&sandbox, &["--heap=off"]);
    let run =
        |words: &[&str]| sandbox.as_nobody(sandbox.ctl(&["run", "-o", "out.memtrace", "--"]).args(words));
    let script = r#"echo "$(id -u) $GREETING $PWD"; echo l | busy; exit 7"#;
    let path = format!("{}:/usr/bin:/bin", sandbox.path("").display());
    let output = run(&["sh", "-c", script]).env("GREETING", "hello").env("PATH", path).output().unwrap();
    let folder = sandbox.path("").canonicalize().unwrap();
    assert_eq!(text(&output.stdout), format!("{NOBODY} hello {}\nready\ntrapped\n", folder.display()));
    assert!(output.status.code() == Some(7) && text(&output.stderr).contains("busy.c:"), "{output:?}");

    let books = sandbox.report();
    assert_eq!((books.by("leak").live_count, books.gap_kinds()), (64, vec![]));
    assert_eq!(books.processes[0].command, ["sh", "-c", script]);
    // The same calls as under root's own launch.
    succeed(&mut run(&["./busy"]));
    let ours = sandbox.report().processes.remove(0).heap().counters;
    succeed(sandbox.traced(&["--socket=other"], &["./busy"]).env_remove("MEMTRACE_SOCKET"));
    assert!(ours.allocated_count > 0 && ours == sandbox.report().processes[0].heap().counters);
    succeed(&mut sandbox.ctl(&["run", "-o", "out.html", "true"]));
    assert!(fs::read_to_string(sandbox.path("out.html")).unwrap().contains("<html"));
    refused(&mut sandbox.as_nobody(&sandbox.ctl(&["run", "./missing"])), 127, &["can't run ./missing"]);
}
