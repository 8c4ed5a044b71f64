//! Snapshot files, and the formats that come of them. None of this needs root.

use std::{fs, process::Stdio};

use crate::support::{Report, Sandbox, refused, repository, stdout, succeed, text};

/// A trace of examples/leaky_workers.c, as the first release wrote it.
fn with_version_1() -> Sandbox {
    let sandbox = Sandbox::without_root();
    fs::copy(repository().join("tests/formats/v1.memtrace"), sandbox.path("out.memtrace")).unwrap();
    sandbox
}

#[test]
fn a_file_of_version_1_opens_whole() {
    let report = with_version_1().report();
    let sessions: Vec<_> =
        report.processes.iter().map(|process| process.by("open_session").live_count).collect();
    assert_eq!(sessions, [0, 400, 800, 1200]);
    let stack = report.stacks("open_session")[0];
    assert_eq!(stack.functions()[..3], ["open_session", "handle_request", "main"]);
    assert_eq!((stack.frames[0].line, stack.counters.allocated_bytes), (Some(18), 4000 * 4104));
}

#[test]
fn the_extension_chooses_the_format_and_all_agree() {
    let sandbox = with_version_1();
    for name in ["a.json", "a.folded", "a.txt", "a.memtrace"] {
        assert_eq!(stdout(&mut sandbox.ctl(&["report", "out.memtrace", "--view=allocated", "-o", name])), "");
    }
    let read = |name| fs::read_to_string(sandbox.path(name)).unwrap();
    let total: u64 =
        Report::parse(&read("a.json")).processes.iter().map(|it| it.heap().counters.allocated_bytes).sum();
    let folded: u64 =
        read("a.folded").lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
    assert_eq!(folded, total);
    assert_eq!(stdout(&mut sandbox.ctl(&["report", "a.memtrace", "--view=allocated"])), read("a.txt"));
    refused(&mut sandbox.ctl(&["report", "out.memtrace", "-o", "a.xyz"]), 1, &["--format"]);
}

#[test]
fn top_limits_json_only_if_it_is_given() {
    let sandbox = with_version_1();
    let stacks = |options: &[&str]| {
        stdout(sandbox.ctl(&["report", "out.memtrace", "--format=json"]).args(options))
            .matches("\"frames\"")
            .count()
    };
    assert_eq!([stacks(&[]), stacks(&["--top=2"])], [9, 2]);
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let sandbox = with_version_1();
    let whole = fs::read(sandbox.path("out.memtrace")).unwrap();
    let mut changed = whole.clone();
    changed[100] ^= 1;
    for (contents, fault) in [
        (&whole[..whole.len() / 2], "cut short"),
        (&changed, "checksum"),
        (b"", "not a snapshot"),
        (b"{}", "not a snapshot"),
    ] {
        fs::write(sandbox.path("bad"), contents).unwrap();
        refused(&mut sandbox.ctl(&["report", "bad"]), 1, &["can't read bad", fault]);
    }
    refused(&mut sandbox.ctl(&["report", "missing"]), 1, &["no such file"]);
    succeed(&mut sandbox.ctl(&["report", "out.memtrace"]));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let sandbox = with_version_1();
    let file = "out.memtrace";
    for arguments in [
        &["report", file][..],
        &["report", file, "--format=json"],
        &["report", file, "--format=pprof"],
        &["report", file, "--format=folded", "-o", "/dev/stdout"],
        &["diff", file, file],
        &["leaks", file],
        &["completions", "fish"],
    ] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = sandbox.ctl(arguments).stdout(Stdio::from(writer)).output().unwrap();
        assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), String::new()), "{arguments:?}");
    }
}

#[test]
fn patterns_choose_stacks_and_leave_the_totals() {
    let sandbox = with_version_1();
    let report = |options: &[&str]| stdout(sandbox.ctl(&["report", "out.memtrace"]).args(options));
    let text = report(&["--match=open_sess", r"--exclude=workers\.c:18$", "--top=1"]);
    assert!(text.contains("(heap: 9.43 MiB") && text.contains("leaves 22.8 KiB in 3 stacks"), "{text}");
    assert_eq!(report(&["--match=^open_session$", "--group-by=line", "--format=folded"]).lines().count(), 3);
    refused(&mut sandbox.ctl(&["report", "out.memtrace", "--match=nothing"]), 1, &["no stack", "nothing"]);
    refused(&mut sandbox.ctl(&["report", "out.memtrace", "--host=other"]), 1, &["It has: example"]);
}
