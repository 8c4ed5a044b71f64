//! The HTML report, driven in headless Chromium. tests/page/scenes.js and job.js have what each page must show.

mod job;

use std::{env, fs};

use memtrace_proto::{process::State, *};
use memtrace_report::{Format, Selection};
use prost::Message;

use crate::support::{Sandbox, repository, skip, succeed, text, tool};

const HOSTILE: &str = "</script><img src=x onerror=alert(1)>\"';\n\x1b[2J\u{202e}<!--";
const MIB: u64 = 1 << 20;

fn file(name: &str) -> String {
    repository().join("tests").join(name).to_str().unwrap().into()
}

/// Has memtracectl write a page, and plays a scene on it.
fn play(sandbox: &Sandbox, scene: &str, arguments: &[&str]) {
    succeed(sandbox.ctl(arguments).args(["-o", "page.html"]));
    play_on_page(sandbox, scene);
}

fn play_on_page(sandbox: &Sandbox, scene: &str) {
    let node = need!(tool("node"));
    let chromium = need!(tool("chromium"));
    if !repository().join("node_modules/playwright-core").exists() {
        need!(skip("it needs playwright-core, which `cargo xtask test` installs"))
    }
    let mut node = sandbox.command(node);
    succeed(node.args([&file("page/scenes.js"), scene, "page.html", "out.json"]).env("CHROMIUM", chromium));
}

fn trace_hostile(sandbox: &Sandbox, mebibytes: &str) {
    let command = ["/usr/bin/python3", &file("page/hostile.py"), HOSTILE, mebibytes];
    let output = sandbox.traced(&[], &command).output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", text(&output.stderr));
}

/// For what only a merge, another machine or an out-of-memory kill would bring about.
fn save(sandbox: &Sandbox, snapshot: &Snapshot) {
    let piece = snapshot.encode_to_vec();
    let [version, length, checksum, end] =
        [1, piece.len() as u32, crc32fast::hash(&piece), 0].map(u32::to_le_bytes);
    let contents = [&b"MEMTRACE"[..], &version, &length, &checksum, &piece, &end, &checksum].concat();
    fs::write(sandbox.path("out.memtrace"), contents).unwrap();
}

/// Plays a scene on the made-up job, with these findings in place of those that a report would look for.
fn play_job(scene: &str, findings: impl Fn(&Snapshot) -> Findings) {
    let mut snapshot = job::snapshot(100 * MIB);
    let selection = Selection::default();
    selection.apply(&mut snapshot, Format::Html).unwrap();
    snapshot.info.as_mut().unwrap().findings = Some(findings(&snapshot));
    let sandbox = Sandbox::without_root();
    let mut page = fs::File::create(sandbox.path("page.html")).unwrap();
    memtrace_report::write(snapshot, Format::Html, &selection, &mut page).unwrap();
    play_on_page(&sandbox, scene);
}

#[test]
fn a_crowded_job_leads_with_its_findings_by_mouse_keyboard_and_link_at_any_width() {
    play_job("job", |snapshot| Findings { findings: job::findings(snapshot), all_clear: String::new() });
}

#[test]
fn a_drag_chooses_the_window_of_each_spike_and_the_link_keeps_it() {
    let sandbox = need!(Sandbox::new());
    succeed(&mut sandbox.traced(&[], &["/usr/bin/python3", &file("programs/three_spikes.py")]));
    succeed(&mut sandbox.ctl(&["report", "out.memtrace", "--domain=heap", "-o", "out.json"]));
    play(&sandbox, "spikes", &["report", "out.memtrace"]);
}

#[test]
fn a_job_with_no_findings_says_so_and_opens_on_the_gpu_that_ran_out() {
    play_job("jobGpu", |_| Findings { findings: Vec::new(), all_clear: "Nothing stands out.".into() });
}

#[test]
fn a_diff_counts_the_stacks_that_did_not_change_and_has_every_gap() {
    let sandbox = Sandbox::without_root();
    save(&sandbox, &job::snapshot(40 * MIB));
    fs::rename(sandbox.path("out.memtrace"), sandbox.path("before.memtrace")).unwrap();
    save(&sandbox, &job::snapshot(100 * MIB));
    play(&sandbox, "jobDiff", &["diff", "before.memtrace", "out.memtrace"]);
    play(&sandbox, "jobDiffOfOneStack", &["diff", "before.memtrace", "out.memtrace", "--top=1"]);
}

#[test]
fn a_reader_clicks_searches_and_switches_views_and_hostile_names_stay_text() {
    let sandbox = need!(Sandbox::new());
    trace_hostile(&sandbox, "40");
    succeed(&mut sandbox.ctl(&["report", "out.memtrace", "-o", "out.json"]));
    play(&sandbox, "trace", &["report", "out.memtrace"]);
}

#[test]
fn a_diff_of_two_runs_shows_what_grew_and_what_shrank() {
    let sandbox = need!(Sandbox::new());
    trace_hostile(&sandbox, "20");
    fs::rename(sandbox.path("out.memtrace"), sandbox.path("before.memtrace")).unwrap();
    trace_hostile(&sandbox, "40");
    play(&sandbox, "diff", &["diff", "before.memtrace", "out.memtrace"]);
}

#[test]
fn a_gpu_has_its_segments_and_its_error() {
    let sandbox = need!(Sandbox::new());
    let torches = env::var_os("MEMTRACE_TEST_TORCHES").and_then(|list| env::split_paths(&list).next());
    let torch = need!(torches.or_else(|| skip("it needs PyTorch, which `cargo xtask test` installs")));
    let python = torch.join("bin/python");
    let mut traced = sandbox.traced(&["--heap=off"], &[python.to_str().unwrap(), &file("cuda/allocator.py")]);
    succeed(traced.env("LD_LIBRARY_PATH", torch.join("standin")));
    play(&sandbox, "gpu", &["report", "out.memtrace"]);
    play(&sandbox, "gpuUnchanged", &["diff", "out.memtrace", "out.memtrace"]);
}

#[test]
fn a_hundred_thousand_stacks_stay_under_ten_megabytes() {
    let sandbox = need!(Sandbox::new());
    let program = sandbox.build("../page/many_stacks.c", "many_stacks", &[]);
    succeed(&mut sandbox.traced(&[], &[&program]));
    let page = succeed(&mut sandbox.ctl(&["report", "out.memtrace", "--format=html"])).stdout;
    assert!(page.len() < 10_000_000, "{}", page.len());
    play(&sandbox, "manyStacks", &["report", "out.memtrace"]);
}

#[test]
fn a_file_of_version_1_opens() {
    play(&Sandbox::without_root(), "version1", &["report", &file("formats/v1.memtrace")]);
}

#[test]
fn a_snapshot_of_nothing_says_so() {
    let sandbox = Sandbox::without_root();
    save(&sandbox, &Snapshot { info: Some(Info { taken_ns: 1, ..Info::default() }), ..Snapshot::default() });
    play(&sandbox, "empty", &["report", "out.memtrace"]);
}

#[test]
fn a_kill_a_footprint_labels_kinds_and_estimates_are_shown() {
    let level = |bytes| {
        Some(Timeline {
            interval_ns: 1 << 20,
            start_ns: vec![0],
            max_bytes: vec![bytes],
            end_bytes: vec![bytes],
        })
    };
    let live = |live_bytes| Some(Counters { live_bytes, live_count: 1, ..Counters::default() });
    let kinds = [("anonymous", 20 * MIB), ("copied", 10 * MIB)];
    let process = Process {
        id: 1,
        pid: 7,
        command: vec![HOSTILE.into()],
        state: State::Exited.into(),
        exit_signal: Some(9),
        oom_killed: true,
        ended_ns: Some(1 << 30),
        copies: 4,
        host: "node-7".into(),
        unit: "db.service".into(),
        cgroup: HOSTILE.into(),
        container_id: "0123456789abcdef".into(),
        gaps: vec![Gap { kind: HOSTILE.into(), detail: HOSTILE.into() }],
        rss: level(100 * MIB),
        footprint: Some(Footprint {
            rss_bytes: 100 * MIB,
            heap_live_bytes: Some(60 * MIB),
            heap_untouched_bytes: 10 * MIB,
            file_bytes: 52 * MIB,
            unexplained_bytes: -2 << 20,
            ..Footprint::default()
        }),
        domains: vec![Domain {
            name: "resident".into(),
            estimated: true,
            counters: live(30 * MIB),
            timeline: level(30 * MIB),
            kinds: kinds.map(|(kind, live_bytes)| KindTotal { kind: kind.into(), live_bytes }).into(),
            ..Domain::default()
        }],
        ..Process::default()
    };
    let snapshot = Snapshot {
        info: Some(Info { host: HOSTILE.into(), lost_events: 5, folded_processes: 2, ..Info::default() }),
        processes: vec![process],
        frames: vec![Frame {
            function: Some(HOSTILE.into()),
            module: Some(HOSTILE.into()),
            ..Frame::default()
        }],
        stacks: vec![Stack {
            frames: vec![0],
            truncation: HOSTILE.into(),
            by_frame_pointers: true,
            ..Stack::default()
        }],
        usages: kinds
            .map(|(kind, bytes)| Usage { kind: kind.into(), counters: live(bytes), ..Usage::default() })
            .into(),
        details: Vec::new(),
        file: Vec::new(),
    };
    let sandbox = Sandbox::without_root();
    save(&sandbox, &snapshot);
    play(&sandbox, "everyField", &["report", "out.memtrace"]);
}
