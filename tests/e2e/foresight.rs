//! What a command will load is probed before it does, so that its first calls are counted and it has no gap.

use std::fs;

use crate::support::{Process, Report, Sandbox, library, succeed, tool};

fn assert_no_gaps(report: &Report, case: &str) {
    let gaps: Vec<_> = report.processes.iter().flat_map(|process| &process.gaps).collect();
    assert!(gaps.is_empty(), "{case}: {gaps:?}");
}

#[test]
fn a_libc_or_an_allocator_on_the_run_path_or_the_library_path() {
    let sandbox = need!(Sandbox::new());
    for (folder, name) in [("libc", "libc.so.6"), ("je", "libjemalloc.so.2")] {
        fs::create_dir(sandbox.path(folder)).unwrap();
        fs::copy(need!(library(&sandbox, name)), sandbox.path(folder).join(name)).unwrap();
    }
    // Only another library needs this jemalloc.
    let flags =
        ["-shared", "-fPIC", "-DNAME=any", "-DFRAME=8", "-Wl,--no-as-needed,-rpath,$ORIGIN/je", "-ljemalloc"];
    sandbox.build("plugin.c", "libmiddle.so", &flags);
    let middle = format!("-L{}", sandbox.path("").display());
    let build = |name, flags: &[&str]| sandbox.build("any_allocator.c", name, flags);
    let plain = build("plain", &[]);
    let runpath = build("runpath", &["-Wl,-rpath,$ORIGIN/libc"]);
    let rpath = build("rpath", &["-Wl,--disable-new-dtags,-rpath,$ORIGIN/libc"]);
    let indirect = build("indirect", &["-Wl,--no-as-needed,-rpath,$ORIGIN", &middle, "-lmiddle"]);
    for command in [&["env", "LD_LIBRARY_PATH=libc", &plain][..], &[&runpath], &[&rpath], &[&indirect]] {
        let report = sandbox.trace(command);
        assert_no_gaps(&report, command[0]);
        assert_eq!(report.by("by_malloc").allocated_count, 10, "{command:?}");
    }
}

#[test]
fn a_library_on_pythonpath_or_in_the_active_environment() {
    let sandbox = need!(Sandbox::new());
    for (variable, folder) in
        [("PYTHONPATH", "extra/package/libs"), ("VIRTUAL_ENV", "venv/lib/python3.11/site-packages/own.libs")]
    {
        fs::create_dir_all(sandbox.path(folder)).unwrap();
        let library =
            sandbox.build("bundled.c", &format!("{folder}/libown-1a2b.so.3"), &["-shared", "-fPIC"]);
        let script = format!("/usr/bin/python3 -c 'import ctypes; ctypes.CDLL(\"{library}\")'");
        let top = sandbox.path(folder.split('/').next().unwrap());
        succeed(sandbox.traced(&[], &["sh", "-c", &script]).env(variable, top));
        let report = sandbox.report();
        assert!(!report.gap_kinds().contains(&"probed_late"), "{variable}: {:?}", report.gap_kinds());
        assert_eq!(report.by("at_load").live_bytes, 1000, "{variable}");
    }
}

#[test]
fn pyarrows_allocators_are_probed_for_each_python_of_a_script() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("bundled/bin/python"));
    let job = "import time; time.sleep(2); import pyarrow, os; block = pyarrow.allocate_buffer(50_000_000); os._exit(0)";
    let script = format!(r#""$0" -c '{job}'; sleep 2; "$0" -c '{job}'"#);
    let report = sandbox.trace(&["sh", "-c", &script, python.to_str().unwrap()]);
    assert!(report.gap_kinds().iter().all(|kind| *kind == "truncated_stacks"), "{:?}", report.gap_kinds());
    let has_block =
        |process: &&Process| process.heap().stacks.iter().any(|it| it.counters.live_bytes == 50_000_000);
    assert_eq!(report.processes.iter().filter(has_block).count(), 2);
}

again_with_fast!(
    a_libc_or_an_allocator_on_the_run_path_or_the_library_path,
    a_library_on_pythonpath_or_in_the_active_environment,
    pyarrows_allocators_are_probed_for_each_python_of_a_script,
);
