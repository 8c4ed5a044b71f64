//! What acts on a whole machine, and so only runs in a guest. A daemon is slow to start there, so each test
//! checks several things.

use std::{fs, path::Path, process::Command};

use crate::support::{Daemon, NOBODY, Sandbox, Server, wait_until};

/// Starts `program` in a new cgroup.
pub fn in_cgroup(sandbox: &Sandbox, cgroup: &str, program: &str) -> Command {
    let folder = Path::new("/sys/fs/cgroup").join(cgroup);
    fs::create_dir_all(&folder).unwrap();
    let mut shell = sandbox.command("sh");
    shell.args(["-c", r#"echo $$ > "$0/cgroup.procs" && exec "$1""#]).arg(folder).arg(program);
    shell
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn all_finds_a_leak_among_other_processes_and_labels_it() {
    let sandbox = need!(Sandbox::in_guest());
    let program = sandbox.program("busy");
    let id = "5f".repeat(32);
    let mut calm = Server::spawn(&mut sandbox.command(&program));
    let daemon = Daemon::start(&sandbox, &["--all"]);
    let mut leaking =
        Server::spawn(&mut in_cgroup(&sandbox, &format!("system.slice/docker-{id}.scope"), &program));
    assert_eq!([calm.order(""), leaking.order("l")], ["ok", "ok"]);

    let report = daemon.snapshot();
    let largest =
        report.processes.iter().max_by_key(|it| it.domain("resident", None).counters.live_bytes).unwrap();
    assert!(largest.pid.to_string() == leaking.pid && report.processes.iter().any(|it| it.pid == 1));
    assert!(largest.domain("resident", None).under("leak").live_bytes.abs_diff(64 << 20) < 9 << 20);
    assert_eq!(
        (&largest.container_id, &largest.unit),
        (&Some(id.clone()), &Some(format!("docker-{id}.scope")))
    );
    assert!(report.processes.iter().all(|it| it.pid != daemon.pid() && !it.oom_killed));
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_cgroup_is_followed_by_name_and_user_now_and_later() {
    let sandbox = need!(Sandbox::in_guest());
    let busy = sandbox.program("busy");
    let other = sandbox.build("busy.c", "other", &[]);
    let start = |cgroup, program| Server::spawn(&mut in_cgroup(&sandbox, cgroup, program));
    let mut early = start("job/a", &busy);
    let mut outside = start("jobless", &busy);
    let mut misnamed = start("job/a", &other);
    let daemon = Daemon::start(
        &sandbox,
        &[
            "--follow-cgroup=/sys/fs/cgroup/job",
            "--follow-cgroup=slurmstepd.scope/job_41",
            "--only-name=bu*",
            "--only-user=root",
        ],
    );
    let mut late = start("slurmstepd.scope/job_41/step_0", &busy);
    fs::create_dir("/sys/fs/cgroup/job/b").unwrap();
    let mut moved = start("jobless", &busy);
    let mut foreign =
        Server::spawn(std::os::unix::process::CommandExt::uid(&mut sandbox.command(&busy), NOBODY));
    for pid in [&foreign.pid, &moved.pid] {
        fs::write("/sys/fs/cgroup/job/b/cgroup.procs", pid).unwrap();
    }
    wait_until("the newcomers are probed", || [late.order(""), moved.order("")] == ["trapped"; 2]);
    daemon.snapshot();
    assert_eq!([&mut outside, &mut misnamed, &mut foreign].map(|server| server.order("")), ["ok"; 3]);
    assert_eq!([&mut early, &mut late, &mut moved].map(|server| server.order("l")), ["trapped"; 3]);

    let report = daemon.snapshot();
    let found: Vec<_> =
        report.processes.iter().map(|it| (it.cgroup.as_deref().unwrap(), it.by("leak").live_count)).collect();
    assert_eq!(found, [("/job/a", 64), ("/slurmstepd.scope/job_41/step_0", 64), ("/job/b", 64)]);
    assert_eq!(Vec::from_iter(report.processes.iter().map(|it| it.job.as_deref())), [None, Some("41"), None]);
}
