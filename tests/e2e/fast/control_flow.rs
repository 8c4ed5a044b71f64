//! Signals at any instruction, and code that is replaced. Exceptions, coroutines and handlers that interrupt the
//! allocator itself are among the tests that are shared with the probes.

use super::{assert_source, record};
use crate::support::{Report, Sandbox, stdout};

/// Runs tests/programs/interrupted.c, checks its handler's calls and its last ones, and returns its loop's count.
fn interrupted(sandbox: &Sandbox, way: &str) -> (Report, u64) {
    let printed = stdout(&mut sandbox.traced(&[], &[&sandbox.program("interrupted"), way]));
    let counts: Vec<u64> = printed.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let report = sandbox.report();
    assert_source(&report.processes[0], "recorder");
    let handler = report.by("in_handler");
    assert_eq!((report.lost_events, handler.allocated_count, handler.live_count), (0, counts[1], 0), "{way}");
    let [stack] = report.stacks("afterwards")[..] else { panic!("{:#?}", report.stacks("afterwards")) };
    assert_eq!((stack.counters.live_count, stack.functions()[1]), (1000, "main"), "{way}");
    (report, counts[0])
}

#[test]
fn a_handler_can_allocate_at_any_instruction_on_either_stack() {
    let sandbox = need!(Sandbox::fast());
    for way in ["plain", "altstack"] {
        let (report, pairs) = interrupted(&sandbox, way);
        let it = report.by("in_loop");
        assert_eq!((it.allocated_count, it.live_count), (pairs, 0), "{way}");
        assert_eq!(report.processes[0].heap().unknown_frees, 0, "{way}");
    }
}

#[test]
fn a_longjmp_out_of_the_recorder_costs_no_later_call() {
    let sandbox = need!(Sandbox::fast());
    let (report, pairs) = interrupted(&sandbox, "jump");
    // Each of the 300 jumps may leave a pair half done.
    let count = report.by("in_loop").allocated_count;
    assert!((pairs..=pairs + 300).contains(&count), "{count} for {pairs}");
}

#[test]
fn libraries_that_take_turns_at_one_address_keep_their_own_stacks() {
    let sandbox = need!(Sandbox::fast());
    let plugin = |name: &str, frame: u32| {
        let flags = ["-shared", "-fPIC", &format!("-DNAME={name}"), &format!("-DFRAME={frame}")];
        sandbox.build("plugin.c", &format!("{name}.so"), &flags)
    };
    let command = [&*sandbox.program("reloads"), &plugin("first", 200), &plugin("other", 900)];
    let report = record(&sandbox, &[], &command);
    for (name, size) in [("first", 200), ("other", 900)] {
        assert_eq!((report.by(name).live_count, report.by(name).live_bytes), (1000, 1000 * size), "{name}");
        for stack in report.stacks(name) {
            assert_eq!(stack.functions()[..3], [name, "enter", "main"]);
        }
    }
}
