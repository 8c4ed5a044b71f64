//! Targets whose control flow or surroundings could trip a probe. Signal handlers and reloaded libraries are in
//! `stacks`, and set-uid programs in `tree`.

use crate::support::{Report, Sandbox, stdout, tool};

/// Traces the program with each kind of return probe, and checks that it prints what it does untraced.
fn behaves_the_same(source: &str, printed: &str, check: impl Fn(&Report)) {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.build(source, "target", &[]);
    assert_eq!(stdout(&mut sandbox.command(&program)), printed);
    for options in [&[][..], &["--safe-returns"]] {
        assert_eq!(stdout(&mut sandbox.traced(options, &[&program])), printed, "{options:?}");
        let report = sandbox.report();
        assert_eq!(report.lost_events, 0);
        check(&report);
    }
}

#[test]
fn exceptions_pass_through_operator_new() {
    behaves_the_same("throws.cpp", "100 refused, 100 thrown, 200 destroyed\n", |report| {
        let heap = report.processes[0].heap();
        assert_eq!((report.by("after_catch").live_bytes, heap.counters.failed_count), (20_000, 200));
        let held = heap.stacks.iter().filter(|stack| stack.functions().contains(&"too_much"));
        assert_eq!(held.map(|stack| stack.counters.live_count).sum::<u64>(), 0);
    });
}

#[test]
fn longjmp_out_of_the_allocator_costs_no_later_call() {
    behaves_the_same("jumps.c", "100 jumps\n", |report| {
        assert_eq!((report.by("after_jump").live_count, report.by("abandoned").allocated_count), (100, 0));
        assert!(report.stacks("after_jump").iter().all(|stack| stack.functions().contains(&"main")));
    });
}

#[test]
fn coroutines_each_have_their_own_stack() {
    behaves_the_same("coroutines.c", "done\n", |report| {
        let stacks = report.stacks("marked");
        let found: Vec<_> = stacks.iter().map(|it| (it.functions()[1], it.counters.live_bytes)).collect();
        assert_eq!(found, [("pong", 10_000), ("ping", 5000)]);
    });
}

#[test]
fn a_seccomp_filter_sees_no_system_call_of_ours() {
    behaves_the_same("filtered.c", "alive\n", |report| assert_eq!(report.by("marked").live_count, 100));
}

#[test]
fn a_program_under_gdb_stops_steps_and_is_counted() {
    let sandbox = need!(Sandbox::new());
    let gdb = need!(tool("gdb"));
    let program = sandbox.program("children");
    let mut command = vec![gdb.to_str().unwrap(), "-batch", "-nx", "-iex=set debug-file-directory /nowhere"];
    // The steps go over calls of malloc.
    command.extend(["-ex=break marked", "-ex=run", "-ex=next", "-ex=backtrace", "-ex=continue"]);
    let printed =
        stdout(&mut sandbox.traced(&[], &[&command[..], &["--args", &program, "leaf", "0"]].concat()));
    assert!(
        ["Breakpoint 1, marked", "main (", "exited normally"].iter().all(|it| printed.contains(it)),
        "{printed}"
    );
    assert_eq!(sandbox.report().by("marked").live_bytes, 10_000);
}

again_with_fast!(
    exceptions_pass_through_operator_new,
    longjmp_out_of_the_allocator_costs_no_later_call,
    coroutines_each_have_their_own_stack,
    a_seccomp_filter_sees_no_system_call_of_ours,
    a_program_under_gdb_stops_steps_and_is_counted,
);
