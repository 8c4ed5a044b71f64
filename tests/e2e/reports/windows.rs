//! `--at`, `--from` and `--to`.

use serde_json::Value;

use super::{heap_total, json, list};
use crate::support::{Daemon, Report, Sandbox, refused, repository, stdout, succeed};

const SPIKES: [(&str, u64); 3] =
    [("enrich", 300_000_000), ("export", 120_000_000), ("summarize", 200_000_000)];

fn program() -> String {
    repository().join("tests/programs/three_spikes.py").to_str().unwrap().into()
}

/// When a function's block was allocated and when it was freed, in seconds.
fn held(report: &Value, function: &str) -> [f64; 2] {
    let stacks = list(&report["processes"]).iter().flat_map(|it| list(&it["domains"][0]["stacks"]));
    let stacks = stacks.filter(|it| list(&it["frames"]).iter().any(|frame| frame["function"] == function));
    let starts =
        list(&stacks.max_by_key(|it| it["allocated_bytes"].as_u64()).unwrap()["timeline"]["start_ns"]);
    [starts.first(), starts.last()].map(|it| it.unwrap().as_f64().unwrap() / 1e9)
}

fn is_near(bytes: u64, expected: u64) -> bool {
    bytes.abs_diff(expected) < 100_000
}

#[test]
fn each_spike_is_in_its_own_window_in_every_format() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&[], &["/usr/bin/python3", &program()]));
    let whole = json(&sandbox, &["report", "out.memtrace"]);
    let report = |words: &[&str]| stdout(sandbox.ctl(&["report", "out.memtrace"]).args(words));
    for (function, size) in SPIKES {
        let [began, ended] = held(&whole, function);
        let [from, to] = [format!("--from={:.3}s", began - 0.2), format!("--to={:.3}", ended + 0.2)];
        let text = report(&[&from, &to, "--format=json"]);
        let part = Report::parse(&text);
        let heap = part.processes[0].heap();
        assert!(
            is_near(heap.under(function).peak_bytes, size)
                && is_near(heap.under(function).allocated_bytes, size)
        );
        assert!(
            is_near(heap.under("hold").peak_bytes, size) && heap.under(function).live_bytes == 0,
            "{function}"
        );
        let part: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(part["processes"][0]["state"], "running");
        assert_eq!(part["processes"][0]["domains"][0]["resolution"]["peak"], Value::Null);

        let text = report(&[&from, &to, "--domain=heap", "--top=1"]);
        assert!(
            text.contains(function) && text.contains("to within") && text.contains("was highest at"),
            "{text}"
        );
        let folded = report(&[&from, &to, "--format=folded", "--view=peak", "--top=1"]);
        assert!(folded.contains(function), "{folded}");

        let at = format!("--at={:.3}s", began.midpoint(ended));
        assert!(is_near(
            Report::parse(&report(&[&at, "--format=json"])).processes[0].heap().under(function).live_bytes,
            size
        ));
        for file in ["part.pb.gz", "part.html", "part.memtrace"] {
            report(&[&at, "-o", file]);
        }
        assert!(heap_total(&json(&sandbox, &["report", "part.memtrace"]), "live_bytes") > size);
        let counters: Value =
            serde_json::from_str(&report(&[&from, &to, "--format=chrome", "--domain=heap"])).unwrap();
        let highest = list(&counters["traceEvents"])
            .iter()
            .filter_map(|it| it["args"]["bytes"].as_u64())
            .max()
            .unwrap();
        assert!((size..size + 10_000_000).contains(&highest), "{highest}");
    }

    let [from, to] = [held(&whole, "summarize")[1] + 0.2, held(&whole, "reload_model")[0] + 0.4]
        .map(|it| format!("{it:.3}s"));
    let diff = json(&sandbox, &["diff", "out.memtrace", "--from", &from, "--to", &to, "--domain=heap"]);
    assert!(is_near(diff["domains"][0]["stacks"][0]["change_bytes"].as_u64().unwrap(), 60_000_000), "{diff}");

    let started = whole["started_unix_ms"].as_u64().unwrap() as f64 / 1e3;
    let [began, ended] = held(&whole, "export");
    let clock = stdout(
        sandbox
            .command("date")
            .args(["+%T.%N", "-d"])
            .arg(format!("@{}", started + began.midpoint(ended)))
            .env("TZ", "XYZ-9"),
    );
    let text = stdout(
        sandbox
            .ctl(&["report", "out.memtrace", "--domain=heap", "--top=1", "--at", &clock])
            .env("TZ", "XYZ-9"),
    );
    assert!(text.contains("export") && text.contains("XYZ"), "{text}");
}

#[test]
fn a_leak_is_found_only_in_a_window_in_which_it_grew() {
    let sandbox = need!(Sandbox::new());
    let script = "import time\nkept = []\ndef remember():\n    kept.append(bytes(50_000))\n\
                  for step in range(1000):\n    remember() if step < 500 else bytes(50_000)\n    time.sleep(0.01)";
    succeed(&mut sandbox.traced(&["--fast"], &["/usr/bin/python3", "-c", script]));
    let seconds = json(&sandbox, &["report", "out.memtrace"])["taken_ns"].as_f64().unwrap() / 1e9;
    let leaks = |option: &str, share: f64| {
        json(
            &sandbox,
            &["leaks", "out.memtrace", "--domain=heap", option, &format!("{:.3}s", seconds * share)],
        )
    };
    let early = leaks("--to", 0.4);
    assert_eq!(early["leaks"][0]["frames"][0]["function"], "remember", "{early}");
    let late = leaks("--from", 0.7);
    assert!(list(&late["leaks"]).is_empty() && list(&late["not_judged"]).is_empty(), "{late}");
}

#[test]
fn the_times_of_a_run_count_from_its_start() {
    let sandbox = need!(Sandbox::new());
    let _daemon = Daemon::start(&sandbox, &[]);
    succeed(&mut sandbox.ctl(&["run", "-o", "out.memtrace", "--", "sleep", "0.1"]));
    assert_eq!(json(&sandbox, &["report", "out.memtrace"])["processes"][0]["started_ns"], 0);
}

#[test]
fn an_old_file_answers_with_bounds_and_a_bad_window_is_refused() {
    let sandbox = Sandbox::without_root();
    let old = repository().join("tests/formats/v1.memtrace");
    let old = old.to_str().unwrap();
    let whole = json(&sandbox, &["report", old]);
    let at = format!(
        "--at={}ns",
        whole["processes"][1]["started_ns"]
            .as_u64()
            .unwrap()
            .midpoint(whole["processes"][1]["ended_ns"].as_u64().unwrap())
    );
    let half = json(&sandbox, &["report", old, &at]);
    let share = heap_total(&half, "live_bytes") as f64 / heap_total(&whole, "live_bytes") as f64;
    assert!((0.3..0.7).contains(&share), "{share}");
    let text = stdout(&mut sandbox.ctl(&["report", old, &at]));
    assert!(text.contains("≤ marks an upper bound") && text.contains("1. ≤"), "{text}");

    refused(
        &mut sandbox.ctl(&["report", old, "--at=1h"]),
        1,
        &["1h is outside the trace, which runs from 0s"],
    );
    refused(
        &mut sandbox.ctl(&["leaks", old, "--from=2001-01-01"]),
        1,
        &["2001-01-01 00:00:00", "outside the trace"],
    );
    for command in ["report", "diff"] {
        refused(
            &mut sandbox.ctl(&[command, old, "--from=0.05s", "--to=25ms"]),
            1,
            &["ends at 0.025s, before it starts at 0.05s"],
        );
    }
    refused(&mut sandbox.ctl(&["diff", old, "--at=0.5s"]), 1, &["give the earlier as --from"]);
    for words in [&["--at=soon"][..], &["--at=1s", "--to=2s"]] {
        assert_eq!(sandbox.ctl(&["report", old]).args(words).output().unwrap().status.code(), Some(2));
    }
}
