//! Rules that are not in `.eh_frame`, and code that is not where its file was mapped.

use super::{BLOCK, NAMES_ONLY, assert_whole, block, chain, package, process, trace_all, whole_chain};
use crate::support::{Daemon, Process, Sandbox, Server};

fn assert_unwound(process: &Process) {
    let stack = block(process);
    assert!(!stack.truncated && !stack.by_frame_pointers, "{:?}: {stack:#?}", process.command);
}

#[test]
fn rules_in_debug_frame_are_used_wherever_that_is() {
    let sandbox = need!(Sandbox::new());
    let script = r#"
        bare=-fno-asynchronous-unwind-tables
        chain inside $bare; chain packed $bare -gz; chain linked $bare; by_link linked linked.dbg
        chain by_id $bare; by_id by_id debug
        chain only_frames $bare; objcopy -R .debug_info only_frames"#;
    package(&sandbox, script);
    let names = ["inside", "packed", "linked", "by_id", "only_frames"];
    let report = trace_all(&sandbox, &["--debug-dir=debug"], &names);
    names[..4].iter().for_each(|name| assert_whole(&report, name));
    names.iter().for_each(|name| assert_unwound(process(&report, name)));
    assert_eq!(chain(process(&report, "only_frames")), NAMES_ONLY);
}

#[test]
fn a_program_that_moves_its_code_or_runs_from_memory_keeps_its_stacks() {
    let sandbox = need!(Sandbox::new());
    let script = r#"
        chain moved -DMOVED; chain moved_fixed -DMOVED -no-pie; chain by_loader; chain image
        printf '#!/bin/sh\nexec /lib64/ld-linux-x86-64.so.2 ./by_loader\n' > loader
        printf '#!/usr/bin/python3 -S\nimport os\nf = os.memfd_create("app")\nos.write(f, open("image", "rb").read())\n' > memory
        echo 'os.execve(f, ["./in_memory", "wait"], {})' >> memory
        printf '#!/bin/sh\n(echo; sleep 1) | ./memory\n' > from_memory
        chmod +x loader memory from_memory"#;
    package(&sandbox, script);
    let report = trace_all(&sandbox, &[], &["moved", "moved_fixed", "loader", "from_memory"]);
    for name in ["moved", "moved_fixed", "ld-linux-x86-64.so.2", "in_memory"] {
        assert_whole(&report, name);
        assert_unwound(process(&report, name));
    }
}

#[test]
fn code_that_was_moved_before_the_attach_is_walked_by_the_kernel_from_its_second_call() {
    let sandbox = need!(Sandbox::new());
    let mut target =
        Server::spawn(sandbox.command(sandbox.build("chain.c", "moved", &["-DMOVED"])).arg("wait"));
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    let mut copies_after = |calls| {
        (0..calls).for_each(|_| drop(target.order("")));
        daemon.snapshot();
        let status = crate::support::stdout(&mut sandbox.ctl(&["status", "--format=json"]));
        serde_json::from_str::<serde_json::Value>(&status).unwrap()["copied_stacks"].as_u64().unwrap()
    };
    assert_eq!(copies_after(3), copies_after(20));
    let report = daemon.snapshot();
    let process = &report.processes[0];
    assert_eq!((chain(process), block(process).counters.live_bytes), (whole_chain(), 23 * BLOCK));
    assert_unwound(process);
}

again_with_fast!(
    rules_in_debug_frame_are_used_wherever_that_is,
    a_program_that_moves_its_code_or_runs_from_memory_keeps_its_stacks,
);
