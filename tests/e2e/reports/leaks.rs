//! `leaks` and its finding, on real allocators. `cargo xtask bench leaks` has many more programs.

use super::{json, list};
use crate::support::{Sandbox, succeed};

#[test]
fn a_leak_in_two_workers_and_three_domains_is_one_entry() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&[], &[&sandbox.program("leaking_workers"), "20000"]));
    let found = json(&sandbox, &["leaks", "out.memtrace"]);
    let ([leak], [finding]) = (list(&found["leaks"]), list(&found["findings"])) else { panic!("{found}") };
    assert_eq!((&leak["domain"], &leak["trend"]), (&"heap".into(), &"steady".into()));
    assert_eq!((&leak["frames"][0]["function"], list(&leak["processes"]).len()), (&"remember".into(), 2));
    assert!((leak["bytes_per_minute"].as_f64().unwrap() / 240e6 - 1.0).abs() < 0.2, "{leak}");
    assert!(finding["text"].as_str().unwrap().contains("remember"), "{finding}");
}

#[test]
fn with_the_heap_off_only_a_block_with_its_own_mapping_names_a_line() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.program("leaking_workers");
    let trace = |size| {
        succeed(&mut sandbox.traced(&["--heap=off"], &[&program, size]));
        let found = json(&sandbox, &["leaks", "out.memtrace"]);
        let ([leak], [finding]) = (list(&found["leaks"]), list(&found["findings"])) else {
            panic!("{found}")
        };
        (leak.clone(), finding["text"].as_str().unwrap().to_owned())
    };
    let (leak, text) = trace("20000");
    assert!(leak["domain"] == "resident" && list(&leak["frames"]).is_empty(), "{leak}");
    assert!(text.contains("--heap") && !text.contains("reply"), "{text}");

    let (leak, text) = trace("400000");
    assert!(leak["domain"] == "mapped" && text.contains("remember"), "{leak} {text}");
}
