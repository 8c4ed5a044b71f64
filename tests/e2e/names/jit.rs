//! Java and JavaScript: the report says how to get their names, and doing that gives them.

use super::{notes, run};
use crate::support::{Daemon, Process, Sandbox, Server, repository, stdout, succeed, tool};

/// The heap's live bytes in the stacks that have a function with this in its name.
fn live_under(process: &Process, name: &str) -> u64 {
    let stacks = process.heap().stacks.iter().filter(|it| it.functions().iter().any(|it| it.contains(name)));
    stacks.map(|it| it.counters.live_bytes).sum()
}

/// The perf map of a process of ours, which is deleted when this is dropped.
struct PerfMap(String);

impl Drop for PerfMap {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", self.0));
    }
}

#[test]
fn the_jcmd_command_in_the_note_names_the_method_that_leaks_inflaters() {
    let sandbox = need!(Sandbox::new());
    let java = need!(tool("java"));
    need!(tool("jcmd"));
    run(&sandbox, "javac -d . $P/Inflaters.java");
    // With -Xbatch, a method that has become hot is compiled before it is called again.
    let options =
        ["-XX:+PreserveFramePointer", "-Xbatch", "-XX:TieredStopAtLevel=1", "-cp", ".", "Inflaters"];
    let mut target = Server::spawn(sandbox.command(java).args(options));
    let _map = PerfMap(target.pid.clone());
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    target.order("");

    let before = daemon.snapshot();
    let note = notes(&before.processes[0], "unnamed_jit");
    assert_eq!(live_under(&before.processes[0], "openArchive"), 0);
    assert!(stdout(&mut sandbox.ctl(&["snapshot"])).contains(&note), "{note}");
    let command = note.split('`').nth(1).unwrap_or_else(|| panic!("{note}"));
    assert_eq!(command, format!("jcmd {} Compiler.perfmap", target.pid));
    run(&sandbox, command);

    let after = daemon.snapshot();
    let process = &after.processes[0];
    // zlib's state alone has about 7 KB.
    assert!(live_under(process, "Inflaters.openArchive()") > 200 * 7000, "{:#?}", process.heap());
    assert_eq!(notes(process, "unnamed_jit"), "");
}

#[test]
fn the_flags_in_the_note_name_the_function_that_keeps_buffers() {
    let sandbox = need!(Sandbox::new());
    let node = need!(tool("node"));
    // In the repository it would be taken for a module.
    std::fs::copy(repository().join("tests/programs/buffers.js"), sandbox.path("buffers.js")).unwrap();
    let trace = |flags: &[&str]| {
        succeed(&mut sandbox.traced(&[], &[&[node.to_str().unwrap()], flags, &["buffers.js"]].concat()));
        let process = sandbox.report().processes.remove(0);
        drop(PerfMap(process.pid.to_string()));
        process
    };
    let at_peak = |process: &Process| {
        let stacks = process.heap().stacks.iter();
        let own = stacks.filter(|it| it.functions().iter().any(|it| it.contains("receiveUpload")));
        own.map(|it| it.counters.peak_bytes).sum::<u64>()
    };
    let before = trace(&[]);
    let note = notes(&before, "unnamed_jit");
    let flags = Vec::from_iter(note.trim_end_matches('.').split(' ').filter(|word| word.starts_with("--")));
    assert!(flags.contains(&"--perf-basic-prof") && at_peak(&before) == 0, "{note}");

    let after = trace(&flags);
    assert!(at_peak(&after) >= 200 * 100_000, "{:#?}", after.heap());
    assert_eq!(notes(&after, "unnamed_jit"), "");
}
