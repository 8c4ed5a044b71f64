//! An allocator is counted, or its process says that it is not.

use std::{fmt::Write, fs};

use nix::sys::signal::Signal;

use crate::support::{Daemon, Process, Sandbox, Server, shell, succeed, tool};

/// What a process reports once it has loaded tests/programs/bundled.c, built with `flags`, and called it twice.
fn with_library(sandbox: &Sandbox, flags: &[&str]) -> Process {
    let library = sandbox.build("bundled.c", "libown.so", &[&["-shared", "-fPIC"], flags].concat());
    let mut target = Server::spawn(&mut sandbox.command(sandbox.program("loader")));
    let daemon = Daemon::start(sandbox, &["--follow-pid", &target.pid]);
    target.order(&format!("load {library}"));
    // This returns once the probes are on.
    daemon.snapshot();
    target.order(&format!("load {library}"));
    daemon.snapshot().processes.remove(0)
}

fn kinds(process: &Process) -> Vec<&str> {
    process.gaps.iter().map(|gap| &*gap.kind).filter(|kind| *kind != "attached_late").collect()
}

#[test]
fn an_allocator_is_found_among_300_000_private_symbols() {
    let sandbox = need!(Sandbox::new());
    let mut source = String::from(".section .note.GNU-stack,\"\",@progbits\n.text\n");
    (0..300_000).for_each(|n| writeln!(source, "_ZN4many8function{n:07}Ev: ret").unwrap());
    fs::write(sandbox.path("many.s"), source).unwrap();
    let process = with_library(&sandbox, &[sandbox.path("many.s").to_str().unwrap()]);
    assert!(process.by("enter").live_bytes >= 64 << 20, "{process:?}");
    assert_eq!(kinds(&process), ["probed_late"]);
}

#[test]
fn an_allocator_that_nobody_knows_shows_in_a_note_with_its_module() {
    let sandbox = need!(Sandbox::new());
    let process = with_library(&sandbox, &["-DUNKNOWN"]);
    let [note] = &process.notes[..] else { panic!("{process:?}") };
    assert_eq!((&*note.kind, kinds(&process)), ("outside_heap", vec![]));
    assert!(note.detail.contains("libown.so first touched ~64.0 MiB"), "{note:?}");

    // As many pages in blocks of the heap are explained.
    succeed(&mut sandbox.traced(&[], &["sh", "-c", &format!("echo l | {}", sandbox.program("busy"))]));
    assert!(sandbox.report().processes.iter().flat_map(|it| &it.notes).all(|it| it.kind != "outside_heap"));
}

#[test]
fn a_process_that_moves_to_another_tree_keeps_its_gap() {
    let sandbox = need!(Sandbox::new());
    let library = sandbox.build("bundled.c", "libown.so", &["-shared", "-fPIC"]);
    let script = format!("{}; exit", sandbox.program("loader"));
    let mut target = Server::spawn(sandbox.command("sh").args(["-c", &script]));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    target.order(&format!("load {library}"));
    let loader = daemon.snapshot().processes[1].pid.to_string();
    succeed(&mut sandbox.ctl(&["follow", &loader, "--heap=sampled"]));
    assert_eq!(kinds(&daemon.snapshot().processes[1]), ["probed_late"]);
}

#[test]
fn an_inlined_mimalloc_is_a_gap() {
    let sandbox = need!(Sandbox::new());
    let process = with_library(&sandbox, &["-DINLINED"]);
    assert_eq!(kinds(&process), ["allocator_not_probed"]);
    assert!(process.gaps.iter().any(|gap| gap.detail.contains("mimalloc's fast paths are inlined")));
}

#[test]
fn duckdbs_inlined_jemalloc_has_its_large_blocks_counted_and_a_gap_for_the_rest() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("bundled/bin/python"));
    let script = "import duckdb, pathlib
with duckdb.connect() as db:
    db.execute('create table t as select range from range(10000000)')
    pathlib.Path('held').write_text(str(db.sql('select sum(memory_usage_bytes) from duckdb_memory()').fetchall()[0][0]))";
    let report = sandbox.trace(&[python.to_str().unwrap(), "-c", script]);
    let held: u64 = fs::read_to_string(sandbox.path("held")).unwrap().parse().unwrap();
    let blocks = report.processes[0].heap().under("duckdb::Allocator::AllocateData(unsigned long)");
    assert!(held > 80_000_000 && blocks.peak_bytes.abs_diff(held) < held / 10, "{blocks:?} for {held}");
    assert_eq!(blocks.live_bytes, 0);
    let gaps: Vec<_> = report.processes[0].gaps.iter().filter(|gap| gap.kind != "truncated_stacks").collect();
    assert!(
        matches!(gaps[..], [gap] if gap.kind == "allocator_not_probed" && gap.detail.contains("_duckdb")),
        "{gaps:?}"
    );
}

#[test]
fn a_program_that_is_gone_before_it_could_be_read_is_a_gap() {
    let sandbox = need!(Sandbox::new());
    sandbox.program("any_allocator");
    let mut shell = shell(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    daemon.signal(Signal::SIGSTOP);
    assert_eq!(shell.order("./any_allocator && rm any_allocator"), "0");
    daemon.signal(Signal::SIGCONT);
    let report = daemon.snapshot();
    let process = report.processes.iter().find(|it| it.command[0] == "./any_allocator").unwrap();
    assert!(
        process.gaps.iter().any(|gap| gap.detail.contains("any allocator in it is not counted")),
        "{process:?}"
    );
}

again_with_fast!(duckdbs_inlined_jemalloc_has_its_large_blocks_counted_and_a_gap_for_the_rest);

mod guest {
    use crate::support::{Daemon, Sandbox, Server, library, succeed};

    #[test]
    #[ignore = "needs a guest: cargo xtask vm"]
    fn one_image_is_counted_once_in_each_of_its_mounts_and_overlays() {
        let sandbox = need!(Sandbox::in_guest());
        let program = sandbox.program("batches");
        let libc = need!(library(&sandbox, "libc.so.6"));
        let run = |script: &str| drop(succeed(sandbox.command("sh").args(["-ec", script])));
        run(&format!(
            "PATH=$PATH:/usr/sbin; mkdir lib empty a b over-1 over-2; cp {libc} lib
            mke2fs -q -t ext4 -d lib a.img 8M; cp a.img b.img
            for it in a b; do mount -o loop,ro $it.img $it; done
            for it in over-1 over-2; do mount -t overlay -o lowerdir=a:empty none $it; done"
        ));
        let start =
            |folder| Server::spawn(sandbox.command(&program).env("LD_LIBRARY_PATH", sandbox.path(folder)));
        let mut jobs = ["a", "b", "over-1", "over-2"].map(start);
        let options: Vec<_> = jobs.iter().flat_map(|job| ["--follow-pid", &job.pid]).collect();
        let daemon = Daemon::start(&sandbox, &options);
        jobs.iter_mut().for_each(|job| drop(job.order("a")));
        let report = daemon.snapshot();
        let counts: Vec<_> = report.processes.iter().map(|it| it.by("batch").allocated_count).collect();
        assert_eq!((counts, report.gap_kinds()), (vec![1000; 4], vec!["attached_late"]));
        // The overlays share the file of their layer, and its probes.
        assert_eq!(daemon.descriptors("/over-"), 0);
        drop((jobs, daemon));
        run("umount over-1 over-2 a b");
    }
}
