//! Debian's Prometheus and promtool.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
};

use serde_json::Value;

use super::{Background, address, busy, logging};
use crate::support::{Sandbox, Server, repository, stdout, succeed, tool, wait_until};

/// The first query on the operator's page.
fn documented_query() -> String {
    let page = fs::read_to_string(repository().join("docs/operating.md")).unwrap();
    page.split_once("```promql\n").unwrap().1.split_once("```").unwrap().0.into()
}

#[test]
fn prometheus_scrapes_two_daemons_and_the_documented_query_finds_the_growing_process() {
    let one = need!(Sandbox::new());
    let other = need!(Sandbox::new());
    let prometheus = need!(tool("prometheus/usr/bin/prometheus"));
    let promtool = need!(tool("prometheus/usr/bin/promtool"));
    let curl = need!(tool("curl"));
    let awkward = other.path("a\"b\\c\x1b{,");
    symlink(other.program("busy"), &awkward).unwrap();
    let mut large = busy(&one);
    let mut growing = Server::spawn(other.command(awkward).arg("--password=secret"));
    let start = |sandbox, pid| {
        logging(sandbox, &["--heap=off", "--metrics=127.0.0.1:0", "--state-dir=state", "--follow-pid", pid])
    };
    let _daemons = [start(&one, &large.pid.clone()), start(&other, &growing.pid.clone())];
    let targets = [&one, &other].map(|sandbox| address(sandbox, "log", "metrics"));
    large.order("ll");

    let rules = repository().join("packaging/alerts.yml");
    let config = format!(
        "global: {{scrape_interval: 500ms}}\nrule_files: [{rules:?}]\n\
         scrape_configs: [{{job_name: memtrace, static_configs: [{{targets: {targets:?}}}]}}]\n"
    );
    fs::write(one.path("prometheus.yml"), config).unwrap();
    let options =
        ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"];
    let _prometheus = Background::start(&one, "prometheus", one.command(prometheus).args(options));

    let scrape = format!("http://{}/metrics", targets[1]);
    succeed(one.command(curl).args(["-sf", "--noproxy", "*", "-o", "metrics", &scrape]));
    succeed(
        one.command(&promtool).args(["check", "metrics"]).stdin(File::open(one.path("metrics")).unwrap()),
    );
    succeed(one.command(&promtool).args(["check", "rules", "--lint-fatal"]).arg(&rules));
    let metrics = fs::read_to_string(one.path("metrics")).unwrap();
    assert!(!metrics.contains("secret") && metrics.contains(r#"domain="resident""#), "{metrics}");
    // The estimate of the overhead takes a few seconds to appear.
    let rules = fs::read_to_string(rules).unwrap();
    let names = rules.split(|it: char| !it.is_ascii_lowercase() && it != '_');
    for name in names.filter(|name| name.starts_with("memtrace_") && !name.contains("overhead")) {
        assert!(metrics.contains(&format!("# TYPE {name} ")), "an alert uses {name}");
    }

    let url = format!("http://{}", address(&one, "prometheus.log", "msg=\"Listening on\""));
    let ask = |query: &str| {
        let answer = one.command(&promtool).args(["query", "instant", "-o", "json", &url, query]).output();
        serde_json::from_slice::<Vec<Value>>(&answer.unwrap().stdout).unwrap_or_default()
    };
    wait_until("both are scraped", || {
        ask("memtrace_process_rss_bytes and on(instance) memtrace_overhead_ratio").len() == 2
    });
    growing.order("l");
    let query = documented_query();
    let mut found = Vec::new();
    wait_until("the query finds something", || {
        found = ask(&query);
        !found.is_empty()
    });
    let [series] = &found[..] else { panic!("{found:?}") };
    let labels = ["instance", "pid", "name"].map(|label| series["metric"][label].as_str().unwrap());
    assert_eq!(labels, [&targets[1], &growing.pid, r#"a"b\c\u{1b}{,"#]);
    assert!(stdout(&mut other.ctl(&["status"])).contains("OVERHEAD"));
}
