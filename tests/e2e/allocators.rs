//! Allocators other than glibc's, and programs that are out of the ordinary.

use std::{fs, path::PathBuf};

use crate::support::{Daemon, Report, Sandbox, Server, library, repository, skip, succeed, tool};

fn with_musl(sandbox: &Sandbox, name: &str, flags: &[&str]) -> Option<String> {
    let source = repository().join("tests/programs/any_allocator.c");
    succeed(sandbox.command(tool("musl-gcc")?).args(["-O2", "-g", "-o", name]).arg(source).args(flags));
    Some(format!("./{name}"))
}

/// jemalloc as Rust's crates build it.
fn with_a_prefix(sandbox: &Sandbox) -> Option<String> {
    let names = "malloc calloc realloc free aligned_alloc posix_memalign memalign valloc mallocx rallocx xallocx dallocx sdallocx";
    let renames = names.split(' ').map(|name| format!("--redefine-sym={name}=_rjem_{name}"));
    succeed(
        sandbox
            .command("objcopy")
            .args(renames)
            .args([&library(sandbox, "libjemalloc_pic.a")?, "prefixed.a"]),
    );
    let archive = sandbox.path("prefixed.a");
    Some(sandbox.build(
        "any_allocator.c",
        "prefixed",
        &["-DJEMALLOC", "-DPREFIX=_rjem_", archive.to_str()?, "-lm"],
    ))
}

fn books_are_exact(report: &Report, allocator: &str) {
    let heap = report.processes.last().unwrap().heap();
    let figures = |function| {
        let it = report.by(function);
        (it.allocated_count, it.allocated_bytes, it.live_count, it.live_bytes)
    };
    for (function, size) in [
        ("by_malloc", 101),
        ("by_calloc", 102),
        ("by_aligned_alloc", 128),
        ("by_large", 5 << 20),
        ("by_realloc", 70_000),
        ("by_posix_memalign", 105),
    ] {
        assert_eq!(figures(function), (10, 10 * size, 6, 6 * size), "{function} with {allocator}");
    }
    assert_eq!(figures("before_growing"), (10, 100, 0, 0), "{allocator}");
    assert_eq!(figures("by_own_names"), (8, 2 * 5790, 2, 600), "{allocator}");
    assert_eq!((report.by("failing").failed_count, heap.counters.failed_count), (4, 4), "{allocator}");
}

#[test]
fn the_same_work_has_the_same_books_on_every_allocator() {
    let sandbox = need!(Sandbox::new());
    let build = |name: &str, flags: &[&str]| vec![sandbox.build("any_allocator.c", name, flags)];
    let plain = build("plain", &[]).remove(0);
    let preloaded =
        |name| Some(vec!["env".into(), format!("LD_PRELOAD={}", library(&sandbox, name)?), plain.clone()]);
    let table = [
        ("glibc", vec![plain.clone()]),
        ("jemalloc, preloaded", need!(preloaded("libjemalloc.so.2"))),
        ("tcmalloc, preloaded", need!(preloaded("libtcmalloc_minimal.so.4"))),
        ("mimalloc, preloaded", need!(preloaded("libmimalloc.so.2"))),
        ("jemalloc, shared", build("je", &["-DJEMALLOC", "-ljemalloc"])),
        ("tcmalloc, shared", build("tc", &["-DTCMALLOC", "-ltcmalloc_minimal"])),
        ("mimalloc, shared", build("mi", &["-DMIMALLOC", "-lmimalloc"])),
        (
            "jemalloc, static at a fixed address",
            build("je static", &["-DJEMALLOC", "-no-pie", "-l:libjemalloc.a", "-lm"]),
        ),
        (
            "tcmalloc, static",
            build("tc static", &["-DTCMALLOC", "-l:libtcmalloc_minimal.a", "-lstdc++", "-lm"]),
        ),
        ("jemalloc, with a prefix", vec![need!(with_a_prefix(&sandbox))]),
        ("musl, shared", vec![need!(with_musl(&sandbox, "musl", &[]))]),
        ("musl, static", vec![need!(with_musl(&sandbox, "musl static", &["-static"]))]),
    ];
    for (allocator, command) in &table {
        let command: Vec<_> = command.iter().map(String::as_str).collect();
        let ways: &[&[&str]] =
            if allocator.ends_with("shared") { &[&[], &["--safe-returns"]] } else { &[&[]] };
        for options in ways {
            succeed(&mut sandbox.traced(options, &command));
            let report = sandbox.report();
            let allocator = format!("{allocator} {options:?}");
            // Debian's musl has no unwind information, so its returns can't be found, and stacks end inside it.
            if allocator.starts_with("musl") && !options.is_empty() {
                assert!(report.gap_kinds().contains(&"allocator_not_probed"));
                continue;
            }
            let mut gaps = report.gap_kinds();
            gaps.retain(|kind| *kind != "truncated_stacks" || !allocator.starts_with("musl"));
            assert_eq!(
                (gaps, report.lost_events),
                (vec![], 0),
                "{allocator}: {:?}",
                report.processes.last().unwrap().gaps
            );
            books_are_exact(&report, &allocator);
        }
    }
}

#[test]
fn every_form_of_new_is_counted_once_and_one_that_throws_is_caught() {
    let sandbox = need!(Sandbox::new());
    // Debian builds mimalloc as C, and then it aborts where the others throw.
    for (flag, ending) in
        [("-lc", "throw"), ("-ljemalloc", "throw"), ("-ltcmalloc_minimal", "throw"), ("-lmimalloc", "-")]
    {
        let report = sandbox
            .trace(&[&sandbox.build("operators.cpp", "operators", &["-Wl,--no-as-needed", flag]), ending]);
        let heap = report.processes[0].heap();
        let figures = |function| (heap.under(function).allocated_count, heap.under(function).live_bytes);
        assert_eq!(["by_new", "held_for_the_handler"].map(figures), [(9, 3_000_000), (3, 0)], "{flag}");
        assert_eq!(
            (heap.under("by_new").allocated_bytes, heap.under("asking").live_bytes),
            (3_000_534, 1500),
            "{flag}"
        );
        assert_eq!((heap.unknown_frees, report.gap_kinds()), (0, vec![]), "{flag}");
    }
}

#[test]
fn an_exec_into_another_allocator_is_picked_up_and_the_window_is_a_gap() {
    let sandbox = need!(Sandbox::new());
    need!(library(&sandbox, "libjemalloc.so"));
    let program = sandbox.build("any_allocator.c", "je", &["-DJEMALLOC", "-ljemalloc"]);
    let script = format!("echo ready; read line; exec {program} wait");
    let mut server = Server::spawn(sandbox.command("sh").args(["-c", &script]));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    assert_eq!(server.order(""), "ready");
    // This returns once the probes are on.
    daemon.snapshot();
    assert_eq!(server.order(""), "done");
    let report = daemon.snapshot();
    books_are_exact(&report, "jemalloc");
    let [gap] = &report.processes[1].gaps[..] else { panic!("{:?}", report.processes[1].gaps) };
    assert!(gap.kind == "probed_late" && gap.detail.contains("libjemalloc"), "{gap:?}");
}

#[test]
fn a_stripped_allocator_is_noticed_although_glibc_is_there_too() {
    let sandbox = need!(Sandbox::new());
    let program = need!(with_a_prefix(&sandbox));
    succeed(sandbox.command("strip").arg(&program));
    let report = sandbox.trace(&[&program]);
    let [gap] = &report.processes[0].gaps[..] else { panic!("{:?}", report.processes[0].gaps) };
    assert!(gap.kind == "allocator_not_probed" && gap.detail.contains("jemalloc linked in"), "{gap:?}");
}

#[test]
fn a_process_in_its_own_namespaces_with_its_own_libc_and_a_deleted_program() {
    let sandbox = need!(Sandbox::new());
    let root = sandbox.path("a root");
    fs::create_dir_all(root.join("lib")).unwrap();
    let program = sandbox.path(&need!(with_musl(&sandbox, "a root/the program", &[])));
    fs::copy("/lib/ld-musl-x86_64.so.1", root.join("lib/ld-musl-x86_64.so.1")).unwrap();
    let mut unshare = sandbox.command("unshare");
    unshare.args(["--mount", "--pid", "--fork", "--root"]).arg(&root).args(["/the program", "wait"]);
    let mut server = Server::spawn(&mut unshare);
    fs::remove_dir_all(&root).unwrap();
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    assert_eq!(server.order(""), "done");
    let report = daemon.snapshot();
    books_are_exact(&report, "musl");
    let module = report.stacks("by_malloc")[0].frames[0].module.clone().map(PathBuf::from);
    assert_eq!(module.unwrap().file_name(), program.file_name());
}

#[test]
fn a_32_bit_program_gets_a_gap_and_no_numbers() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.build("thirty_two.c", "old", &["-m32", "-nostdlib", "-static", "-fno-pic"]);
    if sandbox.command(&program).status().is_err() {
        need!(skip::<()>("this kernel runs no 32-bit programs"));
    }
    let process = sandbox.trace(&[&program]).processes.remove(0);
    assert!(process.domains.is_empty() && process.gaps[0].detail.contains("32-bit"), "{process:?}");
}

#[test]
fn generated_code_is_passed_by_frame_pointers_and_named_only_from_a_map_that_can_be_trusted() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.build("jit.c", "jit", &["-fno-omit-frame-pointer"]);
    // Each has a /tmp of its own, and is pid 1. The program is opened before that hides it.
    let one = "unshare --mount --pid --fork sh -c 'mount -t tmpfs none /tmp && exec /dev/fd/3 $0' $kind";
    let script = format!("for kind in first second fifo link foreign; do {one} 3<{program} || exit; done");
    let report = sandbox.trace(&["setarch", "-R", "sh", "-c", &script]);
    let with_code =
        report.processes.iter().filter(|process| !process.stacks("from_generated_code").is_empty());
    let found: Vec<_> = with_code
        .map(|process| {
            let [stack] = &process.stacks("from_generated_code")[..] else { panic!("{process:?}") };
            assert!(
                stack.by_frame_pointers && !stack.truncated && stack.functions()[2..4] == ["run", "main"],
                "{stack:?}"
            );
            (
                stack.functions()[1],
                process.gaps.iter().map(|gap| gap.detail.rsplit(": ").next().unwrap()).collect::<String>(),
            )
        })
        .collect();
    let expected = [
        ("JS:*first", ""),
        ("JS:*second", ""),
        ("?", "it is not a plain file"),
        ("?", "it is not a plain file"),
        ("?", "it belongs to another user"),
    ];
    assert_eq!(found, expected.map(|(name, refusal)| (name, refusal.to_owned())));
}

#[test]
fn a_probed_program_that_is_overwritten_in_place_runs_as_it_would() {
    let sandbox = need!(Sandbox::new());
    need!(library(&sandbox, "libjemalloc.a"));
    sandbox.build("any_allocator.c", "program", &["-DJEMALLOC", "-l:libjemalloc.a", "-lm"]);
    sandbox.program("intact");
    let obey = r#"echo ready; while read -r line; do eval "$line" >&2; echo $?; done"#;
    let mut shell = Server::spawn(sandbox.command("sh").args(["-c", obey]));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &shell.pid]);
    assert_eq!(shell.order("./program"), "0");
    // This returns once the probes are on.
    daemon.snapshot();
    assert_eq!(shell.order("exec 3<>program; sleep 2; cat intact >&3; exec 3>&-; ./program"), "0");

    // A running process has a gap for the time in which it had no probes.
    let jemalloc = need!(library(&sandbox, "libjemalloc.so.2"));
    sandbox.program("busy");
    assert_eq!(
        shell.order(&format!("cp {jemalloc} own.so; {{ sleep 4 | LD_PRELOAD=./own.so ./busy & }}; sleep 1")),
        "0"
    );
    daemon.snapshot();
    assert_eq!(shell.order(": >> own.so"), "0");
    let report = daemon.snapshot();
    let mut gaps = report.processes.iter().flat_map(|process| &process.gaps);
    assert!(gaps.any(|gap| gap.detail.contains("own.so was opened for writing")), "{report:?}");
    assert_eq!(shell.order("wait"), "0");
}

again_with_fast!(
    the_same_work_has_the_same_books_on_every_allocator,
    every_form_of_new_is_counted_once_and_one_that_throws_is_caught,
    a_stripped_allocator_is_noticed_although_glibc_is_there_too,
    generated_code_is_passed_by_frame_pointers_and_named_only_from_a_map_that_can_be_trusted,
);
