//! The daemon lets go of a file, and of its probes, when its last user has gone.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{Daemon, OBEY, Sandbox, Server, shell, succeed, wait_until};

/// A shell in a mount namespace of its own, in which the folder `disk` is a file system of 40 MB.
fn shell_with_disk(sandbox: &Sandbox) -> Server {
    let script = format!("mkdir disk && mount -t tmpfs -o size=40M none disk && {{ {OBEY}; }}");
    Server::spawn(sandbox.command("unshare").args(["--mount", "sh", "-c", &script]))
}

#[test]
fn an_ended_program_keeps_its_names_and_its_disk_can_be_unmounted() {
    let sandbox = need!(Sandbox::new());
    sandbox.program("any_allocator");
    sandbox.build("any_allocator.c", "static", &["-static"]);
    sandbox.build("jit.c", "jit", &["-fno-omit-frame-pointer"]);
    let mut shell = shell_with_disk(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    assert_eq!(shell.order("cp any_allocator static disk && disk/any_allocator && disk/static"), "0");
    // Generated code is named from a file in /tmp.
    assert_eq!(shell.order("exec 3<jit; cd /; mount -t tmpfs none /tmp && /dev/fd/3 first"), "0");
    wait_until("/tmp can be unmounted", || shell.order("umount /tmp 2>/dev/null") == "0");
    wait_until("the disk can be unmounted", || shell.order("umount $OLDPWD/disk 2>/dev/null") == "0");

    let report = daemon.snapshot();
    let stack = report.stacks("by_malloc")[0];
    assert_eq!((&stack.functions()[..2], stack.frames[0].line), (&["by_malloc", "work"][..], Some(17)));
    assert_eq!(report.stacks("from_generated_code")[0].functions()[1], "JS:*first");
    assert!(
        !report.gap_kinds().contains(&"unreadable_file"),
        "{:?}",
        Vec::from_iter(report.processes.iter().map(|it| &it.gaps))
    );
}

#[test]
fn a_program_in_another_mount_namespace_is_named_although_it_ended_before_it_was_seen() {
    let sandbox = need!(Sandbox::new());
    sandbox.program("any_allocator");
    let mut shell = shell_with_disk(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    daemon.signal(Signal::SIGSTOP);
    assert_eq!(shell.order("cp any_allocator disk && disk/any_allocator"), "0");
    daemon.signal(Signal::SIGCONT);
    assert_eq!(daemon.snapshot().stacks("by_malloc")[0].functions()[..2], ["by_malloc", "work"]);
}

#[test]
fn a_loop_that_runs_and_deletes_programs_does_not_fill_its_disk() {
    let sandbox = need!(Sandbox::new());
    sandbox.program("any_allocator");
    sandbox.build("any_allocator.c", "static", &["-static"]);
    let mut shell = shell_with_disk(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    for program in ["any_allocator", "static"] {
        assert_eq!(shell.order(&format!("head -c 2000000 /dev/urandom >> {program}")), "0");
        let round = format!("cp {program} disk/it && disk/it && rm disk/it || exit");
        assert_eq!(shell.order(&format!("(for n in $(seq 100); do {round}; done)")), "0", "{program}");
    }
    wait_until("every copy is closed", || daemon.descriptors("disk/it") == 0);
}

#[test]
fn a_program_that_has_ended_loses_its_probes_and_its_lease_and_can_be_overwritten() {
    let sandbox = need!(Sandbox::new());
    sandbox.build("any_allocator.c", "static", &["-static"]);
    succeed(sandbox.command("tar").args(["cf", "static.tar", "static"]));
    let mut shell = shell(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    let events = daemon.descriptors("perf_event");
    // A tree has room for 32 files' probes at once.
    for round in 0..36 {
        let name = if round == 0 { "static".into() } else { format!("static-{round}") };
        assert_eq!(
            shell
                .order(&format!("cp -n static {name}; mkfifo go; ./{name} wait <go >out & exec 4>go; rm go")),
            "0"
        );
        wait_until("it is ready", || fs::read(sandbox.path("out")).is_ok_and(|it| it == b"ready\n"));
        // This returns once the probes are on.
        daemon.snapshot();
        assert_eq!(shell.order("echo >&4; wait $! && rm -f out static-*"), "0");
    }
    wait_until("all is let go", || {
        (daemon.descriptors("/static"), daemon.descriptors("perf_event")) == (0, events)
    });
    // It opens the file without waiting, which a lease makes fail.
    assert_eq!(shell.order("tar --overwrite -xf static.tar"), "0");
    assert_eq!(daemon.snapshot().by("by_malloc").allocated_count, 36 * 10);
}

#[test]
fn an_unloaded_library_is_closed_and_opened_again_when_it_comes_back() {
    let sandbox = need!(Sandbox::new());
    let library =
        sandbox.build("plugin.c", "plugin.so", &["-shared", "-fPIC", "-DNAME=plugged", "-DFRAME=64"]);
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    for round in 1..=2 {
        target.order(&format!("load {library}"));
        wait_until("it is open", || daemon.descriptors("plugin.so") > 0);
        target.order("unload");
        wait_until("it is closed", || daemon.descriptors("plugin.so") == 0);
        let report = daemon.snapshot();
        assert_eq!((report.stacks("plugged").len(), report.by("plugged").live_count), (1, round));
        assert_eq!(report.gap_kinds(), ["attached_late"]);
    }
}

#[test]
fn a_tree_that_loads_many_files_leaves_descriptors_for_another() {
    let sandbox = need!(Sandbox::new());
    let library =
        sandbox.build("plugin.c", "plugin.so", &["-shared", "-fPIC", "-DNAME=plugged", "-DFRAME=64"]);
    let mut greedy = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    let mut modest = shell(&sandbox);
    sandbox.program("any_allocator");
    // Each CPU's ring takes one.
    let limit = 400 + 2 * aya::util::online_cpus().unwrap().len();
    let mut limited = sandbox.command("prlimit");
    limited.args([
        &format!("--nofile={limit}"),
        env!("CARGO_BIN_EXE_memtraced"),
        "--follow-pid",
        &greedy.pid,
    ]);
    let daemon = Daemon::spawn(&sandbox, limited.stderr(std::process::Stdio::null()));
    for copy in 0..limit {
        fs::copy(&library, format!("{library}.{copy}")).unwrap();
        greedy.order(&format!("load {library}.{copy}"));
    }
    succeed(&mut sandbox.ctl(&["follow", &modest.pid]));
    assert_eq!(modest.order("./any_allocator"), "0");

    let report = daemon.snapshot();
    let last = report.processes.last().unwrap();
    assert!(last.by("by_malloc").allocated_count == 10 && last.gaps.is_empty(), "{last:?}");
    assert!(report.processes[0].gaps.iter().any(|gap| gap.kind == "unreadable_file"));
}
