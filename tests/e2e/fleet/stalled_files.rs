//! A target's file system stops answering, as a dead NFS server does. Only that file's frames lose their names.

use std::fs;

use nix::sys::signal::Signal;

use super::{Background, address, busy, json, logging};
use crate::support::{
    Daemon, Process, Sandbox, Server, resume, shell, skip, stdout, succeed, suspend, tool, wait_until,
};

/// The sandbox's folder `back`, served by bindfs in a mount namespace that ends with it.
struct Mount {
    server: Background,
    /// Where other namespaces see it.
    path: String,
}

impl Mount {
    /// `files` are moved there from the sandbox.
    fn new(sandbox: &Sandbox, files: &[&str]) -> Option<Self> {
        let bindfs = tool("bindfs")?;
        if !fs::exists("/dev/fuse").unwrap() {
            return skip("it needs /dev/fuse");
        }
        succeed(sandbox.command("mkdir").args(["back", "mount"]));
        succeed(sandbox.command("mv").args(files).arg("back"));
        // The target's pages stay cached, so that it runs on, and each of the daemon's calls goes to the server.
        // With locks, closing a file goes there too.
        let options =
            "-f --multithreaded --enable-lock-forwarding -o ro,kernel_cache,attr_timeout=0 back mount"
                .split(' ');
        let server = Background::start(
            sandbox,
            "bindfs",
            sandbox.command("unshare").arg("-m").arg(bindfs).args(options),
        );
        let path = format!("/proc/{}/root{}", server.0.id(), sandbox.path("mount").display());
        wait_until("it is mounted", || fs::exists(format!("{path}/{}", files[0])).unwrap_or(false));
        Some(Self { server, path })
    }

    /// It answers again when the result is dropped.
    fn stall(&self) -> Stall {
        suspend(self.server.0.id());
        Stall(self.server.0.id())
    }
}

struct Stall(u32);

impl Drop for Stall {
    fn drop(&mut self) {
        resume(self.0);
    }
}

/// A process that has loaded `libplugin.so` from the mount, and the order that has it call that library again.
fn with_library(sandbox: &Sandbox) -> Option<(Mount, Server, String)> {
    sandbox.build("plugin.c", "libplugin.so", &["-shared", "-fPIC", "-DNAME=in_plugin", "-DFRAME=700"]);
    let mount = Mount::new(sandbox, &["libplugin.so"])?;
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    let call = format!("load {}/libplugin.so", mount.path);
    target.order(&call);
    Some((mount, target, call))
}

fn process_of(daemon: &Daemon, server: &Server) -> Process {
    daemon.snapshot().processes.into_iter().find(|it| it.pid.to_string() == server.pid).unwrap()
}

fn is_unreadable(process: &Process, file: &str) -> bool {
    process.gaps.iter().any(|gap| gap.kind == "unreadable_file" && gap.detail.contains(file))
}

/// The blocks of the library's size, whatever their stacks.
fn plugin_blocks(process: &Process) -> u64 {
    let stacks = process.heap().stacks.iter().map(|stack| stack.counters);
    stacks.filter(|it| it.live_bytes == 700 * it.live_count).map(|it| it.live_count).sum()
}

#[test]
fn other_trees_snapshots_metrics_incidents_and_runs_go_on_and_the_names_come_back() {
    let sandbox = need!(Sandbox::new());
    let curl = need!(tool("curl"));
    let (mount, mut target, call) = need!(with_library(&sandbox));
    let mut other = busy(&sandbox);
    let options = ["--metrics=127.0.0.1:0", "--state-dir=state", "--snapshot-at-rss=48MiB"];
    let daemon = logging(
        &sandbox,
        &[&options[..], &["--follow-pid", &target.pid, "--follow-pid", &other.pid]].concat(),
    );
    let stall = mount.stall();
    target.order(&call);
    other.order("l");

    let stalled = process_of(&daemon, &target);
    assert!(is_unreadable(&stalled, "libplugin.so") && plugin_blocks(&stalled) == 1, "{stalled:?}");
    let healthy = process_of(&daemon, &other);
    let kinds: Vec<_> = healthy.gaps.iter().map(|gap| &*gap.kind).collect();
    assert_eq!((healthy.by("leak").live_bytes, kinds), (64 << 20, vec!["attached_late"]));
    assert_eq!(json(&mut sandbox.ctl(&["status"]))["lost_events"], 0);
    let scrape = format!("http://{}/metrics", address(&sandbox, "log", "metrics"));
    let metrics = stdout(sandbox.command(curl).args(["-sf", "--noproxy", "*", &scrape]));
    assert!(metrics.contains("memtrace_saved_snapshots 1\n"), "{metrics}");
    succeed(&mut sandbox.ctl(&["run", "--output=out.memtrace", "--", "sh", "-c", ":"]));
    assert_eq!(sandbox.report().gap_kinds(), [""; 0]);

    drop(stall);
    wait_until("its stacks are whole again", || {
        target.order(&call);
        let process = process_of(&daemon, &target);
        !is_unreadable(&process, "libplugin.so")
            && process.stacks("in_plugin").iter().any(|stack| stack.functions().contains(&"main"))
    });
}

#[test]
fn a_process_with_a_stalled_library_can_be_attached_to_and_the_daemon_can_end() {
    let sandbox = need!(Sandbox::new());
    let (mount, mut target, call) = need!(with_library(&sandbox));
    let _stall = mount.stall();
    let daemon = Daemon::start(&sandbox, &["--output=out.memtrace", "--follow-pid", &target.pid]);
    target.order(&call);
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().success());
    let process = sandbox.report().processes.remove(0);
    assert!(is_unreadable(&process, "libplugin.so") && plugin_blocks(&process) == 1, "{process:?}");
}

#[test]
fn a_stalled_program_with_probes_is_still_counted_and_holds_up_no_writer_in_another_tree() {
    let sandbox = need!(Sandbox::new());
    sandbox.build("batches.c", "stalled", &["-static"]);
    let mount = need!(Mount::new(&sandbox, &["stalled"]));
    let mut target = Server::spawn(&mut sandbox.command(format!("{}/stalled", mount.path)));
    let mut shell = shell(&sandbox);
    let daemon = Daemon::start(
        &sandbox,
        &["--output=out.memtrace", "--follow-pid", &target.pid, "--follow-pid", &shell.pid],
    );
    target.order("a");
    // A library can be written while it is in use, unlike a program.
    let library = sandbox.build("bundled.c", "libown.so", &["-shared", "-fPIC"]);
    let mut user = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    user.order(&format!("load {library}"));
    succeed(&mut sandbox.ctl(&["follow", &user.pid]));

    let _stall = mount.stall();
    target.order("a");
    // Until the daemon gives up its lease, this open fails.
    wait_until("the library can be written", || shell.order("truncate -s +0 libown.so 2>&-") == "0");
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().success());
    let report = sandbox.report();
    let process = report.processes.iter().find(|it| it.pid.to_string() == target.pid).unwrap();
    assert_eq!((process.heap().counters.allocated_count, is_unreadable(process, "/stalled")), (2000, true));
}
