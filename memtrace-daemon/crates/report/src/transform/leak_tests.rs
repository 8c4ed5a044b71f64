//! Made-up leaks, and healthy programs that look like them.

use memtrace_proto::{Frame, Gap, Process, Snapshot, Timeline, Usage, process::State};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::leaks::{Leaks, Lines, Shape, Suspect, is_python_arena, suspects};
use crate::{
    model::made_up::{MIB, SECOND, add_usage, job, native, python, timeline},
    transform::{digest::Digest, findings, group::Group, selection::Selection},
};

const SECONDS: u64 = 30;

/// What is live at the end of each second.
fn curve(live: impl Fn(u64) -> u64) -> Timeline {
    timeline((1..=SECONDS).map(|second| (live(second), live(second))))
}

fn ramp(per_second: u64) -> Timeline {
    curve(|second| second * per_second)
}

/// A table that doubles whenever its entries, which come for so many seconds, have filled it.
fn table(seconds: u64) -> Timeline {
    curve(|second| second.min(seconds).next_power_of_two() * MIB)
}

fn own(function: &str) -> Frame {
    native(function, "/job/server")
}

fn libc(function: &str) -> Frame {
    native(function, "/usr/lib/libc.so.6")
}

fn interpreter(function: &str) -> Frame {
    Frame { internal: true, ..native(function, "/usr/bin/python3.11") }
}

fn server() -> Snapshot {
    job("server", SECONDS)
}

fn add_worker(snapshot: &mut Snapshot) {
    let last = snapshot.processes.last().unwrap();
    let worker = Process { id: last.id + 1, pid: last.pid + 1, domains: Vec::new(), ..last.clone() };
    snapshot.processes.push(worker);
}

/// Each entry as `function domain shape MiB`.
fn listed_with(snapshot: &Snapshot, selection: Selection) -> Vec<String> {
    let mut snapshot = snapshot.clone();
    let leaks = Leaks::find(&mut snapshot, &selection).unwrap();
    let describe = |it: &Suspect| {
        let frames = leaks.snapshot.stacks[it.usage.stack as usize].frames.iter();
        let outermost = frames.last().and_then(|&at| leaks.snapshot.frames[at as usize].function.as_deref());
        let name = outermost.filter(|_| it.has_holder()).unwrap_or("?");
        format!("{name} {} {} {}", it.title(), it.trend.shape.name(), it.trend.grown_bytes / MIB)
    };
    leaks.growing.iter().chain(&leaks.steps).map(describe).collect()
}

fn listed(snapshot: &Snapshot) -> Vec<String> {
    listed_with(snapshot, Selection::default())
}

/// The texts of the findings of leaks.
fn found(snapshot: &Snapshot) -> Vec<String> {
    let all = findings::find(snapshot, &[]).findings.into_iter();
    all.filter(|it| it.kind == "leak").map(|it| it.text).collect()
}

#[track_caller]
fn assert_one_finding(snapshot: &Snapshot, parts: &[&str]) {
    let found = found(snapshot);
    assert!(found.len() == 1 && parts.iter().all(|part| found[0].contains(part)), "{found:#?}");
}

#[test]
fn what_is_at_stake_ranks_above_a_shape_and_noise_is_not_listed() {
    let mut snapshot = server();
    add_usage(&mut snapshot, "heap", &[own("noise")], ramp(700));
    add_usage(&mut snapshot, "heap", &[own("small")], ramp(MIB / 10));
    add_usage(&mut snapshot, "heap", &[own("late")], curve(|second| second.saturating_sub(16) * 2 * MIB));
    assert_eq!(listed(&snapshot), ["late heap recent 28", "small heap steady 2"]);
    assert!(
        found(&snapshot)[0].contains("28.0 MiB of heap in the last 14.0s, at 120 MiB a minute, in pid 100")
    );
}

#[test]
fn young_blocks_rank_below_old_ones() {
    let mut snapshot = server();
    add_usage(&mut snapshot, "heap", &[own("queue")], ramp(3 * MIB)).live_age_ns = Some(SECOND);
    add_usage(&mut snapshot, "heap", &[own("leak")], ramp(MIB)).live_age_ns = Some(15 * SECOND);
    assert_eq!(listed(&snapshot), ["leak heap steady 29", "queue heap steady 87"]);
}

#[test]
fn the_stacks_of_a_line_and_its_workers_are_one_entry() {
    let mut snapshot = server();
    for worker in 0..3 {
        if worker > 0 {
            add_worker(&mut snapshot);
        }
        // Each stack is noise by itself.
        for path in 0..64 {
            let library = native(&format!("path{path}"), "/usr/lib/libparse.so");
            add_usage(&mut snapshot, "heap", &[library, own("parse")], ramp(MIB / 1024));
        }
    }
    assert_eq!(listed(&snapshot), ["parse heap steady 5"]);
    assert_one_finding(&snapshot, &["parse (server)", "11.2 MiB a minute", "pid 100, 101, 102"]);
    let by_module = Selection { group_by: Group::Module, ..Selection::default() };
    assert!(listed_with(&snapshot, by_module)[0].starts_with("/usr/lib/libparse.so heap steady"));
}

#[test]
fn a_leak_shows_beside_a_sawtooth_of_its_line_but_a_cache_that_changes_stacks_does_not() {
    let with_sibling = |sibling| {
        let mut snapshot = server();
        add_usage(&mut snapshot, "heap", &[libc("strdup"), own("serve")], ramp(MIB));
        add_usage(&mut snapshot, "heap", &[libc("fopen"), own("serve")], sibling);
        listed(&snapshot)
    };
    assert_eq!(with_sibling(curve(|second| second % 7 * 100 * MIB)), ["serve heap steady 29"]);
    assert_eq!(with_sibling(curve(|second| (SECONDS - second) * MIB)), [""; 0]);
}

#[test]
fn a_finding_names_the_caller_and_leaves_out_what_a_library_keeps_with_the_leak() {
    let mut snapshot = server();
    add_usage(&mut snapshot, "heap", &[own("render"), own("get_order"), own("main")], ramp(MIB));
    add_usage(&mut snapshot, "heap", &[native("parse_request", "/usr/lib/libweb.so")], ramp(MIB / 5));
    assert_one_finding(&snapshot, &["render (server) under get_order (server) has gained"]);
    assert_eq!(listed(&snapshot).len(), 2);
}

#[test]
fn with_no_names_for_java_methods_the_native_one_is_named_and_the_hint_given_once() {
    let mut snapshot = job("java", SECONDS);
    for (name, rate) in
        [("Java_java_util_zip_Inflater_inflate", 2 * MIB), ("Java_java_util_zip_Inflater_init", MIB)]
    {
        let frames = [
            native("zcalloc", "/usr/lib/libz.so.1"),
            native(name, "/usr/lib/jvm/lib/libzip.so"),
            Frame::default(),
        ];
        add_usage(&mut snapshot, "heap", &frames, ramp(rate));
    }
    let found = found(&snapshot);
    assert!(found.iter().all(|it| it.contains("Java_java_util_zip_Inflater_in")), "{found:#?}");
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.contains("jcmd"))), [true, false]);
}

#[test]
fn a_leak_is_shown_in_one_domain() {
    let mut snapshot = server();
    add_usage(&mut snapshot, "heap", &[own("keep")], ramp(MIB));
    add_usage(&mut snapshot, "resident", &[libc("memset"), own("keep")], ramp(MIB)).kind = "anonymous".into();
    add_usage(&mut snapshot, "mapped", &[libc("mmap"), libc("malloc"), own("keep")], ramp(MIB)).kind =
        "anonymous".into();
    assert_eq!(listed(&snapshot), ["keep heap steady 29"]);
    assert_eq!(
        Leaks::find(&mut snapshot.clone(), &Selection::default()).unwrap().growing[0].also_in,
        ["resident", "mapped"]
    );
    let resident = Selection { domain: Some("resident".into()), ..Selection::default() };
    assert_eq!(listed_with(&snapshot, resident), ["keep resident steady 29"]);
}

/// A process with no heap domain, whose pages `busy` touches and `mapper` maps.
fn with_pages(mapper: &[Frame], mapped: Timeline) -> Snapshot {
    let mut snapshot = server();
    add_usage(&mut snapshot, "resident", &[libc("memset"), own("busy")], ramp(2 * MIB)).kind =
        "anonymous".into();
    add_usage(&mut snapshot, "mapped", mapper, mapped).kind = "anonymous".into();
    snapshot
}

#[test]
fn the_first_toucher_of_an_allocators_pages_is_not_their_holder() {
    let jemalloc = native("pages_map", "/usr/lib/libjemalloc.so.2");
    for mapper in [[libc("brk"), libc("malloc"), own("busy")], [libc("mmap"), jemalloc, own("busy")]] {
        let mut snapshot = with_pages(&mapper, ramp(2 * MIB));
        assert_eq!(listed(&snapshot), ["? resident steady 58"]);
        assert_one_finding(&snapshot, &["~58.0 MiB", "--heap"]);
        assert!(!found(&snapshot)[0].contains("busy"));

        // With the heap traced and level, those pages are free in malloc.
        add_usage(&mut snapshot, "heap", &[own("busy")], curve(|_| MIB));
        assert_eq!((listed(&snapshot), found(&snapshot)), (vec![], vec![]));
        let mapped = Selection { domain: Some("mapped".into()), ..Selection::default() };
        assert_eq!(listed_with(&snapshot, mapped), ["? mapped steady 58"]);
    }
}

#[test]
fn a_line_that_maps_for_itself_is_found_with_the_heap_off() {
    let snapshot = with_pages(&[libc("mmap"), own("scratch")], ramp(2 * MIB));
    assert_eq!(listed(&snapshot), ["scratch mapped steady 58"]);
    assert_one_finding(&snapshot, &["scratch", "58.0 MiB of mapped memory"]);
}

#[test]
fn a_reserve_that_fills_and_ranges_that_are_never_touched_are_no_finding() {
    assert_eq!(found(&with_pages(&[libc("mmap"), own("ring")], curve(|_| 100 * MIB))), [""; 0]);
    let snapshot = with_pages(&[libc("mmap"), own("reserve")], ramp(1000 * MIB));
    assert!(found(&snapshot).iter().all(|text| !text.contains("reserve")));
}

#[test]
fn pythons_arenas_are_left_out() {
    let mut snapshot = server();
    let search = python("search", "/job/app.py");
    add_usage(&mut snapshot, "resident", &[interpreter("PyDict_New"), search.clone()], ramp(MIB)).kind =
        "anonymous".into();
    add_usage(
        &mut snapshot,
        "mapped",
        &[libc("mmap64"), interpreter("new_arena"), search.clone()],
        ramp(MIB),
    )
    .kind = "anonymous".into();
    let large =
        [libc("mmap64"), libc("malloc"), interpreter("dictresize"), python("remember", "/job/app.py")];
    add_usage(&mut snapshot, "mapped", &large, table(SECONDS)).kind = "anonymous".into();
    let is_arena = |usage: &Usage| is_python_arena(&snapshot, usage);
    assert_eq!(Vec::from_iter(snapshot.usages.iter().map(is_arena)), [true, true, false]);
    assert_eq!(listed(&snapshot), ["remember mapped steady 31"]);
}

fn one_line(timeline: Timeline) -> Snapshot {
    let mut snapshot = server();
    add_usage(&mut snapshot, "heap", &[own("line")], timeline);
    // Something else goes on to the end.
    add_usage(&mut snapshot, "heap", &[own("request")], curve(|second| second % 2 * 1000));
    snapshot
}

#[test]
fn a_table_grows_until_its_next_doubling_is_overdue() {
    assert_eq!(listed(&one_line(table(SECONDS))), ["line heap steady 31"]);
    assert_one_finding(&one_line(table(SECONDS)), &["a table that keeps doubling"]);
    assert!(listed(&one_line(table(8))).iter().all(|it| it.contains("step")));
    assert_eq!(found(&one_line(table(8))), [""; 0]);
}

#[test]
fn a_lasting_step_is_a_step_and_has_no_rate() {
    let mut snapshot = one_line(curve(|second| if second > 20 { 60 * MIB } else { 0 }));
    assert_eq!((listed(&snapshot), found(&snapshot)), (vec!["line heap step 60".into()], vec![]));
    let leaks = Leaks::find(&mut snapshot, &Selection::default()).unwrap();
    assert_eq!(
        (leaks.steps[0].trend.bytes_per_minute, leaks.steps[0].trend.span.from_ns),
        (0.0, 20 * SECOND)
    );
}

#[test]
fn healthy_shapes_are_not_listed() {
    type Live = fn(u64) -> u64;
    let shapes: [(&str, Live); 5] = [
        ("loaded at the start", |_| 60 * MIB),
        ("a cache that is full", |second| second.min(12) * MIB),
        ("batches", |second| second % 8 * 10 * MIB),
        ("a buffer for each round", |second| if second % 8 > 2 { 60 * MIB } else { 0 }),
        ("just allocated", |second| if second == SECONDS { 60 * MIB } else { 0 }),
    ];
    for (name, live) in shapes {
        assert_eq!(listed(&one_line(curve(live))), [""; 0], "{name}");
    }
    let mut moment = ramp(10 * MIB);
    moment.interval_ns = SECOND / 100;
    moment.start_ns.iter_mut().for_each(|start| *start = SECONDS * SECOND - 3 * SECOND / 10 + *start / 100);
    let mut snapshot = server();
    add_usage(&mut snapshot, "heap", &[own("array")], moment);
    assert_eq!(listed(&snapshot), [""; 0]);
}

#[test]
fn a_filling_cache_an_import_and_a_little_growth_are_listed_but_no_finding() {
    let filling =
        one_line(curve(|second| (100.0 * (1.0 - (second as f64 / -7.0).exp()) * MIB as f64) as u64));
    let mut import = server();
    let importlib = Frame { internal: true, ..python("_find_and_load", "<frozen importlib._bootstrap>") };
    add_usage(&mut import, "heap", &[importlib, python("<module>", "/job/app.py")], ramp(MIB));
    let mut beside_a_model = one_line(ramp(MIB / 10));
    add_usage(&mut beside_a_model, "heap", &[own("model")], curve(|_| 4000 * MIB));
    for snapshot in [filling, import, beside_a_model, one_line(ramp(MIB / 100))] {
        assert_eq!((listed(&snapshot).len(), found(&snapshot)), (1, vec![]));
    }
}

#[test]
fn growth_until_the_process_idles_is_a_finding_unless_it_may_be_start_up() {
    let mut snapshot = job("server", 3 * SECONDS);
    add_usage(&mut snapshot, "heap", &[own("load")], ramp(MIB));
    assert_eq!((listed(&snapshot), found(&snapshot)), (vec!["load heap idle 29".into()], vec![]));

    let mut attached = snapshot.clone();
    attached.processes[0].gaps.push(Gap { kind: "attached_late".into(), ..Gap::default() });
    assert_one_finding(&attached, &["until the process fell idle"]);

    let mut waited = job("server", 3 * SECONDS);
    let mut late = ramp(MIB);
    late.start_ns.iter_mut().for_each(|start| *start += SECONDS * SECOND);
    add_usage(&mut waited, "heap", &[own("serve")], late);
    assert_one_finding(&waited, &["serve", "60.0 MiB a minute until"]);
}

#[test]
fn a_leak_shows_under_a_collectors_sawtooth_but_larger_batches_are_none() {
    let collected = curve(|second| second % 3 * 20 * MIB + second * MIB);
    assert_one_finding(&one_line(collected), &["at 60.0 MiB a minute"]);
    assert_eq!(listed(&one_line(curve(|second| second % 3 * (10 + second) * MIB))), [""; 0]);
    assert_eq!(listed(&one_line(curve(|second| second % 3 * 20 * MIB + second.min(15) * 2 * MIB))), [""; 0]);
}

#[test]
fn a_sawtooth_that_begins_late_is_not_listed() {
    // Its troughs rise a little, as a collector's do.
    let live = |second: u64| second.checked_sub(19).map_or(0, |since| since % 4 * 10 * MIB + since * MIB / 4);
    assert_eq!(listed(&one_line(curve(live))), [""; 0]);
}

#[test]
fn a_leak_that_began_after_long_imports_is_steady() {
    let mut snapshot = one_line(curve(|second| second.saturating_sub(22) * MIB));
    assert_eq!((listed(&snapshot), found(&snapshot)), (vec!["line heap recent 8".into()], vec![]));
    let importlib = Frame { internal: true, ..python("_find_and_load", "<frozen importlib._bootstrap>") };
    let frames = [interpreter("r_object"), importlib, python("<module>", "/job/app.py")];
    add_usage(&mut snapshot, "resident", &frames, curve(|second| second.min(22) * MIB)).kind =
        "anonymous".into();
    assert_eq!(listed(&snapshot), ["line heap steady 8"]);
    assert_one_finding(&snapshot, &["8.00 MiB of heap in 8.0s"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// A file can hold any numbers, in any order.
    #[test]
    fn no_growth_is_above_its_timelines_highest_point(
        points in vec((0..40 * SECOND, prop_oneof![0..100 * MIB, any::<u64>()]), 0..40),
        interval_ns in prop_oneof![0..2 * SECOND, any::<u64>()],
        sorted in any::<[bool; 2]>(),
        has_exited in any::<bool>(),
    ) {
        let (mut start_ns, mut bytes): (Vec<_>, Vec<_>) = points.into_iter().unzip();
        [&mut start_ns, &mut bytes].into_iter().zip(sorted).filter(|it| it.1).for_each(|it| it.0.sort_unstable());
        let most = bytes.iter().max().map_or(0.0, |&most| most as f64);
        let timeline = Some(Timeline { interval_ns, start_ns, max_bytes: bytes.clone(), end_bytes: bytes });
        let mut snapshot = server();
        add_usage(&mut snapshot, "heap", &[own("line")], ramp(1)).timeline = timeline.clone();
        snapshot.processes[0].domains[0].timeline = timeline;
        if has_exited {
            snapshot.processes[0].set_state(State::Exited);
        }
        let digest = Digest::of(&snapshot, &[]);
        for suspect in suspects(&Lines::own(&digest.snapshot, &digest.own), None) {
            prop_assert!(suspect.trend.grown_bytes as f64 <= most && suspect.trend.bytes_per_minute.is_finite());
        }
    }
}

fn generated(name: &str) -> Frame {
    Frame { module: None, ..native(name, "") }
}

#[test]
fn a_recompilation_does_not_split_a_leak() {
    let allocate = native("Unsafe_AllocateMemory0", "/usr/lib/jvm/lib/server/libjvm.so");
    for names in
        [["Interpreter", "void app.Store.put(int)"], ["JS:~put /job/a.js:1:2", "JS:*put /job/a.js:1:2"]]
    {
        let mut snapshot = server();
        let [before, after] = names.map(|name| [allocate.clone(), generated(name)]);
        add_usage(&mut snapshot, "heap", &before, curve(|second| second.min(14) * MIB));
        add_usage(&mut snapshot, "heap", &after, curve(|second| second.saturating_sub(14) * MIB));
        assert_eq!(listed(&snapshot), [format!("{} heap steady 29", names[1])]);
        assert_one_finding(
            &snapshot,
            &[if names[0] == "Interpreter" { " app.Store.put " } else { " put (a.js:1:2) " }],
        );
    }
}

#[test]
fn two_leaks_through_one_native_function_stay_two() {
    let mut snapshot = server();
    let allocate = native("Unsafe_AllocateMemory0", "/usr/lib/jvm/lib/server/libjvm.so");
    for (name, rate) in [("void app.A.put()", MIB), ("void app.B.put()", 2 * MIB)] {
        add_usage(&mut snapshot, "heap", &[allocate.clone(), generated(name)], ramp(rate));
    }
    assert_eq!(listed(&snapshot), ["void app.B.put() heap steady 58", "void app.A.put() heap steady 29"]);
}

fn add_on_gpu(snapshot: &mut Snapshot, domain: &str, device: &str, frames: &[Frame], timeline: Timeline) {
    let &mut Usage { process, domain, .. } = add_usage(snapshot, domain, frames, timeline);
    snapshot.processes[process as usize].domains[domain as usize].device = Some(device.into());
}

#[test]
fn a_kept_graph_is_one_entry_over_lines_and_ranks_and_its_segments_are_none() {
    let line = |function, line| Frame { line: Some(line), ..python(function, "/job/train.py") };
    let call = python("Module._call_impl", "/venv/site-packages/torch/nn/modules/module.py");
    let mut snapshot = job("python train.py", SECONDS);
    for device in ["cuda:0", "cuda:1"] {
        if device == "cuda:1" {
            add_worker(&mut snapshot);
        }
        for layer in 1..=3 {
            let frames = [line("forward", layer), call.clone(), line("evaluate", 20)];
            add_on_gpu(&mut snapshot, "torch", device, &frames, ramp(u64::from(layer) * MIB));
        }
        add_on_gpu(&mut snapshot, "torch", device, &[line("evaluate", 21)], ramp(MIB));
        let segment =
            [native("alloc_block", "/venv/site-packages/torch/lib/libc10_cuda.so"), line("train", 9)];
        add_on_gpu(&mut snapshot, "cuda", device, &segment, ramp(7 * MIB));
    }
    assert_eq!(listed(&snapshot), ["evaluate torch on cuda:0, cuda:1 steady 406"]);
    assert_one_finding(&snapshot, &["evaluate (train.py:20)", "forward (train.py:3) and 3 more", "no_grad"]);

    add_on_gpu(&mut snapshot, "cuda", "cuda:1", &[own("workspace")], ramp(MIB));
    let mut both = snapshot.clone();
    let leaks = Leaks::find(&mut both, &Selection::default()).unwrap();
    assert_eq!(
        (leaks.growing[1].title(), leaks.growing[1].trend.shape),
        ("cuda on cuda:1".into(), Shape::Steady)
    );
}
