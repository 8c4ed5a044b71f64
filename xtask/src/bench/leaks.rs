//! How often the first finding names a planted leak, and how often a healthy program gets one, on `tests/labelled`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::{Bench, attached::Attached, items, verdict};
use crate::shell::{Run, workspace};

/// An attach begins once the program has run for this long, and takes its snapshot after the second time.
const ATTACH: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(9)];

/// Where a leak has been planted.
enum Cause {
    /// `LEAK` ends this line.
    Line(u64),
    /// `LEAK in NAME`, for a JIT's frames, which have no line of their own.
    Function(String),
}

/// A program, and what its comments say of it.
struct Program {
    source: PathBuf,
    name: String,
    /// `None` if it is healthy.
    cause: Option<Cause>,
    is_held_out: bool,
    /// The daemon's options, and `attach` if it doesn't launch the program.
    tracing: Vec<String>,
}

impl Program {
    /// `None` for a file that has no label, and that the programs share.
    fn read(source: PathBuf) -> anyhow::Result<Option<Self>> {
        let text = fs::read_to_string(&source)?;
        let name = source.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let field = |key: &str| text.lines().find_map(|line| Some(line.split_once(key)?.1.trim()));
        let Some(label) = field("Label:") else { return Ok(None) };
        let cause = (1..).zip(text.lines()).find_map(|(number, line)| {
            let function = line.split_once(" LEAK")?.1.strip_prefix(" in ");
            Some(function.map_or(Cause::Line(number), |name| Cause::Function(name.into())))
        });
        ensure!(
            label == if cause.is_some() { "leak" } else { "healthy" },
            "{name}'s label and its mark disagree"
        );
        let is_held_out = field("Part:").with_context(|| format!("{name} has no part"))? == "held out";
        let tracing = field("Trace:").unwrap_or_default().split_whitespace().map(Into::into).collect();
        Ok(Some(Self { source, name, cause, is_held_out, tracing }))
    }

    /// Builds it in `folder`, and returns the words that run it there.
    fn build(&self, folder: &Path) -> anyhow::Result<Vec<String>> {
        let (stem, extension) = self.name.split_once('.').context("a program has no extension")?;
        let source = self.source.to_string_lossy();
        let binary = format!("./{stem}");
        let (build, run): (&[&str], &[&str]) = match extension {
            "c" => (&["cc", "-g", "-w", "-o", stem], &[&binary]),
            "cpp" => (&["c++", "-g", "-w", "-o", stem], &[&binary]),
            "rs" => (&["rustc", "-g", "--edition=2024", "-o", stem], &[&binary]),
            "py" => (&[], &["/usr/bin/python3", "-B", &source]),
            "js" => (&[], &["node", "--perf-basic-prof", "--interpreted-frames-native-stack", &source]),
            "java" => (
                &["javac", "-d", "."],
                &[
                    "java",
                    "-XX:+PreserveFramePointer",
                    "-XX:+UnlockDiagnosticVMOptions",
                    "-XX:+DumpPerfMapAtExit",
                    stem,
                ],
            ),
            _ => bail!("{} is in a language that the benchmark can't build", self.name),
        };
        if let [compiler, options @ ..] = build {
            Command::new(compiler).args(options).arg(&self.source).current_dir(folder).read()?;
        }
        Ok(run.iter().map(|&word| word.into()).collect())
    }

    /// Leaves its trace in the bench's last file.
    fn trace(&self, bench: &Bench) -> anyhow::Result<()> {
        let folder = bench.scratch.path();
        let words = self.build(folder)?;
        let options = Vec::from_iter(self.tracing.iter().map(String::as_str));
        let ["attach", options @ ..] = &options[..] else {
            return bench.traced(&options)?.args(words).current_dir(folder).read().map(drop);
        };
        let mut target =
            Command::new(&words[0]).args(&words[1..]).current_dir(folder).stdout(Stdio::null()).spawn()?;
        thread::sleep(ATTACH[0]);
        let output = format!("--output={}", bench.last_file().display());
        let traced = Attached::to(bench, &target, &[options, &[&output]].concat()).and_then(|mut daemon| {
            thread::sleep(ATTACH[1]);
            daemon.end("TERM")
        });
        target.wait()?;
        traced
    }

    /// Whether the first finding names the planted cause or, for a healthy program, whether none speaks of a leak.
    fn is_judged_right(&self, report: &Value) -> bool {
        let is_of_leak = |it: &&Value| it["kind"] == "leak" || it["kind"] == "python_objects";
        let Some(cause) = &self.cause else { return !items(&report["findings"]).any(|it| is_of_leak(&it)) };
        let first = items(&report["findings"]).next().filter(is_of_leak);
        let text = first.and_then(|it| it["text"].as_str()).unwrap_or_default();
        // The sentence names its line as `function (file:line)`, before the process.
        match cause {
            Cause::Line(line) => text.contains(&format!("({}:{line})", self.name)),
            Cause::Function(name) => text.split(" pid ").next().is_some_and(|it| it.contains(name)),
        }
    }
}

/// With `MEMTRACE_TRACES`, the traces are kept in that folder, and those that are there already are used again.
pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let folder = env::var_os("MEMTRACE_TRACES").map_or(bench.scratch.path().into(), PathBuf::from);
    fs::create_dir_all(&folder)?;
    let mut programs = Vec::new();
    for entry in fs::read_dir(workspace().join("tests/labelled"))? {
        let path = entry?.path();
        programs.extend(if path.is_file() { Program::read(path)? } else { None });
    }
    programs.sort_by(|a, b| (a.is_held_out, &a.name).cmp(&(b.is_held_out, &b.name)));

    println!("\nThe findings of {} model-labelled programs", programs.len());
    let mut results = Vec::new();
    for program in &programs {
        let file = folder.join(&program.name).with_extension("memtrace");
        if !file.exists() {
            program.trace(bench)?;
            fs::copy(bench.last_file(), &file)?;
        }
        let mut leaks = Command::new(bench.programs.join("memtracectl"));
        let report: Value = serde_json::from_str(&leaks.args(["leaks", "--format=json"]).arg(file).read()?)?;
        ensure!(report["lost_events"] == 0, "{} has lost {} events", program.name, report["lost_events"]);
        let is_right = program.is_judged_right(&report);
        let outcome = match (program.cause.is_some(), is_right) {
            (true, true) => "cause first",
            (true, false) => "MISSED",
            (false, true) => "no alarm",
            (false, false) => "FALSE ALARM",
        };
        let part = if program.is_held_out { "held out" } else { "tuning" };
        println!("  {:24}{part:10}{outcome:13}{} growing", program.name, items(&report["leaks"]).count());
        results.push((program, is_right));
    }

    println!("\n  {:12}{:20}false alarms", "", "cause first");
    for (title, parts) in [("tuning", &[false][..]), ("held out", &[true]), ("together", &[false, true])] {
        let tally = |leaks: bool, right: bool| {
            let chosen = results
                .iter()
                .filter(|(it, _)| parts.contains(&it.is_held_out) && it.cause.is_some() == leaks);
            let all = chosen.clone().count();
            let some = chosen.filter(|(_, is_right)| *is_right == right).count();
            let percent = 100.0 * some as f64 / all as f64;
            (format!("{some} of {all} ({percent:.0}%)"), percent)
        };
        let (first, first_percent) = tally(true, true);
        let (alarms, alarm_percent) = tally(false, false);
        println!("  {title:12}{first:20}{alarms}");
        if parts.len() == 2 {
            verdict("the cause first in 90%", first_percent >= 90.0);
            verdict("false alarms in under 10%", alarm_percent < 10.0);
        }
    }
    Ok(())
}
