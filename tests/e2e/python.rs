//! Python frames, in every interpreter that `cargo xtask test` has found or installed.

use std::{cmp::Reverse, collections::HashMap, fs};

use crate::support::{Daemon, Report, Sandbox, Server, Stack, pythons, repository, stdout, succeed, tool};

/// A function, a file and a line.
type Place = (String, String, Option<u32>);

fn program(name: &str) -> String {
    repository().join("tests/programs").join(name).to_str().unwrap().into()
}

/// The place that the comment `# line: FUNCTION` marks.
fn marked_line(file: &str, function: &str) -> Place {
    let line = fs::read_to_string(file)
        .unwrap()
        .lines()
        .position(|line| line.ends_with(&format!("# line: {function}")));
    (function.into(), file.into(), line.map(|index| index as u32 + 1))
}

fn places(stack: &Stack) -> Vec<Place> {
    let python = stack.frames.iter().filter(|frame| frame.kind == "python");
    python.map(|frame| (frame.function.clone().unwrap(), frame.file.clone().unwrap(), frame.line)).collect()
}

/// The stacks that have allocated about `size` bytes at a time. A bytearray adds a few.
fn of_size(report: &Report, size: u64) -> Vec<&Stack> {
    let stacks = report.processes.iter().flat_map(|process| &process.heap().stacks);
    stacks
        .filter(|it| {
            (size..size + 64).contains(&(it.counters.allocated_bytes / it.counters.allocated_count.max(1)))
        })
        .collect()
}

/// Whether a free-threaded build, whose objects never come from malloc.
fn is_free_threaded(python: &str) -> bool {
    stdout(std::process::Command::new(python).arg("-VV")).contains("free-threading")
}

#[test]
fn stacks_equal_the_interpreters_own() {
    let sandbox = need!(Sandbox::new());
    let marker = sandbox.build("marker.c", "marker.so", &["-shared", "-fPIC"]);
    for python in pythons() {
        let printed = stdout(
            sandbox.traced(&[], &[&python, &program("python_stacks.py"), &marker]).env("PYTHONUTF8", "1"),
        );
        let mut expected: HashMap<Vec<Place>, (u64, u64)> = HashMap::new();
        for (size, stack) in serde_json::from_str::<HashMap<u64, Vec<Place>>>(&printed).unwrap() {
            let (count, bytes) = expected.entry(stack).or_default();
            (*count, *bytes) = (*count + 1, *bytes + size);
        }
        assert!(expected.len() > 300);

        let report = sandbox.report();
        let mut found: HashMap<_, (u64, u64)> = HashMap::new();
        for stack in report.stacks("marked") {
            let (count, bytes) = found.entry(places(stack)).or_default();
            (*count, *bytes) =
                (*count + stack.counters.allocated_count, *bytes + stack.counters.allocated_bytes);
        }
        for (stack, figures) in &expected {
            let strangers =
                || found.keys().filter(|it| !expected.contains_key(*it)).take(2).collect::<Vec<_>>();
            assert_eq!(found.get(stack), Some(figures), "{python}: {stack:?}\nbut we have {:?}", strangers());
        }
        assert_eq!(found.len(), expected.len(), "{python}");

        let shown = |stack: &&Stack| {
            let ours = |name: &&str| {
                ["marked", "mark", "called_back", "call_back", "main", "<module>"].contains(name)
            };
            let frames = stack.frames.iter().filter(|frame| !frame.internal);
            frames.filter_map(|frame| frame.function.as_deref()).filter(ours).collect::<Vec<_>>().join(" ")
        };
        let merged: Vec<_> = report.stacks("marked").iter().map(shown).collect();
        assert!(
            merged.iter().any(|it| it.starts_with("marked mark called_back call_back main <module>")),
            "{python}"
        );
        // A generator that is thrown into has no evaluator, and must not shift the frames outside it.
        assert_eq!(merged.iter().find(|it| it.contains("call_back called_back")), None, "{python}");
        // Only native stacks may be cut: before 3.11, deep recursion in Python is deep recursion in C.
        let mut cuts = report.stacks("marked").into_iter().filter_map(|stack| stack.truncation.as_deref());
        assert_eq!(cuts.find(|cut| !cut.contains("256 native frames")), None, "{python}");
    }
}

#[test]
fn every_kind_of_worker_has_its_lines_and_a_label() {
    let sandbox = need!(Sandbox::new());
    let script = program("python_workers.py");
    for python in crate::support::some_pythons().iter().filter(|python| !is_free_threaded(python)) {
        let report = sandbox.trace(&[python, &script]);
        let tasks: Vec<_> = of_size(&report, 777_777)
            .iter()
            .map(|stack| places(stack).into_iter().next().unwrap_or_else(|| panic!("{python}: {stack:?}")))
            .collect();
        assert_eq!(tasks, vec![marked_line(&script, "task"); 3 * (2 + 2 * 2) + 2], "{python}");

        let listed = stdout(&mut sandbox.ctl(&["report", "out.memtrace"]));
        assert!(listed.contains("resource tracker") && !listed.contains("from multiprocessing"), "{listed}");
        let labelled = |end: &str| {
            report.processes.iter().filter(|it| it.label.as_ref().is_some_and(|it| it.ends_with(end))).count()
        };
        let labels = ["worker: task (python_workers.py)", "worker: manager (python_workers.py)"];
        assert_eq!(labels.map(labelled), [19, 6], "{python}");
    }
}

/// No registry has a tail-calling build. This gives an ordinary one's evaluator the names that such a build's handlers have.
#[test]
fn the_handlers_of_a_tail_calling_interpreter_stand_for_its_evaluator() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("python-3.15/bin/python"));
    let renames = ["", ".cold"]
        .map(|part| format!("--redefine-sym=_PyEval_EvalFrameDefault{part}=_TAIL_CALL_CALL{part}"));
    succeed(sandbox.command("objcopy").arg("--strip-debug").args(renames).arg(&python).arg("python3"));
    let mut traced =
        sandbox.traced(&[], &["./python3", "-c", "def keep(): return bytearray(555_555)\nkept = keep()"]);
    succeed(traced.env("PYTHONHOME", python.ancestors().nth(2).unwrap()));
    let report = sandbox.report();
    let [stack] = of_size(&report, 555_555)[..] else { panic!("{report:?}") };
    assert_eq!(
        Vec::from_iter(places(stack).into_iter().map(|it| (it.0, it.2))),
        [("keep".into(), Some(1)), ("<module>".into(), Some(2))]
    );
    assert!(stack.functions().iter().any(|it| it.starts_with("_TAIL_CALL_")), "{stack:?}");
}

#[test]
fn attaching_to_a_running_interpreter_gives_lines() {
    let sandbox = need!(Sandbox::new());
    let script = program("python_server.py");
    for python in pythons().iter().filter(|python| !is_free_threaded(python)) {
        let mut server = Server::spawn(sandbox.command(python).arg(&script));
        let daemon = Daemon::start(&sandbox, &["--follow-pid", &server.pid]);
        server.order("");
        let report = daemon.snapshot();
        let [stack] = of_size(&report, 555_555)[..] else { panic!("{python}: {report:?}") };
        assert_eq!(
            (places(stack).remove(0), report.gap_kinds()),
            (marked_line(&script, "serve"), vec!["attached_late"])
        );
    }
}

#[test]
fn the_example_shows_four_workers_with_their_lines() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("python-tools/bin/python"));
    sandbox
        .trace(&[python.to_str().unwrap(), repository().join("examples/spawn_workers.py").to_str().unwrap()]);
    let report =
        |options: &[&str]| stdout(sandbox.ctl(&["report", "out.memtrace", "--view=allocated"]).args(options));
    assert_eq!(report(&["--top=0"]).matches("python worker: work (spawn_workers.py)").count(), 4);
    let folded = report(&["--format=folded"]);
    for line in ["work (spawn_workers.py:10) ", "work (spawn_workers.py:11) "] {
        assert_eq!(folded.matches(line).count(), 4, "{line}");
    }

    let has = |frames: &str| {
        let folded = report(&["--format=folded", "--frames", frames]);
        let in_work = |name| folded.lines().any(|line| line.contains(";work (spawn") && line.contains(name));
        [
            in_work(""),
            folded.contains("_PyEval_EvalFrameDefault;<module>"),
            in_work("_PyEval"),
            folded.contains("Py_BytesMain"),
        ]
    };
    assert_eq!(has("merged"), [true, false, false, true]);
    assert_eq!(has("python"), [true, false, false, false]);
    assert_eq!(has("native"), [false, false, false, true]);
    assert_eq!(has("all"), [true; 4]);
    assert!(
        !folded.lines().any(|line| line.contains("spawn_workers.py:") && line.contains("frozen importlib"))
    );
}

#[test]
fn the_report_says_when_small_objects_are_hidden_and_the_remedy_works() {
    let sandbox = need!(Sandbox::new());
    for python in pythons() {
        let run = |allocator: &str| {
            let command = [&python, "-c", "def small(): return [str(n) for n in range(50_000)]\nsmall()"];
            succeed(sandbox.traced(&[], &command).env("PYTHONMALLOC", allocator));
            let report = sandbox.report();
            let text = stdout(&mut sandbox.ctl(&["report", "out.memtrace"]));
            let stacks = report.processes.iter().flat_map(|process| &process.heap().stacks);
            let blocks: u64 = stacks
                .filter(|it| it.functions().contains(&"small"))
                .map(|it| it.counters.allocated_count)
                .sum();
            (blocks >= 49_000, text.contains("--python-objects"))
        };
        assert_eq!(run("default"), (false, true), "{python}");
        if !is_free_threaded(&python) {
            assert_eq!(run("malloc"), (true, false), "{python}");
        }
    }
}

#[test]
fn an_embedded_interpreter_is_read_and_its_host_is_shown() {
    let sandbox = need!(Sandbox::new());
    let config = need!(tool("/usr/bin/python3-config"));
    let flags = |option: &[&str]| stdout(sandbox.command(&config).args(option));
    let includes = flags(&["--includes"]);
    let shared = flags(&["--ldflags", "--embed"]);
    let archive = fs::read_dir(flags(&["--configdir"]).trim()).unwrap().map(|entry| entry.unwrap().path());
    let archive = archive.into_iter().find(|path| path.to_str().unwrap().ends_with("-pic.a")).unwrap();
    for link in [shared, format!("{} -lm -lz -lexpat", archive.display())] {
        let flags: Vec<_> = includes.split_whitespace().chain(link.split_whitespace()).collect();
        sandbox.trace(&[&sandbox.build("embed.c", "embed", &flags)]);
        let folded =
            stdout(&mut sandbox.ctl(&["report", "out.memtrace", "--format=folded", "--view=allocated"]));
        let line = folded
            .lines()
            .find(|line| line.ends_with(" 333334"))
            .unwrap_or_else(|| panic!("{link}: {folded}"));
        let order =
            [";main;host;", "<module> (<string>:3);embedded (<string>:2)"].map(|frames| line.find(frames));
        assert!(order[0].is_some() && order.is_sorted() && !line.contains("_PyEval"), "{line}");
    }
}

#[test]
fn code_in_one_subinterpreter_is_not_taken_for_that_of_the_last() {
    let sandbox = need!(Sandbox::new());
    let script = "import _interpreters as all\nfor n in range(8):\n one = all.create(); \
                  all.run_string(one, '\\n' * n + 'bytearray(666_666)'); all.destroy(one)";
    let has_them = |python: &&String| {
        sandbox.command(python).args(["-c", "import _interpreters"]).output().unwrap().status.success()
    };
    for python in pythons().iter().filter(has_them).filter(|python| !is_free_threaded(python)) {
        let report = sandbox.trace(&[python, "-c", script]);
        let mut lines: Vec<_> =
            of_size(&report, 666_666).iter().map(|stack| places(stack)[0].2.unwrap()).collect();
        lines.sort();
        assert_eq!(lines, [1, 2, 3, 4, 5, 6, 7, 8], "{python}");
    }
}

#[test]
fn an_unknown_version_gets_native_stacks_and_a_gap() {
    let sandbox = need!(Sandbox::new());
    let report = sandbox.trace(&[&sandbox.program("future_python")]);
    let [gap] = &report.processes[0].gaps[..] else { panic!("{report:?}") };
    assert!(gap.kind == "python_unreadable" && gap.detail.contains("Python 3.99"), "{gap:?}");
    assert_eq!(report.by("Py_InitializeEx").live_bytes, 1234);
}

#[test]
fn a_stack_of_more_than_256_python_frames_says_so() {
    let sandbox = need!(Sandbox::new());
    for python in pythons().iter().filter(|python| !is_free_threaded(python)) {
        let report = sandbox.trace(&[
            python,
            "-c",
            "def down(n): return down(n - 1) if n else bytearray(444_444)\ndown(300)",
        ]);
        let stack = of_size(&report, 444_444)[0];
        assert_eq!(
            (places(stack).len(), stack.truncation.as_deref()),
            (256, Some("it has more than 256 Python frames"))
        );
    }
}

#[test]
fn the_five_largest_lines_at_the_peak_agree_with_memray() {
    let sandbox = need!(Sandbox::new());
    let python = need!(tool("memray/bin/python"));
    let python = python.to_str().unwrap();
    let script = program("dataframes.py");
    succeed(sandbox.command(python).args(["-m", "memray", "run", "--output=memray.bin", &script]));
    let theirs = stdout(sandbox.command(python).args([&program("memray_peak.py"), "memray.bin"]));
    let theirs: Vec<(String, u64)> = serde_json::from_str(&theirs).unwrap();

    let mut lines = HashMap::<_, u64>::new();
    for stack in &sandbox.trace(&[python, &script]).processes[0].heap().stacks {
        if let Some((_, file, Some(line))) = places(stack).first() {
            *lines.entry(format!("{file}:{line}")).or_default() += stack.counters.peak_bytes;
        }
    }
    let mut ours: Vec<_> = lines.iter().collect();
    ours.sort_by_key(|&(_, bytes)| Reverse(bytes));
    assert_eq!(theirs.len(), 5);
    // By rank as well as by line, since lines of nearly one size may change places.
    for ((line, bytes), (_, at_rank)) in theirs.iter().zip(&ours) {
        for found in [lines.get(line).unwrap_or(&0), at_rank] {
            assert!(
                (*found as f64 / *bytes as f64 - 1.0).abs() < 0.05,
                "memray: {theirs:#?}\nwe: {:#?}",
                &ours[..7]
            );
        }
    }
}

again_with_fast!(
    stacks_equal_the_interpreters_own,
    every_kind_of_worker_has_its_lines_and_a_label,
    the_example_shows_four_workers_with_their_lines,
    an_embedded_interpreter_is_read_and_its_host_is_shown,
    code_in_one_subinterpreter_is_not_taken_for_that_of_the_last,
    an_unknown_version_gets_native_stacks_and_a_gap,
    a_stack_of_more_than_256_python_frames_says_so,
    the_five_largest_lines_at_the_peak_agree_with_memray,
);
