//! Exact books for the malloc family.

use crate::support::{Sandbox, succeed, text, tool};

#[test]
fn counts_each_function_once_at_its_requested_size() {
    family_is_exact(&[], &[]);
}

#[test]
fn counts_the_same_with_safe_returns() {
    family_is_exact(&["--safe-returns"], &[]);
}

#[test]
fn counts_the_same_in_a_static_program() {
    family_is_exact(&[], &["-static"]);
}

#[test]
fn a_program_that_switches_stacks_inside_malloc_gets_safe_returns_unasked() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&[], &[&sandbox.program("green_threads")]));
    let work = sandbox.report().by("work");
    assert_eq!((work.allocated_count, work.allocated_bytes, work.live_count), (10_000, 5000 * 224, 0));
}

fn family_is_exact(options: &[&str], flags: &[&str]) {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(options, &[&sandbox.build("family.c", "family", flags)]));
    let report = sandbox.report();
    assert_eq!(report.gap_kinds(), [""; 0]);
    for (function, size) in [
        ("by_malloc", 101),
        ("by_calloc", 102),
        ("by_realloc_of_null", 103),
        ("by_reallocarray", 104),
        ("by_posix_memalign", 105),
        ("by_aligned_alloc", 128),
        ("by_memalign", 106),
        ("by_valloc", 107),
        ("by_pvalloc", 108),
        ("by_small_alignment", 109),
        ("by_zero", 0),
        ("by_mmap", 10 << 20),
    ] {
        let it = report.by(function);
        let found = (it.allocated_count, it.allocated_bytes, it.peak_bytes, it.live_count, it.live_bytes);
        assert_eq!(found, (5, 5 * size, 5 * size, 3, 3 * size), "{function}");
    }

    let allocated_and_live = |function| (report.by(function).allocated_bytes, report.by(function).live_bytes);
    assert_eq!(["before_growing", "grown"].map(allocated_and_live), [(10, 0), (100_000, 100_000)]);
    assert_eq!(allocated_and_live("before_zeroing"), (20, 0));
    assert!(report.stacks("zeroed").is_empty());
    assert_eq!(allocated_and_live("survivor"), (30, 30));
    assert_eq!((report.by("failing").failed_count, report.by("failing").allocated_count), (7, 0));
    assert_eq!((report.by("temporary").temporary_count, report.by("temporary").temporary_bytes), (200, 1400));
    assert_eq!((report.by("lasting").temporary_count, report.by("lasting").allocated_count), (0, 100));

    let heap = report.processes[0].heap();
    // A static libc allocates as it starts.
    let before_main = heap.stacks.iter().filter(|stack| !stack.functions().contains(&"main"));
    let in_main =
        heap.counters.allocated_count - before_main.map(|it| it.counters.allocated_count).sum::<u64>();
    assert_eq!((in_main, heap.counters.failed_count, heap.unknown_frees), (364, 7, 0));
}

#[test]
fn blocks_that_other_threads_resize_and_free_come_out_exact() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("handoff")]);
    let produced = report.by("produce");
    let enlarged = report.by("enlarge");
    assert_eq!((produced.allocated_count, produced.live_count, produced.live_bytes), (80_008, 8, 16_000));
    assert_eq!(
        (enlarged.allocated_count, enlarged.live_count, enlarged.temporary_count),
        (80_000, 0, 80_000)
    );
    // As a thread ends, glibc calls free on its cache, and on the up to 64 × 7 chunks in it.
    assert!(report.processes[0].heap().unknown_frees <= 4 * (1 + 64 * 7));
    assert_eq!(report.gap_kinds(), [""; 0], "{:?}", report.processes[0].gaps);
}

fn agrees_with_valgrind(command: &[&str]) {
    let sandbox = need!(Sandbox::new());
    let valgrind = need!(tool("valgrind"));
    let log = text(&succeed(sandbox.command(valgrind).env("PERL_HASH_SEED", "1").args(command)).stderr);
    let usage = log.split_once("total heap usage:").unwrap().1.replace(',', "");
    let theirs: Vec<f64> = usage.split_whitespace().filter_map(|word| word.parse().ok()).take(3).collect();

    succeed(sandbox.traced(&[], command).env("PERL_HASH_SEED", "1"));
    let report = sandbox.report();
    assert_eq!(report.gap_kinds(), [""; 0]);
    let ours = report.processes[0].heap().counters;
    assert!(ours.allocated_count > 20_000);
    for (ours, theirs) in [(ours.allocated_count, theirs[0]), (ours.allocated_bytes, theirs[2])] {
        assert!((ours as f64 / theirs - 1.0).abs() < 0.005, "we count {ours} and valgrind {theirs}");
    }
}

#[test]
fn a_program_under_valgrind_has_a_gap() {
    let sandbox = need!(Sandbox::new());
    let valgrind = need!(tool("valgrind"));
    for options in [&[][..], &["--fast"]] {
        succeed(&mut sandbox.traced(options, &[valgrind.to_str().unwrap(), "--quiet", "/bin/echo"]));
        let text = text(&succeed(&mut sandbox.ctl(&["report", "out.memtrace", "--format=json"])).stdout);
        assert!(text.contains("valgrind runs a translated copy"), "{options:?}: {text}");
    }
}

#[test]
fn agrees_with_valgrind_on_sqlite() {
    let sqlite = need!(tool("sqlite3"));
    let script = "create table t(n, word); \
                  with recursive c(n) as (select 1 union all select n + 1 from c limit 10000) \
                  insert into t select n, printf('%x', n * 7919) from c; \
                  create index i on t(word); select length(group_concat(upper(word))) from t";
    agrees_with_valgrind(&[sqlite.to_str().unwrap(), ":memory:", script]);
}

#[test]
fn agrees_with_valgrind_on_perl() {
    let perl = need!(tool("perl"));
    let script = r#"my %h; $h{"key$_"} = [map { "x" x $_ } 1 .. $_ % 7] for 1 .. 10000; print sort keys %h"#;
    agrees_with_valgrind(&[perl.to_str().unwrap(), "-e", script]);
}

#[test]
fn a_heap_that_is_not_traced_never_looks_empty() {
    let sandbox = need!(Sandbox::new());
    let library = sandbox.build("own_malloc.c", "own.so", &["-shared", "-fPIC"]);
    let children = sandbox.program("children");
    let report = sandbox.trace(&["env", &format!("LD_PRELOAD={library}"), &children, "leaf", "0"]);
    let [gap] = &report.processes[1].gaps[..] else { panic!("{report:?}") };
    assert!(gap.kind == "allocator_not_probed" && gap.detail.contains("own.so"), "{gap:?}");

    let stripped = sandbox.build("children.c", "static", &["-static", "-s"]);
    assert_eq!(sandbox.trace(&[&stripped, "leaf", "0"]).gap_kinds(), ["allocator_not_probed"]);

    succeed(&mut sandbox.traced(&["--keep-exited=0"], &[&stripped, "leaf", "0"]));
    assert_eq!(sandbox.report().folded.gaps[0].kind, "allocator_not_probed");

    succeed(&mut sandbox.traced(&["--heap=off"], &[&children, "fork", "2"]));
    let report = sandbox.report();
    assert_eq!((report.processes.len(), report.gap_kinds()), (3, vec!["heap_off"]));
    assert!(report.processes.iter().all(|process| process.domains.iter().all(|it| it.domain != "heap")));
}

again_with_fast!(
    counts_each_function_once_at_its_requested_size,
    counts_the_same_with_safe_returns,
    a_program_that_switches_stacks_inside_malloc_gets_safe_returns_unasked,
    blocks_that_other_threads_resize_and_free_come_out_exact,
    agrees_with_valgrind_on_sqlite,
    agrees_with_valgrind_on_perl,
    a_heap_that_is_not_traced_never_looks_empty,
);
