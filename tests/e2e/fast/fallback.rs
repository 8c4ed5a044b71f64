//! A process that can't have the recorder is counted by the probes, says so, and prints no loader error.

use std::{fs, os::unix::fs::chown};

use super::{assert_source, callers};
use crate::support::{NOBODY, Report, Sandbox, Server, library, repository, skip, stdout, succeed, tool};

/// Goes before a command, and keeps its errors apart from the daemon's summary.
const ERRORS_TO_A_FILE: [&str; 3] = ["sh", "-c", r#"exec "$0" "$@" 2>errors"#];

fn assert_no_errors(sandbox: &Sandbox) {
    assert_eq!(fs::read_to_string(sandbox.path("errors")).unwrap(), "");
}

fn trace_quietly(sandbox: &Sandbox, command: &[&str]) -> Report {
    let report = sandbox.trace(&[&ERRORS_TO_A_FILE, command].concat());
    assert_no_errors(sandbox);
    assert_source(&report.processes[0], "recorder");
    report
}

/// `command` must end in tests/programs/children.c.
fn is_counted_by(source: &str, sandbox: &Sandbox, command: &[&str]) {
    let report = trace_quietly(sandbox, &[command, &["leaf", "0"]].concat());
    let [process] = callers(&report, "marked")[..] else { panic!("{command:?}: {report:?}") };
    let it = process.by("marked");
    assert_eq!((it.allocated_count, it.live_bytes), (10, 10_000), "{command:?}");
    assert_source(process, source);
}

#[test]
fn a_static_program() {
    let sandbox = need!(Sandbox::fast());
    is_counted_by("probes", &sandbox, &[&sandbox.build("children.c", "static", &["-static"])]);
}

#[test]
fn a_program_on_musl() {
    let sandbox = need!(Sandbox::fast());
    let mut compiler = sandbox.command(need!(tool("musl-gcc")));
    succeed(compiler.args(["-O2", "-g", "-o", "musl"]).arg(repository().join("tests/programs/children.c")));
    is_counted_by("probes", &sandbox, &["./musl"]);
}

#[test]
fn a_program_with_its_own_malloc() {
    let sandbox = need!(Sandbox::fast());
    need!(library(&sandbox, "libjemalloc.a"));
    is_counted_by("probes", &sandbox, &[&sandbox.build("children.c", "own", &["-l:libjemalloc.a", "-lm"])]);
}

#[test]
fn an_environment_that_has_lost_either_variable() {
    let sandbox = need!(Sandbox::fast());
    let program = sandbox.program("children");
    is_counted_by("recorder", &sandbox, &["env", &program]);
    for option in ["-i", "--unset=LD_PRELOAD", "--unset=MEMTRACE_RECORDER"] {
        is_counted_by("probes", &sandbox, &["env", option, &program]);
    }
}

#[test]
fn a_mount_namespace_that_hides_the_library() {
    let sandbox = need!(Sandbox::fast());
    let script = r#"mount -t tmpfs none /var/cache && exec "$0" "$@""#;
    let command = ["unshare", "--mount", "sh", "-c", script, &sandbox.program("children")];
    is_counted_by("probes", &sandbox, &command);
}

#[test]
fn a_root_without_the_library() {
    let sandbox = need!(Sandbox::fast());
    sandbox.program("children");
    // The libraries are the host's own files, so that their probes are on already.
    let script = r#"for it in lib lib64 usr; do mkdir $it && mount --rbind -o ro /$it $it || exit; done
                    exec unshare --root=. /children "$@""#;
    is_counted_by("probes", &sandbox, &["unshare", "--mount", "sh", "-c", script, "sh"]);
}

#[test]
fn a_program_that_is_started_under_a_new_seccomp_filter() {
    let sandbox = need!(Sandbox::fast());
    is_counted_by("probes", &sandbox, &[&sandbox.program("confined"), "exec", &sandbox.program("children")]);
}

#[test]
fn a_set_uid_program() {
    let sandbox = need!(Sandbox::fast());
    let program = sandbox.program("batches");
    chown(&program, Some(NOBODY), None).unwrap();
    succeed(sandbox.command("chmod").args(["u+s", &program]));
    let mut traced = sandbox.traced(&[], &[&ERRORS_TO_A_FILE[..], &[&program]].concat());
    let mut target = Server::spawn(traced.stderr(std::process::Stdio::null()));
    // This returns once the probes are on again.
    stdout(&mut sandbox.ctl(&["snapshot"]));
    target.order("a");
    drop(target);
    assert_no_errors(&sandbox);
    let report = sandbox.report();
    assert_eq!((report.by("batch").allocated_count, report.gap_kinds()), (1000, vec!["probed_late"]));
    assert_source(callers(&report, "batch")[0], "probes");
}

#[test]
fn a_32_bit_program_runs_as_it_would() {
    let sandbox = need!(Sandbox::fast());
    let loader = need!(tool("/lib/ld-linux.so.2"));
    let linker = format!("-Wl,--dynamic-linker={}", loader.display());
    let program = sandbox.build("thirty_two.c", "old", &["-m32", "-nostdlib", "-fPIE", "-pie", &linker]);
    if sandbox.command(&program).status().is_err() {
        need!(skip::<()>("this kernel runs no 32-bit programs"));
    }
    let report = trace_quietly(&sandbox, &[&program]);
    assert!(report.processes[1].gaps[0].detail.contains("32-bit"), "{report:?}");
}

#[test]
fn a_program_with_address_sanitizer_runs_as_it_would() {
    let sandbox = need!(Sandbox::fast());
    need!(library(&sandbox, "libasan.so"));
    let program = sandbox.build("children.c", "checked", &["-fsanitize=address"]);
    // The program leaks on purpose, and the user's own options must still count.
    let mut traced = sandbox.traced(&[], &[&ERRORS_TO_A_FILE[..], &[&program, "fork", "2"]].concat());
    succeed(traced.env("ASAN_OPTIONS", "detect_leaks=0"));
    assert_no_errors(&sandbox);
    for process in &sandbox.report().processes[2..] {
        assert!(!process.gaps.is_empty() || process.by("marked").live_count == 10, "{process:?}");
    }
}

#[test]
fn a_sanitizer_still_sees_who_has_called_malloc() {
    let sandbox = need!(Sandbox::fast());
    need!(library(&sandbox, "libasan.so"));
    let program = sandbox.build("forgets.c", "checked", &["-fsanitize=address", "-fno-omit-frame-pointer"]);
    fs::write(sandbox.path("known"), "leak:known_leak\n").unwrap();
    succeed(sandbox.traced(&[], &[&program]).env("LSAN_OPTIONS", "suppressions=known"));
}

#[test]
fn glibcs_checking_allocator_stays_in_use() {
    let sandbox = need!(Sandbox::fast());
    need!(library(&sandbox, "libc_malloc_debug.so.0"));
    let mut traced = sandbox.traced(&[], &[&sandbox.program("forgets")]);
    let printed = stdout(traced.env("LD_PRELOAD", "libc_malloc_debug.so.0").env("MALLOC_CHECK_", "3"));
    assert_eq!(printed, "100\n".repeat(10));
}

#[test]
fn a_small_limit_on_the_address_space() {
    let sandbox = need!(Sandbox::fast());
    let script = r#"ulimit -v 1000000 && exec "$0" "$@""#;
    is_counted_by("probes", &sandbox, &["sh", "-c", script, &sandbox.program("children")]);
}
