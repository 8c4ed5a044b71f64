//! Names and unwind rules, from each place where toolchains and distributions put them.

mod builds;
mod debug_files;
mod debuginfod;
mod guest;
mod jit;
mod unwinding;

use std::fs;

use crate::support::{Frame, Process, Report, Sandbox, Stack, repository, succeed};

/// The size of the block that chain.c, chain.rs and scopes.cpp keep.
const BLOCK: u64 = 777_001;

/// Runs a script in the sandbox. `$P` is the folder of the test programs.
fn run(sandbox: &Sandbox, script: &str) {
    succeed(sandbox.command("sh").args(["-ec", script]).env("P", repository().join("tests/programs")));
}

/// Traces the programs of these names, one after the other. A daemon takes longer to start than they take to run.
fn trace_all(sandbox: &Sandbox, options: &[&str], names: &[&str]) -> Report {
    let script = Vec::from_iter(names.iter().map(|name| format!("./{name}"))).join("; ");
    succeed(&mut sandbox.traced(options, &["sh", "-ec", &script]));
    sandbox.report()
}

fn process<'a>(report: &'a Report, name: &str) -> &'a Process {
    let found = report.processes.iter().rfind(|it| it.command[0].ends_with(&format!("/{name}")));
    found.unwrap_or_else(|| panic!("{name} has not run"))
}

/// The one stack of the block.
fn block(process: &Process) -> &Stack {
    let stacks = process.heap().stacks.iter();
    let found =
        Vec::from_iter(stacks.filter(|it| it.counters.live_bytes > 0 && it.counters.live_bytes % BLOCK == 0));
    let [stack] = found[..] else { panic!("{:?}: {found:#?}", process.command) };
    stack
}

/// Its frames in the program, from the allocator's caller to the first frame that is outside.
fn own_frames(process: &Process) -> Vec<&Frame> {
    let frames = &block(process).frames;
    frames.iter().take_while(|it| it.module == frames[0].module).collect()
}

/// Those frames, as in `grab (inlined):20 < fill_cache:24`.
fn chain(process: &Process) -> String {
    let describe = |frame: &Frame| {
        let inlined = if frame.inlined { " (inlined)" } else { "" };
        let line = frame.line.map(|line| format!(":{line}")).unwrap_or_default();
        format!("{}{inlined}{line}", frame.function.as_deref().unwrap_or("?"))
    };
    Vec::from_iter(own_frames(process).into_iter().map(describe)).join(" < ")
}

/// What [`chain`] gives for chain.c with its debug information, and with its symbols alone.
fn whole_chain() -> String {
    let source = fs::read_to_string(repository().join("tests/programs/chain.c")).unwrap();
    let line = |name| source.lines().position(|it| it.ends_with(&format!("line: {name} */"))).unwrap() + 1;
    let [grab, fill_cache, serve, main] = ["grab", "fill_cache", "serve", "main"].map(line);
    format!("grab (inlined):{grab} < fill_cache:{fill_cache} < serve:{serve} < main:{main}")
}
const NAMES_ONLY: &str = "fill_cache < serve < main";
const NO_NAMES: &str = "? < ? < ?";

/// The text of its notes of this kind.
fn notes(process: &Process, kind: &str) -> String {
    Vec::from_iter(process.notes.iter().filter(|it| it.kind == kind).map(|it| &*it.detail)).join("\n")
}

fn assert_whole(report: &Report, name: &str) {
    let process = process(report, name);
    assert_eq!((chain(process), notes(process, "missing_symbols")), (whole_chain(), String::new()), "{name}");
}

/// Checks what a program's frames have, and that a note says why they have no more.
fn assert_lacking(report: &Report, name: &str, expected: &str, why: &str) {
    let process = process(report, name);
    let note = notes(process, "missing_symbols");
    assert_eq!(chain(process), expected, "{name}: {note}");
    assert!(note.contains(&format!("/{name} has no ")) && note.contains(why), "{name}: {note}");
}

/// Shell functions that split a program as Debian's and Fedora's tools do.
const PACKAGING: &str = r#"
    id_path() { readelf -n "$1" | sed -n 's|.*Build ID: \(..\)\(.*\)|.build-id/\1/\2.debug|p'; }
    by_id() { to="$2/$(id_path "$1")"; mkdir -p "${to%/*}"; objcopy --only-keep-debug --compress-debug-sections "$1" "$to"; strip "$1"; }
    by_link() { objcopy --only-keep-debug "$1" "$2"; objcopy --strip-all --add-gnu-debuglink="$2" "$1"; }
    chain() { name=$1; shift; cc -O2 -g -Wl,--build-id=0x$(echo "$name" | sha1sum | cut -c-40) "$P/chain.c" -o "$name" "$@"; }
"#;

/// Runs a script that has those functions. `chain NAME FLAG...` builds chain.c, with a build id of its own.
fn package(sandbox: &Sandbox, script: &str) {
    run(sandbox, &format!("{PACKAGING}\n{script}"));
}
