//! The first screen: findings, the user's own lines, and what is left out.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
    time::Duration,
};

use crate::support::{Daemon, Report, Sandbox, refused, repository, stdout, succeed, text};

const PYTHON: &str = "/usr/bin/python3";

fn source(name: &str) -> String {
    repository().join("tests/programs").join(name).to_str().unwrap().into()
}

/// Text with its lines joined, since findings are wrapped.
fn unwrapped(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[test]
fn every_report_opens_with_the_spike_that_set_the_peak() {
    let sandbox = need!(Sandbox::new());
    let output = succeed(&mut sandbox.traced(&["--fast"], &[PYTHON, &source("shapes.py"), "spike", "4"]));
    let report = sandbox.report();
    let [spike] = &report.findings[..] else { panic!("{:#?}", report.findings) };
    assert_eq!((&*spike.kind, spike.processes[0].pid), ("spike", report.processes[0].pid));
    assert!(spike.bytes.abs_diff(80_000_000) < 1 << 20, "{spike:?}");
    assert_eq!(spike.own_function(), Some("hold"));
    assert!(spike.text.contains("under enrich (shapes.py:"), "{spike:?}");

    let opening = format!("Findings 1. {}", spike.text);
    assert!(unwrapped(&text(&output.stderr)).starts_with(&opening), "{}", text(&output.stderr));
    for command in ["report", "leaks"] {
        let printed = stdout(&mut sandbox.ctl(&[command, "out.memtrace"]));
        assert!(unwrapped(printed.split_once('\n').unwrap().1).starts_with(&opening), "{printed}");
    }
    let printed = stdout(&mut sandbox.ctl(&["report", "out.memtrace"]));
    assert!(printed.contains("PEAK RSS") && printed.contains("by bytes at each process's peak"), "{printed}");
    let chosen = stdout(&mut sandbox.ctl(&["report", "out.memtrace", "--own=^enrich$", "--format=json"]));
    assert_eq!(Report::parse(&chosen).findings[0].own_function(), Some("enrich"));
    refused(&mut sandbox.ctl(&["report", "out.memtrace", "--own=no_such_package"]), 1, &["matches no frame"]);
}

#[test]
fn a_buffer_for_each_step_is_no_spike() {
    let sandbox = need!(Sandbox::new());
    let output = succeed(&mut sandbox.traced(&["--fast"], &[PYTHON, &source("shapes.py"), "steps", "3"]));
    assert!(text(&output.stderr).trim_start().starts_with("Nothing stands out"), "{}", text(&output.stderr));
}

#[test]
fn a_memory_error_names_its_request() {
    let sandbox = need!(Sandbox::new());
    let output = sandbox.traced(&[], &[PYTHON, &source("shapes.py"), "refused", "0"]).output().unwrap();
    assert!(text(&output.stderr).contains("MemoryError"));
    let found = sandbox.report().findings;
    assert_eq!((&*found[0].kind, found[0].own_function()), ("out_of_memory", Some("hold")));
}

#[test]
fn after_an_attach_with_the_heap_off_small_objects_are_blamed_on_their_container() {
    let sandbox = need!(Sandbox::new());
    let [mut leaking, mut caching] = ["leak", "cache"].map(|shape| {
        let mut python = sandbox.command(PYTHON);
        let mut child =
            python.args([&source("shapes.py"), shape, "120"]).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        child
    });
    let pids = [leaking.id(), caching.id()].map(|pid| format!("--follow-pid={pid}"));
    let daemon = Daemon::start(&sandbox, &["--heap=off", &pids[0], &pids[1]]);
    thread::sleep(Duration::from_secs(10));
    let found = daemon.snapshot().findings;
    let leaks = stdout(&mut sandbox.ctl(&["leaks"]));
    for child in [&mut leaking, &mut caching] {
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let [objects] = &found[..] else { panic!("{found:#?}") };
    assert_eq!((&*objects.kind, objects.own_function()), ("python_objects", Some("remember")));
    assert_eq!(Vec::from_iter(objects.processes.iter().map(|it| it.pid)), [leaking.id()]);
    assert!(!leaks.contains("iterencode") && !leaks.contains("search"), "{leaks}");
}

#[test]
fn containers_count_for_their_callers_in_cpp_and_rust_with_and_without_debug_information() {
    let sandbox = need!(Sandbox::new());
    let rustc = |name: &str, flags: &[&str]| {
        succeed(
            sandbox
                .command("rustc")
                .args(["--edition=2024", &source("containers.rs"), "-o", name])
                .args(flags),
        );
        sandbox.path(name).to_str().unwrap().to_owned()
    };
    let programs = [
        sandbox.build("containers.cpp", "cpp_lines", &["-O0"]),
        sandbox.build("containers.cpp", "cpp_symbols", &["-O0", "-g0"]),
        rustc("rust_lines", &["-g"]),
        rustc("rust_symbols", &["-Cstrip=debuginfo"]),
    ];
    for program in programs {
        sandbox.trace(&[&program]);
        for group in ["--group-by=line", "--group-by=own"] {
            let arguments = ["report", "out.memtrace", "--domain=heap", "--view=live", "--top=2", group];
            let printed = stdout(&mut sandbox.ctl(&arguments));
            let rows = Vec::from_iter(printed.lines().rev().take(2));
            assert!(
                rows[1].contains("add_order") && rows[0].contains("add_name"),
                "{program} {group}: {printed}"
            );
        }
    }
}

#[test]
fn wrappers_share_a_line_and_a_chosen_option_is_said_once() {
    let sandbox = need!(Sandbox::new());
    let script =
        format!("for n in 1 2 3 4 5 6; do /bin/true; done; {PYTHON} -c 'kept = b\"x\" * 90_000_000'");
    let summary = text(&succeed(&mut sandbox.traced(&["--heap=off"], &["sh", "-c", &script])).stderr);
    for printed in [summary, stdout(&mut sandbox.ctl(&["report", "out.memtrace"]))] {
        assert!(printed.contains("7 wrappers and small helpers (true ×6, sh)"), "{printed}");
        assert_eq!(printed.matches("--heap off").count(), 1, "{printed}");
        assert!(printed.lines().all(|line| !line.ends_with(" !")), "{printed}");
    }
    assert!(sandbox.report().processes.iter().filter(|it| it.command[0] == "/bin/true").count() == 6);
}
