//! The sample snapshot in each of the formats that are text.

use memtrace_proto::sample::{HOSTILE, hostile, sample};

use super::{text::write_summary, *};
use crate::display::escape::is_control;

fn render(mut snapshot: Snapshot, format: Format) -> String {
    let mut out = Vec::new();
    Selection::default().apply(&mut snapshot, format).unwrap();
    write(snapshot, format, &Selection::default(), &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn hostile_names_stay_text_in_every_format() {
    let snapshot = hostile();
    for format in [Format::Text, Format::Folded, Format::Json, Format::Chrome] {
        let output = render(snapshot.clone(), format);
        assert!(!output.contains(|c| is_control(c) && c != '\n') && !output.contains("\nb"), "{output}");
    }
    let json: serde_json::Value = serde_json::from_str(&render(snapshot.clone(), Format::Json)).unwrap();
    assert_eq!(json["processes"][0]["command"][0], HOSTILE);
    assert!(!render(snapshot, Format::Folded).contains("b;c"));
}

#[test]
fn text_shows_the_tree_then_gaps_then_stacks() {
    let expected = "\
box, 2026-01-01T00:01:30Z, after 1m 30s of tracing

Nothing stands out in 1m 30s of tracing.

PID  STATE     RSS      LIVE      PEAK  ALLOCATED  CALLS  PROCESS
 10  running     -  1.00 KiB  2.00 KiB   4.00 KiB      4  server --port 80 !
 11  exited 3    -  3.00 MiB  6.00 MiB   12.0 MiB      8  └─ server: worker

Gaps
! pid 10 (server): it was already running

Largest stacks by live bytes (heap: 3.00 MiB in 3 blocks)

1. 2.00 MiB (67%) in 1 block, pid 11 (server: worker)
     grow (inlined)  cache.c:7
     insert          cache.c:30
     main            server

2. 1.00 MiB (33%) in 1 block, pid 11 (server: worker)
     libz.so+0x1234
     … incomplete: no unwind information

3. 1.00 KiB (0%) in 1 block, pid 10 (server --port 80)
     main  server
";
    let squeeze = |text: &str| {
        text.lines().map(|line| line.split_whitespace().collect()).collect::<Vec<Vec<_>>>().concat().join(" ")
    };
    assert_eq!(squeeze(&render(sample(), Format::Text)), squeeze(expected));
}

/// The second process gets a resident set of 9 MiB, of which the heap explains 3 and `resident` so many.
fn with_pages(resident: u64) -> Snapshot {
    use memtrace_proto::{Counters, Domain, Footprint, KindTotal, Usage};
    let mut snapshot = sample();
    snapshot.processes[1].footprint = Some(Footprint {
        rss_bytes: 9 << 20,
        heap_live_bytes: Some(3 << 20),
        heap_is_exact: true,
        heap_untouched_bytes: 1 << 20,
        file_bytes: 8 << 20,
        unexplained_bytes: -(1 << 20),
        ..Footprint::default()
    });
    let counters =
        |bytes| Some(Counters { live_bytes: bytes, peak_bytes: bytes, live_count: 1, ..Counters::default() });
    for (domain, name) in [(1, "mapped"), (2, "resident")] {
        snapshot.processes[1].domains.push(Domain {
            name: name.into(),
            estimated: name == "resident",
            counters: counters(resident << 20),
            kinds: vec![KindTotal { kind: "shared".into(), live_bytes: resident << 18 }],
            ..Domain::default()
        });
        for (stack, kind) in [(1, "shared"), (1, "anonymous"), (2, "anonymous"), (0, "anonymous")] {
            let kind = kind.into();
            let counters = counters(resident << 18);
            snapshot.usages.push(Usage { process: 1, domain, stack, kind, counters, ..Usage::default() });
        }
    }
    snapshot
}

#[test]
fn pages_follow_the_heap_and_are_marked_as_estimates() {
    let text = render(with_pages(4), Format::Text).split_whitespace().collect::<Vec<_>>().join(" ");
    let parts = [
        "11 9.00 MiB - 3.00 MiB ~-1.00 MiB ≥0 B 0 B 0 B 8.00 MiB ~-1.00 MiB",
        "(heap: 3.00 MiB",
        "(resident, estimated: ~4.00 MiB in 1 page; ~1.00 MiB shared)",
        "~1.00 MiB shared (25%)",
        "(mapped: 4.00 MiB in 1 range",
    ];
    let places = parts.map(|part| text.find(part));
    assert!(places[0].is_some() && places.is_sorted() && !text.contains(" 4. "), "{text}");

    let mut snapshot = with_pages(4);
    let mut out = Vec::new();
    let selection = Selection { domain: Some("resident".into()), ..Selection::default() };
    selection.apply(&mut snapshot, Format::Folded).unwrap();
    write(snapshot, Format::Folded, &selection, &mut out).unwrap();
    assert!(
        String::from_utf8(out)
            .unwrap()
            .contains("(11) [estimated];[truncated];libz.so+0x1234;[shared] 1048576")
    );
}

#[test]
fn the_summary_shows_pages_only_if_the_heap_explains_little() {
    let shown = [4, 400].map(|resident| {
        let mut out = Vec::new();
        write_summary(&with_pages(resident), &mut out).unwrap();
        ["(resident", "(mapped"].map(|domain| String::from_utf8_lossy(&out).contains(domain))
    });
    assert_eq!(shown, [[false, false], [true, false]]);
}

#[test]
fn folded_stacks_run_from_the_process_inwards() {
    let expected = "\
server (10);main 1024
server: worker (11);[truncated];libz.so+0x1234 1048576
server: worker (11);main;insert;grow 2097152
";
    assert_eq!(render(sample(), Format::Folded), expected);
}

#[test]
fn json_has_every_key_of_the_interface() {
    let json: serde_json::Value = serde_json::from_str(&render(sample(), Format::Json)).unwrap();
    let has = |value: &serde_json::Value, expected: serde_json::Value| {
        for (key, expected) in expected.as_object().unwrap() {
            assert_eq!(value.get(key), Some(expected), "{key}");
        }
    };
    use serde_json::json;
    let process = &json["processes"][1];
    let two = 2 << 20;
    has(&json, json!({"lost_events": 0}));
    has(
        process,
        json!({"pid": 11, "parent_pid": 10, "command": ["server", "--port", "80"], "exited": true, "gaps": []}),
    );
    has(
        &json["processes"][0],
        json!({"exited": false, "gaps": [{"kind": "attached_late", "detail": "it was already running"}]}),
    );
    let domain = &process["domains"][0];
    has(
        domain,
        json!({"domain": "heap", "device": null, "estimated": false, "reserved_bytes": null, "live_bytes": 3 << 20}),
    );
    let stack = &domain["stacks"][0];
    has(
        stack,
        json!({"live_bytes": two, "live_count": 1, "peak_bytes": 2 * two, "allocated_bytes": 4 * two, "allocated_count": 4, "truncated": false}),
    );
    has(
        &stack["frames"][0],
        json!({"function": "grow", "file": "/src/cache.c", "line": 7, "module": "/bin/server", "kind": "native"}),
    );
    has(
        &domain["stacks"][1]["frames"][0],
        json!({"function": null, "file": null, "line": null, "offset": 0x1234}),
    );
}

#[test]
fn a_file_that_lacks_stacks_says_so() {
    let kinds = |top, format| {
        let mut snapshot = sample();
        Selection { top, ..Selection::default() }.apply(&mut snapshot, format).unwrap();
        snapshot.processes[0].gaps.iter().any(|gap| gap.kind == "filtered")
    };
    assert!(
        kinds(Some(1), Format::Snapshot) && !kinds(None, Format::Snapshot) && !kinds(Some(1), Format::Json)
    );
}
