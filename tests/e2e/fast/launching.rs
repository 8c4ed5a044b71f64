//! The two ways to ask for the recorder, and what they do to the command's surroundings.

use std::collections::BTreeSet;

use super::{assert_source, callers};
use crate::support::{Daemon, Sandbox, library, stdout, succeed, text};

#[test]
fn with_no_command_it_is_a_usage_error_that_says_why() {
    let sandbox = need!(Sandbox::new());
    for options in [&["--fast"][..], &["--python-objects"], &["--fast", "--follow-pid=4194305"]] {
        let output = sandbox.memtraced().args(options).output().unwrap();
        let message = text(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{options:?}: {message}");
        assert!(message.contains(options[0]) && message.contains("command"), "{options:?}: {message}");
    }
}

#[test]
fn that_error_names_the_line_of_a_configuration() {
    let sandbox = need!(Sandbox::new());
    std::fs::write(sandbox.path("fast.toml"), "heap = 'exact'\nfast = true\n").unwrap();
    let output = sandbox.memtraced().arg("--config=fast.toml").output().unwrap();
    let message = text(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(message.contains("fast.toml, line 2: --fast needs a command"), "{message}");
}

#[test]
fn the_source_is_the_probes_without_the_flag_and_null_with_the_heap_off() {
    let plain = need!(Sandbox::new());
    let command = [&*plain.program("children"), "fork", "1"];
    plain.trace(&command).processes.iter().for_each(|process| assert_source(process, "probes"));
    for sandbox in [&plain, &need!(Sandbox::fast())] {
        succeed(&mut sandbox.traced(&["--heap=off"], &command));
        assert_eq!(sandbox.report().sources(), ["null"; 2]);
    }
}

#[test]
fn the_command_gets_no_descriptor_and_keeps_its_own_variables() {
    let sandbox = need!(Sandbox::fast());
    let own = need!(library(&sandbox, "libm.so.6"));
    let command =
        ["sh", "-c", "ls /proc/$$/fd; grep -E '^(Sig(Blk|Ign|Cgt)|Threads)' /proc/self/status; env"];
    let untraced = stdout(sandbox.command(command[0]).args(&command[1..]).env("LD_PRELOAD", &own));
    let traced = stdout(sandbox.traced(&[], &command).env("LD_PRELOAD", &own));
    let [before, after] = [&untraced, &traced].map(|printed| printed.lines().collect::<BTreeSet<_>>());
    // ASAN_OPTIONS lets AddressSanitizer start behind another library.
    let names = ["LD_PRELOAD=", "MEMTRACE_RECORDER=", "ASAN_OPTIONS="];
    let mut changed = before.symmetric_difference(&after);
    assert_eq!(changed.find(|line| !names.iter().any(|name| line.starts_with(name))), None);

    let preloaded = after.iter().find_map(|line| line.strip_prefix("LD_PRELOAD=")).unwrap();
    let [first, second] = preloaded.split([':', ' ']).collect::<Vec<_>>()[..] else { panic!("{preloaded}") };
    assert!(
        first.starts_with("/var/cache/memtrace/") && first.ends_with("/libmemtrace_recorder.so"),
        "{first}"
    );
    assert_eq!(second, own);
}

#[test]
fn any_user_can_run_a_command_with_it_and_others_are_left_to_the_probes() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("children");
    let _daemon = Daemon::start(&sandbox, &[]);
    for (options, source) in [(&["--fast"][..], "recorder"), (&[], "probes")] {
        let command = ["--output=out.memtrace", "--", &program, "fork-exec", "3"];
        succeed(&mut sandbox.as_nobody(&sandbox.ctl(&[&["run"], options, &command].concat())));
        let report = sandbox.report();
        let children = callers(&report, "marked");
        let counts: Vec<_> = children.iter().map(|child| child.by("marked").allocated_count).collect();
        assert_eq!((counts, report.gap_kinds()), (vec![10; 3], vec![]), "{options:?}");
        children.iter().for_each(|child| assert_source(child, source));
    }
}
