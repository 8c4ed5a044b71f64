//! The data of a page, read back as its scripts read it.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::read::GzDecoder;
use memtrace_proto::{
    Counters, Detail, Finding, Frame, Pool, ProcessRef, Stack, Timeline, Usage, detail::Kind, sample::sample,
};

use super::*;
use crate::{
    Format,
    model::made_up::{self, MIB, python},
};

fn unpack(packed: &Packed) -> Value {
    serde_json::from_reader(GzDecoder::new(&STANDARD.decode(&packed.text).unwrap()[..])).unwrap()
}

fn numbers(list: &Value) -> Vec<usize> {
    serde_json::from_value(list.clone()).unwrap()
}

/// Each row's functions, outermost first, and its live bytes.
fn live_rows(data: &Value) -> Vec<(Vec<&str>, usize)> {
    let mut coded = numbers(&data["stacks"]).into_iter();
    let mut stacks = Vec::<Vec<&str>>::new();
    while let (Some(_), Some(common), Some(more)) = (coded.next(), coded.next(), coded.next()) {
        let mut stack = stacks.last().map_or(Vec::new(), |last| last[..common].to_vec());
        stack.extend(coded.by_ref().take(more).map(|frame| data["frames"][frame][1].as_str().unwrap()));
        stacks.push(stack);
    }
    let rows = numbers(&data["rows"]["stack"]).into_iter().map(|stack| stacks[stack].clone());
    rows.zip(numbers(&data["rows"]["figures"][0])).collect()
}

/// One process whose stacks are random, and so compress badly. The nth has n + 1 live bytes.
fn crowded(stacks: u32, depth: usize, functions: u32) -> Snapshot {
    let mut state = 1_u64;
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as u32
    };
    let name = |_| Frame { function: Some(format!("f{:x}{:x}", random(), random())), ..Frame::default() };
    let frames = (0..functions).map(name).collect();
    let stack = |_| Stack { frames: (0..depth).map(|_| random() % functions).collect(), ..Stack::default() };
    let usage = |stack| Usage {
        stack,
        counters: Some(Counters { live_bytes: u64::from(stack) + 1, ..Counters::default() }),
        ..Usage::default()
    };
    Snapshot {
        frames,
        stacks: (0..stacks).map(stack).collect(),
        usages: (0..stacks).map(usage).collect(),
        ..sample()
    }
}

fn data_of(snapshot: &Snapshot, budget: Budget) -> Value {
    unpack(&pack_snapshot(snapshot, &Selection::default(), budget).unwrap())
}

#[test]
fn a_small_snapshot_is_whole() {
    let data = data_of(&sample(), BUDGET);
    let mut rows = live_rows(&data);
    rows.sort_by_key(|row| row.1);
    let expected = [
        (vec!["main"], 1024),
        (vec!["incomplete: no unwind information", "libz.so+0x1234"], 1 << 20),
        (vec!["main", "insert", "grow"], 2 << 20),
    ];
    assert_eq!(rows, expected);
    assert_eq!(data["merged"], serde_json::json!([]));
    assert_eq!(data["processes"][1]["parent"], 0);
}

#[test]
fn merging_keeps_the_largest_stack_and_the_totals_of_lines_and_outer_frames() {
    let snapshot = crowded(5000, 30, 6);
    let whole = data_of(&snapshot, BUDGET);
    let merged = data_of(&snapshot, Budget { calls: 90_000, ..BUDGET });
    assert!(merged["merged"][0].as_str().unwrap().contains("of 5,000 stacks are merged"));
    let whole = live_rows(&whole);
    let merged = live_rows(&merged);
    let totals = |rows: &[(Vec<&str>, usize)]| {
        let mut totals = BTreeMap::<_, usize>::new();
        for (stack, bytes) in rows {
            *totals.entry((stack[..2].concat(), stack[stack.len() - 1].to_owned())).or_default() += bytes;
        }
        totals
    };
    assert_eq!(totals(&merged), totals(&whole));
    assert!(merged.contains(whole.iter().max_by_key(|row| row.1).unwrap()));
    assert!(merged.iter().map(|row| row.0.len()).sum::<usize>() <= 90_000);
}

#[test]
fn a_merged_stack_keeps_its_own_line_and_own_can_be_chosen() {
    let mut snapshot = made_up::job("python3 app.py", 10);
    let library = |name| python(name, "/usr/lib/python3.11/json/decoder.py");
    let frames = [library("scan"), library("decode"), python("parse", "/srv/app.py"), library("run")];
    made_up::add_usage(&mut snapshot, "heap", &frames, made_up::timeline([(MIB, MIB)]));
    let kept = |patterns: &[&str]| {
        let patterns = Vec::from_iter(patterns.iter().map(|it| regex_lite::Regex::new(it).unwrap()));
        let stacks = Stacks::new(&snapshot, &OwnCode::of(&snapshot, &patterns), &[1.0]);
        let table = stacks.table(MergeLevel { whole_stacks: 0, keeps_call_sites: true });
        let frames = serde_json::to_value(table).unwrap()["frames"].take();
        Vec::from_iter(frames.as_array().unwrap().iter().skip(1).map(|it| format!("{} {}", it[1], it[6])))
    };
    assert_eq!(kept(&[]), [r#""parse" 4"#, r#""scan" 2"#]);
    assert_eq!(kept(&["^decode$"]), [r#""decode" 4"#, r#""scan" 2"#]);
}

#[test]
fn a_finding_keeps_its_line_and_refers_only_to_what_the_page_has() {
    let mut snapshot = sample();
    let selection = Selection { frames: crate::Frames::Python, ..Selection::default() };
    selection.apply(&mut snapshot, Format::Html).unwrap();
    let named = |id| ProcessRef { id, ..ProcessRef::default() };
    let native = |name| made_up::native(name, "/srv/fast.so");
    let finding = Finding {
        processes: vec![named(999), named(snapshot.processes[1].id)],
        frames: vec![native("grow"), native("keep"), python("main", "/srv/app.py")],
        own_frame: Some(1),
        domain: Some("torch".into()),
        ..Finding::default()
    };
    snapshot.info.as_mut().unwrap().findings.as_mut().unwrap().findings = vec![finding];
    let data = unpack(&pack_snapshot(&snapshot, &selection, BUDGET).unwrap());
    let finding = &data["findings"][0];
    let names = Vec::from_iter(finding["frames"].as_array().unwrap().iter().map(|frame| &frame[1]));
    assert_eq!(names, ["main", "keep"]);
    assert_eq!(finding["ownFrame"], 1);
    assert_eq!(numbers(&finding["processes"]), [1]);
    assert_eq!(finding["domain"], Value::Null);
}

#[test]
fn any_budget_keeps_the_total() {
    let data = data_of(&crowded(2000, 5, 2000), Budget { packed_bytes: 1, ..BUDGET });
    assert_eq!(live_rows(&data), [(vec!["smaller stacks, merged"], 2000 * 2001 / 2)]);
}

#[test]
fn a_hundred_thousand_deep_stacks_of_many_functions_stay_under_ten_megabytes() {
    let mut page = Vec::new();
    write(&crowded(100_000, 60, 200_000), &Selection::default(), &mut page).unwrap();
    assert!((4_000_000..10_000_000).contains(&page.len()), "{}", page.len());
}

#[test]
fn many_timelines_are_thinned_and_say_so() {
    let mut snapshot = sample();
    let points = || Vec::from_iter(0..500);
    snapshot.processes[0].rss =
        Some(Timeline { interval_ns: 1, start_ns: points(), max_bytes: points(), end_bytes: points() });
    snapshot.processes.extend(vec![snapshot.processes[0].clone(); 1000]);
    let data = data_of(&snapshot, BUDGET);
    let peaks = numbers(&data["processes"][0]["rss"]["max"]);
    assert_eq!((peaks.len(), peaks.last()), (125, Some(&499)));
    assert!(data["merged"][0].as_str().unwrap().contains("Timelines"));
}

#[test]
fn blocks_are_placed_in_their_segments() {
    let mut snapshot = sample();
    snapshot.processes[0].domains[0].pool = Some(Pool::default());
    let detail = |kind: Kind, address, size| Detail { kind: kind.into(), address, size, ..Detail::default() };
    snapshot.details = vec![
        detail(Kind::Segment, 100, 10),
        detail(Kind::Segment, 110, 50),
        detail(Kind::Block, 104, 6),
        detail(Kind::PendingBlock, 110, 7),
        detail(Kind::Block, 160, 1),
    ];
    let segments = &data_of(&snapshot, BUDGET)["gpus"][0]["segments"];
    assert_eq!(segments[0]["blocks"], serde_json::json!([[0, 7, null, true]]));
    assert_eq!(segments[1]["blocks"], serde_json::json!([[4, 6, null, false]]));
}
