//! Comparing and merging snapshots.

use std::fs;

use serde_json::{Value, json};

use super::{example, heap_total, json, list};
use crate::support::{Sandbox, refused, stdout, succeed};

/// Traces `command` into the file `name`.
fn trace(sandbox: &Sandbox, name: &str, command: &[&str]) {
    succeed(&mut sandbox.traced(&[], command));
    fs::rename(sandbox.path("out.memtrace"), sandbox.path(name)).unwrap();
}

#[test]
fn two_runs_compare_and_merge() {
    let sandbox = need!(Sandbox::new());
    let program = example(&sandbox, "leaky_workers");
    trace(&sandbox, "once", &[&program]);
    trace(&sandbox, "again", &[&program]);
    trace(&sandbox, "twice", &["sh", "-c", "$0; $0", &program]);

    // The runs differ in their pids and addresses alone.
    assert_eq!(
        json(&sandbox, &["diff", "once", "again", "--domain=heap"])["domains"][0]["stacks"],
        json!([])
    );
    for (files, change) in [(["once", "twice"], 2400), (["twice", "once"], -2400)] {
        let diff = json(&sandbox, &["diff", files[0], files[1], "--domain=heap"]);
        let heap = &diff["domains"][0];
        let largest = &diff["domains"][0]["stacks"][0];
        assert_eq!(largest["frames"][0]["function"], "open_session");
        assert_eq!([&largest["change_bytes"], &largest["change_count"]], [change * 4104, change]);
        let changes = list(&heap["stacks"]).iter().map(|it| it["change_bytes"].as_i64().unwrap());
        assert_eq!(heap["change_bytes"], changes.sum::<i64>());
    }
    let text = stdout(&mut sandbox.ctl(&["diff", "once", "twice", "--top=1"]));
    assert!(
        text.contains("1. +9.39 MiB, from 9.39 MiB in 2,400 blocks to 18.8 MiB in 4,800 blocks"),
        "{text}"
    );
    let folded = stdout(&mut sandbox.ctl(&["diff", "once", "twice", "--format=folded"]));
    assert!(folded.contains(";handle_request;open_session 9849600 19699200\n"), "{folded}");

    let one = heap_total(&json(&sandbox, &["report", "once"]), "live_bytes");
    succeed(&mut sandbox.ctl(&["report", "once", "again", "-o", "merged.memtrace"]));
    let merged = json(&sandbox, &["report", "merged.memtrace"]);
    assert_eq!((list(&merged["processes"]).len(), heap_total(&merged, "live_bytes")), (8, 2 * one));
    refused(&mut sandbox.ctl(&["report", "once", "once"]), 1, &["twice", "diff"]);

    let as_one = json(&sandbox, &["report", "once", "again", "--merge-workers", "--group-by=function"]);
    let copies: Vec<&Value> = list(&as_one["processes"]).iter().map(|it| &it["copies"]).collect();
    assert!(copies == [2, 6] && heap_total(&as_one, "live_bytes") == 2 * one, "{as_one}");
    // Both of its lines, although one allocates through strdup.
    let largest = &as_one["processes"][1]["domains"][0]["stacks"][0];
    assert_eq!(
        (&largest["frames"][0]["function"], &largest["live_count"]),
        (&json!("open_session"), &json!(9600))
    );
}
