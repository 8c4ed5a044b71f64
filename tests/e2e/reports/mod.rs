//! memtracectl's reports, checked against the tools that read them and against planted leaks.

mod check;
mod comparing;
mod leaks;
mod terminal;
mod tools;
mod windows;

use serde_json::Value;

use crate::support::{Sandbox, stdout, succeed};

const HOSTILE: &str = "<b>\"a';b\n\x1b[2J\u{9b}\u{202e} 7";

fn json(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    serde_json::from_str(&stdout(sandbox.ctl(arguments).arg("--format=json"))).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The sum of a figure over the heaps of a report's processes.
fn heap_total(report: &Value, figure: &str) -> u64 {
    let domains = list(&report["processes"]).iter().flat_map(|process| list(&process["domains"]));
    domains.filter(|domain| domain["domain"] == "heap").map(|heap| heap[figure].as_u64().unwrap()).sum()
}

fn example(sandbox: &Sandbox, name: &str) -> String {
    sandbox.build(&format!("../../examples/{name}.c"), name, &["-O1"])
}

/// Traces a Python program whose function, file and argument are [`HOSTILE`], and which leaks for a few seconds.
fn trace_hostile(sandbox: &Sandbox, steps: u32) {
    let program = crate::support::repository().join("tests/programs/hostile_leak.py");
    succeed(
        &mut sandbox
            .traced(&[], &["/usr/bin/python3", program.to_str().unwrap(), &steps.to_string(), HOSTILE]),
    );
}

/// Whether the name is there, and none of it could act on a terminal or break a line.
fn is_tamed(output: &str) -> bool {
    let acts = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
    output.contains("[2J") && !output.contains(acts) && !output.contains("';b\n") && !output.contains("':b\n")
}

#[test]
fn hostile_names_stay_text_in_every_format() {
    let sandbox = need!(Sandbox::new());
    trace_hostile(&sandbox, 60);
    std::fs::copy(crate::support::repository().join("tests/formats/v1.memtrace"), sandbox.path("other"))
        .unwrap();
    let commands: [(&[&str], &[&str]); 5] = [
        (&["report", "out.memtrace", "--view=peak"], &["text", "json", "folded", "chrome"]),
        (&["report", "out.memtrace", "other", "--view=peak", "--group-by=module"], &["text", "folded"]),
        (&["diff", "other", "out.memtrace", "--view=peak"], &["text", "json", "folded"]),
        (&["leaks", "out.memtrace"], &["text", "json"]),
        (&["report", "out.memtrace", "--from=1s", "--view=peak"], &["text", "json", "folded"]),
    ];
    for (command, formats) in commands {
        for format in formats {
            let output = stdout(sandbox.ctl(command).args(["--format", format]));
            assert!(is_tamed(&output), "{command:?} {format}: {output}");
            assert!(*format != "folded" || !output.contains("';b"), "{output}");
        }
    }
    let leaks = json(&sandbox, &["leaks", "out.memtrace", "--frames=python"]);
    assert_eq!(leaks["leaks"][0]["frames"][0]["function"], HOSTILE);

    let mut top = terminal::Terminal::run(sandbox.ctl(&["top", "out.memtrace"]));
    top.wait_for(r"\u{1b}[2J\u{9b}\u{202e}");
    let (screen, _) = top.finish("\rq");
    assert!(!screen.contains("\n\x1b[2J") && !screen.contains(['\u{9b}', '\u{202e}']), "{screen:?}");
}

#[test]
fn a_slow_leak_ranks_above_a_cache_and_a_sawtooth() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&[], &[&example(&sandbox, "noisy_server"), "6"]));
    let found = json(&sandbox, &["leaks", "out.memtrace", "--domain=heap"]);
    let [leak] = list(&found["leaks"]) else { panic!("{found}") };
    assert_eq!(
        (&leak["frames"][0]["function"], &leak["live_bytes"]),
        (&"parse_headers".into(), &240_000.into())
    );
    // The program's pace depends on the machine's load.
    let minutes = (leak["to_ns"].as_f64().unwrap() - leak["from_ns"].as_f64().unwrap()) / 60e9;
    assert!(
        (0.4..2.5).contains(&(leak["bytes_per_minute"].as_f64().unwrap() * minutes / 240_000.0)),
        "{leak}"
    );
    let text = stdout(&mut sandbox.ctl(&[
        "report",
        "out.memtrace",
        "--domain=heap",
        "--group-by=function",
        "--top=1",
    ]));
    assert!(text.contains("load_template") && !text.contains("parse_headers"), "{text}");
}

#[test]
fn both_programs_have_completions_and_man_pages() {
    let sandbox = Sandbox::without_root();
    std::fs::write(sandbox.path("both"), stdout(&mut sandbox.ctl(&["completions", "bash"]))).unwrap();
    let complete = |words: &[&str]| {
        let script = r#". ./both; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); "_$1" "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        stdout(sandbox.command("bash").args(["-c", script, "bash"]).args(words))
    };
    assert_eq!(complete(&["memtracectl", "lea"]), "leaks\n");
    assert_eq!(complete(&["memtracectl", "report", "--format", "pp"]), "pprof\n");
    assert_eq!(complete(&["memtraced", "--ling"]), "--linger\n");
    assert!(stdout(&mut sandbox.ctl(&["completions", "zsh", "memtraced"])).starts_with("#compdef memtraced"));

    succeed(&mut sandbox.ctl(&["man", "man1"]));
    for (page, option) in
        [("memtraced", "linger"), ("memtracectl", "socket"), ("memtracectl-top", "interval")]
    {
        let page = std::fs::read_to_string(sandbox.path(&format!("man1/{page}.1"))).unwrap();
        assert!(page.contains(".SH OPTIONS") && page.contains(option), "{page}");
    }
}
