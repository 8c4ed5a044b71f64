//! The real pprof and inferno read what we write.

use super::{heap_total, is_tamed, json, trace_hostile};
use crate::support::{Sandbox, stdout, succeed, tool};

#[test]
fn pprof_finds_the_totals_of_the_json() {
    let sandbox = need!(Sandbox::new());
    let go = need!(tool("go/bin/go"));
    trace_hostile(&sandbox, 3);
    let report = json(&sandbox, &["report", "out.memtrace"]);
    succeed(&mut sandbox.ctl(&["report", "out.memtrace", "--view=peak", "-o", "heap.pb.gz"]));
    let pprof = |options: &[&str]| {
        stdout(
            sandbox
                .command(&go)
                .env("CGO_ENABLED", "0")
                .args(["tool", "pprof"])
                .args(options)
                .arg("heap.pb.gz"),
        )
    };
    for (sample_type, figure) in [
        ("alloc_objects", "allocated_count"),
        ("alloc_space", "allocated_bytes"),
        ("inuse_objects", "live_count"),
        ("inuse_space", "live_bytes"),
        ("peak_space", "peak_bytes"),
    ] {
        let unit = if figure.ends_with("bytes") { "B" } else { "minimum" };
        let top = pprof(&["-top", "-unit", unit, "-sample_index", sample_type]);
        let total = format!("of {}{} total", heap_total(&report, figure), unit.replace("minimum", ""));
        assert!(top.contains(&total), "{total}: {top}");
    }
    let lines = pprof(&["-top", "-lines", "-cum", "-unit=B", "-focus=2J"]);
    assert!(is_tamed(&lines) && lines.contains(" 7:10") && lines.contains("300003B"), "{lines}");
    let tags = pprof(&["-tags"]);
    assert!(
        tags.contains(&format!("): {}\n", report["processes"][0]["pid"])) && tags.contains("python3"),
        "{tags}"
    );
}

#[test]
fn inferno_finds_the_totals_of_the_json() {
    let sandbox = need!(Sandbox::new());
    trace_hostile(&sandbox, 3);
    std::fs::copy(crate::support::repository().join("tests/formats/v1.memtrace"), sandbox.path("other"))
        .unwrap();
    let report = json(&sandbox, &["report", "out.memtrace"]);
    for (view, figure) in [("live", "live_bytes"), ("peak", "peak_bytes"), ("allocated", "allocated_bytes")] {
        // A differential graph has the widths of the later snapshot.
        for command in [&["report", "out.memtrace"][..], &["diff", "other", "out.memtrace"]] {
            let folded = stdout(sandbox.ctl(command).args(["--format=folded", "--view", view]));
            let mut svg = Vec::new();
            inferno::flamegraph::from_lines(&mut Default::default(), folded.lines(), &mut svg).unwrap();
            let svg = String::from_utf8(svg).unwrap();
            let total = heap_total(&report, figure);
            assert!(
                svg.contains(&format!("total_samples=\"{total}\"")) && !svg.contains("<b>"),
                "{command:?} {view}"
            );
        }
    }
}
