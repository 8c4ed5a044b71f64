//! `check`. `cargo xtask bench steady` repeats its suite twenty times.

use std::{fs, process::Stdio};

use serde_json::Value;

use super::{HOSTILE, is_tamed, list, trace_hostile};
use crate::support::{Daemon, Sandbox, Server, refused, repository, succeed, text, tool};

/// Its exit status and its output.
fn check(sandbox: &Sandbox, words: &[&str]) -> (i32, String) {
    let output = sandbox.ctl(&["check"]).args(words).output().unwrap();
    (output.status.code().unwrap(), text(&output.stdout) + &text(&output.stderr))
}

#[test]
fn a_test_of_a_pytest_suite_is_judged_at_its_own_peak() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("python-tools/bin/python"));
    fs::copy(repository().join("examples/pytest_suite/test_orders.py"), sandbox.path("test_orders.py"))
        .unwrap();
    for (file, orders) in [("base", "40000"), ("same", "40000"), ("grown", "160000")] {
        succeed(
            sandbox
                .traced(&["--fast"], &[python.to_str().unwrap(), "-m", "pytest", "-q"])
                .env("ORDERS", orders),
        );
        fs::rename(sandbox.path("out.memtrace"), sandbox.path(file)).unwrap();
    }
    let (status, printed) =
        check(&sandbox, &["same", "--baseline=base", "--max-increase=5%", "--max-peak=0.5GB"]);
    assert!(status == 0 && printed.starts_with("ok --max-peak"), "{printed}");

    let (status, printed) =
        check(&sandbox, &["grown", "--baseline=base", "--max-increase", " 5 %", "--format=json"]);
    let verdict: Value = serde_json::from_str(&printed).unwrap();
    let [whole, grown] = list(&verdict["results"]) else { panic!("{verdict}") };
    assert_eq!((status, &verdict["outcome"], &whole["outcome"]), (3, &"failed".into(), &"passed".into()));
    assert_eq!(
        (&grown["function"], &grown["lines"][0]["frame"]["line"]),
        (&"test_export".into(), &11.into())
    );
    for (key, orders) in [("baseline_bytes", 40_000.0), ("bytes", 160_000.0)] {
        assert!((1.0..1.05).contains(&(grown[key].as_f64().unwrap() / orders / 1033.0)), "{grown}");
    }

    assert_eq!(check(&sandbox, &["base", "--match=test_export", "--max-peak=45MB"]).0, 0);
    let (status, printed) = check(&sandbox, &["grown", "--match=test_export", "--max-peak=45MB"]);
    assert!(
        status == 3
            && printed.contains("peaks at 159 MiB. The limit is 42.9 MiB")
            && printed.contains("test_orders.py:11"),
        "{printed}"
    );
    assert_eq!(
        check(&sandbox, &["grown", "--match=test_totals", "--baseline=base", "--max-increase=5%"]).0,
        0
    );
    refused(
        &mut sandbox.ctl(&["check", "grown", "--match=test_exprot", "--max-peak=1G"]),
        1,
        &["no stack has a frame"],
    );
}

#[test]
fn a_leak_fails_even_if_nobody_reads_the_output() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&[], &[&sandbox.program("leaking_workers"), "20000"]));
    for limit in ["--no-leaks", "--max-live=1MiB"] {
        let (status, printed) = check(&sandbox, &["out.memtrace", limit]);
        assert!(status == 3 && printed.starts_with("FAILED") && printed.contains("remember"), "{printed}");
        assert_eq!(check(&sandbox, &["out.memtrace", limit, "--exclude=remember", "--domain=heap"]).0, 0);
    }
    let mut unread =
        sandbox.ctl(&["check", "out.memtrace", "--no-leaks"]).stdout(Stdio::piped()).spawn().unwrap();
    drop(unread.stdout.take());
    assert_eq!(unread.wait().unwrap().code(), Some(3));
}

#[test]
fn it_cannot_tell_after_an_attach_or_with_the_heap_off() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&["--heap=off"], &["true"]));
    let (status, printed) = check(&sandbox, &["out.memtrace", "--max-peak=1G"]);
    assert!(status == 4 && printed.contains("heap_off"), "{printed}");
    assert_eq!(check(&sandbox, &["out.memtrace", "--max-peak=1G", "--domain=resident"]).0, 0);

    let mut server = Server::start(&sandbox);
    let _daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
    server.order("a");
    let (status, printed) = check(&sandbox, &["--max-peak=1G"]);
    assert!(
        status == 4 && printed.starts_with("CAN'T TELL") && printed.contains("attached_late"),
        "{printed}"
    );
    assert_eq!(check(&sandbox, &["--max-peak=1k"]).0, 3);
}

#[test]
fn hostile_names_stay_text() {
    let sandbox = need!(Sandbox::new());
    trace_hostile(&sandbox, 10);
    for format in ["--format=text", "--format=json"] {
        let (status, printed) = check(&sandbox, &["out.memtrace", "--max-peak=0", "--own=2J", format]);
        assert!(status == 3 && is_tamed(&printed) && !printed.contains(HOSTILE), "{printed}");
    }
}

#[test]
fn a_limit_that_is_missing_or_unclear_is_a_usage_error() {
    let sandbox = Sandbox::without_root();
    let refuses = |words: &[&str], why| {
        let (status, printed) = check(&sandbox, words);
        assert!(status == 2 && printed.contains(why), "{printed}");
    };
    refuses(&[], "--max-peak");
    refuses(&["--baseline=b"], "--max-increase");
    refuses(&["--max-increase=5%"], "--baseline");
    refuses(&["--baseline=b", "--max-increase=5"], "write 5% or 5MiB");
    refuses(&["--baseline=b", "--max-increase=nan%"], "give a percentage");
    refuses(&["--max-peak=lots"], "give a size");
}
