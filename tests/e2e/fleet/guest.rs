//! What an operator finds the morning after a job was killed.

use std::{fs, io::Write, os::unix::process::ExitStatusExt, process::Stdio};

use super::{busy, event, json, report, watch};
use crate::{
    guest::in_cgroup,
    support::{Daemon, Sandbox, stdout, succeed},
};

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_cgroups_kill_leaves_a_snapshot_with_the_guilty_stack_that_survives_a_restart() {
    let sandbox = need!(Sandbox::in_guest());
    let mut bystander = busy(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--all", "--state-dir=state"]);
    let _events = watch(&sandbox, "events", sandbox.ctl(&["events", "--kind=oom_kill"]));
    let id = "7e".repeat(32);
    succeed(sandbox.command("mount").args(["-t", "tmpfs", "logs", "/var/log"]));
    fs::create_dir("/var/log/containers").unwrap();
    fs::write(format!("/var/log/containers/web-7d9_shop_api-{id}.log"), "").unwrap();
    let mut job = in_cgroup(&sandbox, &format!("greedy.service/{id}"), "./busy");
    fs::write("/sys/fs/cgroup/greedy.service/memory.max", "96M").unwrap();
    let mut job = job.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    job.stdin.as_mut().unwrap().write_all(b"L").unwrap();
    assert_eq!(job.wait().unwrap().signal(), Some(libc::SIGKILL));
    let kill = event(&sandbox, "events", "oom_kill");
    assert!(kill["process"]["pid"] == job.id() && kill["process"]["unit"] == "greedy.service", "{kill}");

    succeed(sandbox.command("umount").arg("/var/log"));
    assert_eq!(["namespace", "pod", "container"].map(|it| &kill["process"][it]), ["shop", "web-7d9", "api"]);

    // A closer look takes one tree out of --all, and gives it back.
    succeed(&mut sandbox.ctl(&["follow", &bystander.pid, "--heap=exact", "--for=1h"]));
    assert_eq!(bystander.order("l"), "trapped");
    succeed(&mut sandbox.ctl(&["unfollow", &bystander.pid]));
    assert_eq!(bystander.order(""), "ok");
    let looked_at = report(&mut sandbox.ctl(&["snapshot", "--pid", &bystander.pid])).processes.remove(0);
    assert_eq!((looked_at.by("leak").live_count, &*looked_at.state), (64, "running"));

    drop(daemon);
    let _next = Daemon::start(&sandbox, &["--state-dir=state"]);
    let listed = json(&mut sandbox.ctl(&["saved"]));
    let name = kill["saved_snapshot"].as_str().unwrap();
    assert!(
        listed["snapshots"][0]["name"] == name && listed["snapshots"][0]["events"][0] == kill,
        "{listed}"
    );
    let saved = report(&mut sandbox.ctl(&["snapshot", "--saved", name]));
    let [victim] = &Vec::from_iter(saved.processes.iter().filter(|it| it.oom_killed))[..] else {
        panic!("{saved:?}")
    };
    let held = victim.domain("resident", None).under("leak").live_bytes;
    assert!(victim.pid == job.id() && held.abs_diff(96 << 20) < 16 << 20, "{held}");
    let first = &saved.findings[0];
    assert!(first.kind == "out_of_memory" && first.processes[0].pid == job.id(), "{first:?}");
    assert_eq!(first.own_function(), Some("leak"));
    assert!(saved.processes.iter().any(|it| it.pid.to_string() == bystander.pid));
    let text = stdout(&mut sandbox.ctl(&["snapshot", "--saved=latest", "--pod=shop/web-7d9"]));
    assert!(text.contains("busy.c:") && text.contains("pod shop/web-7d9, container api"), "{text}");
    assert!(stdout(&mut sandbox.ctl(&["saved", "--pod=web-7d9"])).contains("api in pod shop/web-7d9"));
    assert!(!stdout(&mut sandbox.ctl(&["saved", "--pod=other/web-7d9"])).contains(name));
}
