//! Whole stacks with no frame pointers, and their names.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{Daemon, IS_AARCH64, Report, Sandbox, Server, Stack, repository, stdout, succeed, tool};

/// The one stack of `leaf`. If the daemon's walk and the kernel's differed, there would be two.
fn only<'a>(report: &'a Report, leaf: &str) -> &'a Stack {
    let [stack] = report.stacks(leaf)[..] else { panic!("{leaf}: {:#?}", report.stacks(leaf)) };
    assert_eq!(stack.counters.allocated_count, 2, "{leaf}");
    stack
}

/// The program's own functions.
fn own(stack: &Stack) -> Vec<&str> {
    let is_own =
        |module: &str| !module.contains("/libc.so") && !module.contains("/ld-") && module != "[vdso]";
    let frames = stack.frames.iter().filter(|frame| frame.module.as_deref().is_some_and(is_own));
    frames.map(|frame| frame.function.as_deref().unwrap_or("?")).collect()
}

fn hard_stacks_are_whole(flags: &[&str]) {
    let sandbox = need!(Sandbox::new());
    let plugin = |name: &str, frame: u32| {
        let defines = [format!("-DNAME={name}"), format!("-DFRAME={frame}")];
        sandbox.build("plugin.c", &format!("{name}.so"), &["-shared", "-fPIC", &defines[0], &defines[1]])
    };
    let command =
        [&*sandbox.build("stacks.c", "stacks", flags), &plugin("first", 200), &plugin("other", 900)];
    let addresses = stdout(&mut sandbox.traced(&[], &command));
    let report = sandbox.report();
    assert_eq!(addresses.lines().next(), addresses.lines().nth(1), "the plugins must share an address");

    for (leaf, callers) in [
        ("deep_leaf", &["recurse"; 240][..]),
        ("large_leaf", &["large_frames"; 4]),
        ("odd_leaf", &["realigned", "variable_frame"]),
        ("handler_leaf", &["handler", "interrupted"]),
        ("altstack_leaf", &["handler", "interrupted"]),
    ] {
        let stack = only(&report, leaf);
        assert_eq!(own(stack), [&[leaf], callers, &["everything", "main", "_start"]].concat());
        assert!(!stack.truncated, "{stack:?}");
    }
    for name in ["first", "other"] {
        assert_eq!(own(only(&report, name)), [name, "enter", "load", "everything", "main", "_start"]);
    }
    assert_eq!(report.by("constructor").allocated_count, 4);
    assert!(report.stacks("constructor").iter().all(|stack| own(stack).ends_with(&[
        "everything",
        "main",
        "_start"
    ])));
    let in_thread = only(&report, "thread_leaf");
    assert_eq!((own(in_thread), in_thread.truncated), (vec!["thread_leaf", "thread_main"], false));

    assert_eq!(report.by("timer_leaf").allocated_count, 200);
    for stack in report.stacks("timer_leaf") {
        assert!(!stack.truncated && own(stack).ends_with(&["spin", "main", "_start"]), "{stack:#?}");
    }

    let too_deep = only(&report, "too_deep_leaf");
    assert_eq!(
        (too_deep.frames.len(), too_deep.truncation.as_deref()),
        (256, Some("it has more than 256 native frames"))
    );
    let bare = only(&report, "bare_leaf");
    let keeps_frame_pointers = flags.contains(&"-fno-omit-frame-pointer");
    let expected = ["bare_leaf", "without_unwind_info", "main"];
    assert_eq!(
        own(bare)[..2 + usize::from(keeps_frame_pointers)],
        expected[..2 + usize::from(keeps_frame_pointers)]
    );
    // On aarch64, code without frame pointers seldom needs their register, so it still holds the C library's.
    assert!(
        bare.truncated != (keeps_frame_pointers || IS_AARCH64) && (bare.truncated || bare.by_frame_pointers),
        "{bare:?}"
    );
    let gaps: Vec<_> = report.processes[0].gaps.iter().map(|gap| &*gap.kind).collect();
    assert_eq!(gaps, vec!["truncated_stacks"; 1 + usize::from(bare.truncated)]);
}

#[test]
fn hard_stacks_are_whole_with_no_frame_pointers() {
    hard_stacks_are_whole(&[]);
}

#[test]
fn hard_stacks_are_whole_with_frame_pointers_at_a_fixed_address() {
    let protection = if IS_AARCH64 { "-mbranch-protection=standard" } else { "-fcf-protection" };
    hard_stacks_are_whole(&["-fno-omit-frame-pointer", "-no-pie", protection]);
}

#[test]
fn a_handler_that_interrupts_the_allocator_is_counted_with_its_whole_stack() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("reentrant")]);
    let stacks = report.stacks("on_fault");
    assert!(stacks.iter().all(|stack| own(stack) == ["on_fault", "outer", "main", "_start"]), "{stacks:#?}");
    assert_eq!((report.by("on_fault").allocated_count, report.by("outer").allocated_count), (2, 2));
}

#[test]
fn every_executable_segment_of_a_program_is_known() {
    let sandbox = need!(Sandbox::new());
    let flags = ["-no-pie", "-Wl,--section-start=middle=0x2000000,--section-start=last=0x4000000"];
    let report = sandbox.trace(&[&sandbox.build("segments.c", "segments", &flags)]);
    assert_eq!(own(report.stacks("f")[0]), ["f", "Si", "main", "_start"]);
}

fn basket(report: &Report) -> &Stack {
    report.processes[0].heap().stacks.iter().find(|stack| stack.counters.live_bytes == 400).unwrap()
}

/// Checks the names, lines and inlining of the allocation in names.cpp.
fn assert_named(report: &Report) {
    let source = fs::read_to_string(repository().join("tests/programs/names.cpp")).unwrap();
    let line = |mark| {
        source.lines().position(|line| line.ends_with(&format!("line: {mark}"))).map(|at| at as u32 + 1)
    };
    let ours = basket(report)
        .frames
        .iter()
        .filter(|frame| frame.file.as_ref().is_some_and(|it| it.ends_with("names.cpp")));
    let found: Vec<_> =
        ours.map(|frame| (frame.function.as_deref().unwrap(), frame.line, frame.inlined)).collect();
    let expected = [
        ("shop::Basket<int>::make()", line("make"), true),
        ("shop::Basket<int>::fill()", line("fill"), false),
        ("main", line("main"), false),
    ];
    assert_eq!(found, expected);
    assert!(basket(report).functions()[0].starts_with("operator new"));
    assert_eq!(report.gap_kinds(), [""; 0]);
}

#[test]
fn names_survive_the_process_and_its_binary() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.build("names.cpp", "my program", &[]);
    let report = sandbox.trace(&[&program, &program]);
    assert!(!sandbox.path("my program").exists());
    assert_named(&report);
    assert!(basket(&report).frames.iter().any(|frame| frame.module.as_ref() == Some(&program)));
}

#[test]
fn separate_debug_files_are_found_by_link_and_by_build_id() {
    let sandbox = need!(Sandbox::new());
    let objcopy = need!(tool("objcopy"));
    let objcopy = |arguments: &[&str]| succeed(sandbox.command(&objcopy).args(arguments));
    let linked = sandbox.build("names.cpp", "linked", &["-Wl,--build-id=none"]);
    objcopy(&["--only-keep-debug", "linked", "linked.debug"]);
    objcopy(&["--strip-all", "--add-gnu-debuglink=linked.debug", "linked"]);
    assert_named(&sandbox.trace(&[&linked, &linked]));

    let by_id = sandbox.build("names.cpp", "by-id", &["-Wl,--build-id=0xab0123456789abcdef"]);
    fs::create_dir_all(sandbox.path("debug/.build-id/ab")).unwrap();
    objcopy(&[
        "--only-keep-debug",
        "--compress-debug-sections",
        "by-id",
        "debug/.build-id/ab/0123456789abcdef.debug",
    ]);
    objcopy(&["--strip-all", "by-id"]);
    succeed(&mut sandbox.traced(&["--debug-dir=debug"], &[&by_id]));
    assert_named(&sandbox.report());
}

#[test]
fn a_frame_with_no_name_has_an_offset_that_addr2line_understands() {
    let sandbox = need!(Sandbox::new());
    let objcopy = need!(tool("objcopy"));
    let addr2line = need!(tool("addr2line"));
    sandbox.build("names.cpp", "full", &["-no-pie"]);
    // A debug file of another build must not be believed.
    succeed(sandbox.command(objcopy).args(["--strip-all", "--add-gnu-debuglink=full", "full", "stripped"]));
    fs::rename(sandbox.path("full"), sandbox.path("original")).unwrap();
    sandbox.build("family.c", "full", &["-no-pie"]);

    let report = sandbox.trace(&["./stripped"]);
    let frame = basket(&report)
        .frames
        .iter()
        .find(|frame| frame.module.as_ref().unwrap().ends_with("/stripped"))
        .unwrap();
    assert_eq!((&frame.function, &frame.file), (&None, &None));
    let offset = format!("{:#x}", frame.offset.unwrap());
    assert!(
        stdout(sandbox.command(addr2line).args(["-fC", "-e", "original", &offset]))
            .starts_with("shop::Basket<int>::make")
    );
    assert!(stdout(&mut sandbox.ctl(&["report", "out.memtrace"])).contains(&format!("stripped+{offset}")));
}

#[test]
fn a_binary_that_was_overwritten_gives_a_gap_and_no_wrong_names() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("children");
    let other = sandbox.program("family");
    // With the same size and time, as two reproducible builds can have.
    succeed(sandbox.command("sh").args(["-c", "truncate -s 1M children family; touch -r children family"]));
    let report =
        sandbox.trace(&["sh", "-c", &format!("{program} leaf 0; sleep 0.3; cp -p {other} {program}")]);
    let process = report.processes.iter().find(|process| process.command[0] == program).unwrap();
    assert_eq!((&*process.gaps[0].kind, process.by("?").live_bytes), ("unreadable_file", 10_000));
}

#[test]
fn a_busy_new_call_site_has_whole_stacks_while_the_daemon_is_held_up() {
    let sandbox = need!(Sandbox::new());
    // The environment lies above the first thread's frames, and is no part of what has to be copied.
    let mut target =
        Server::spawn(sandbox.command(sandbox.program("batches")).env("LARGE", "x".repeat(100_000)));
    let daemon = Daemon::start(&sandbox, &["--ring-size=4m", "--follow-pid", &target.pid]);
    daemon.signal(Signal::SIGSTOP);
    target.order("a");
    daemon.signal(Signal::SIGCONT);
    let report = daemon.snapshot();
    assert_eq!((report.by("batch").live_count, report.gap_kinds()), (1000, vec!["attached_late"]));
}

#[test]
fn a_launched_program_has_whole_stacks_although_the_daemon_never_runs_meanwhile() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("batches");
    // The ring has room for these 5,000 calls, and not for copies of their stacks.
    let script = "kill -STOP $PPID; echo aaaaa | $0; kill -CONT $PPID";
    succeed(&mut sandbox.traced(&["--ring-size=1m"], &["sh", "-c", script, &program]));
    let report = sandbox.report();
    let process = report.processes.iter().find(|process| process.command[0] == program).unwrap();
    assert!(process.by("batch").live_count == 5000 && process.gaps.is_empty(), "{:?}", process.gaps);
}

again_with_fast!(
    hard_stacks_are_whole_with_no_frame_pointers,
    hard_stacks_are_whole_with_frame_pointers_at_a_fixed_address,
    a_handler_that_interrupts_the_allocator_is_counted_with_its_whole_stack,
    every_executable_segment_of_a_program_is_known,
    names_survive_the_process_and_its_binary,
    a_binary_that_was_overwritten_gives_a_gap_and_no_wrong_names,
);
