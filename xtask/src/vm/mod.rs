//! The end-to-end tests, or any command, on the oldest kernel that memtrace supports and on later ones.

mod debian;
mod guest;
mod relay;
mod share;

use std::{ffi::OsString, path::PathBuf, process::Command, thread, time::Duration};

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use self::guest::Guest;
use crate::{
    setup,
    shell::{Run, cargo, joined, workspace},
    test,
};

const KERNELS: [&str; 3] = ["6.1", "6.12", "7.2"];

const PREEMPTION_MODES: [&str; 4] = ["none", "voluntary", "lazy", "full"];

/// The kernel swaps perf contexts only between tasks on one CPU, so these also run in a guest that has no other.
const DEEP_TREES: &[&str] = &["tree::a_chain_of", "tree::daemons_that_outlive"];

/// With those, what CI runs: the tests that need a guest, and one for each thing that depends on the kernel.
/// Each daemon that a test starts takes about five seconds there.
const CORE: &[&str] = &[
    "guest::",
    "attach::covers_existing_threads",
    "errors::doctor",
    "faults::targets::a_seccomp_filter",
    "heap::counts_each_function",
    "held_files::an_unloaded",
    "preemption::no_uprobe",
    "python::attaching_to_a_running",
    "stacks::hard_stacks_are_whole_with_no_frame",
];

const CORE_LIMIT: Duration = Duration::from_mins(20);
const LIMIT: Duration = Duration::from_hours(4);

#[derive(Default)]
struct Options {
    kernels: Vec<&'static str>,
    cpus: Option<u32>,
    preempt: Option<&'static str>,
    core: bool,
    filters: Vec<OsString>,
    command: Option<Vec<OsString>>,
}

impl Options {
    fn parse(arguments: &[OsString]) -> anyhow::Result<Self> {
        let mut options = Self::default();
        let mut words = arguments.iter();
        while let Some(word) = words.next() {
            let text = word.to_string_lossy();
            let (name, attached) = text.split_once('=').map_or((&*text, None), |(name, it)| (name, Some(it)));
            let mut value = || attached.or_else(|| words.next()?.to_str()).unwrap_or_default();
            match name {
                "--kernel" => {
                    let wanted = value();
                    let kernel = KERNELS.into_iter().find(|series| *series == wanted);
                    options.kernels.push(
                        kernel.with_context(|| format!("--kernel takes one of {}", KERNELS.join(", ")))?,
                    );
                }
                "--cpus" => {
                    let cpus = value().parse().ok().filter(|cpus| (1..=64).contains(cpus));
                    options.cpus = Some(cpus.context("--cpus takes a number from 1 to 64")?);
                }
                "--preempt" => {
                    let wanted = value();
                    let mode = PREEMPTION_MODES.into_iter().find(|mode| *mode == wanted);
                    let modes = PREEMPTION_MODES.join(", ");
                    options.preempt = Some(mode.with_context(|| format!("--preempt takes one of {modes}"))?);
                }
                "--core" => options.core = true,
                "--" => options.command = Some(words.by_ref().cloned().collect()),
                _ if name.starts_with('-') => bail!("vm has no option {name}. See `cargo xtask help`"),
                _ => options.filters.push(word.clone()),
            }
        }
        if options.kernels.is_empty() {
            options.kernels = KERNELS.into();
        }
        options.kernels.sort_unstable();
        options.kernels.dedup();
        Ok(options)
    }

    /// Full preemption is the hardest on the probes. 6.1 keeps Debian's default, so that one guest has it.
    fn preempt(&self, series: &str) -> &'static str {
        self.preempt.unwrap_or(if series == "6.1" { "voluntary" } else { "full" })
    }
}

/// Returns the status to exit with.
pub fn run(arguments: &[OsString]) -> anyhow::Result<u8> {
    let options = Options::parse(arguments)?;
    let Some(words) = &options.command else {
        setup::build_tools()?;
        return run_tests(&options, &test::environment(false)?).map(|()| 0);
    };
    ensure!(!options.core && options.filters.is_empty(), "give either tests or a command, not both");
    let (program, arguments) = words.split_first().context("there is no command after --")?;
    let mut worst = 0;
    for &series in &options.kernels {
        let guest = Guest {
            series,
            preempt: options.preempt(series),
            cpus: options.cpus.unwrap_or(2),
            limit: LIMIT,
            is_labelled: false,
        };
        worst = worst.max(guest.run(Command::new(program).args(arguments))?);
    }
    Ok(worst)
}

/// The core set, on each kernel.
pub fn core(environment: &test::Environment) -> anyhow::Result<()> {
    run_tests(&Options { kernels: KERNELS.into(), core: true, ..Options::default() }, environment)
}

fn build_tests() -> anyhow::Result<PathBuf> {
    let mut build = cargo(&["test", "--release", "--locked", "--test", "e2e", "--no-run"]);
    let messages = build.arg("--message-format=json-render-diagnostics").read()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let tests =
        messages.find(|message| message["target"]["name"] == "e2e" && message["executable"].is_string());
    Ok(tests.as_ref().and_then(|it| it["executable"].as_str()).context("cargo built no tests")?.into())
}

fn run_tests(options: &Options, environment: &test::Environment) -> anyhow::Result<()> {
    let tests = build_tests()?;
    let mut rounds = vec![(options.cpus.unwrap_or(2), options.filters.clone())];
    if options.core {
        rounds[0].1.extend(CORE.iter().chain(DEEP_TREES).map(OsString::from));
        if options.cpus.is_none() {
            rounds.push((1, DEEP_TREES.iter().map(OsString::from).collect()));
        }
    }
    // A filter that matches nothing would pass, as would a core test that has been renamed.
    let names = Command::new(&tests).arg("--list").read()?;
    for filter in rounds[0].1.iter().map(|filter| filter.to_string_lossy()) {
        ensure!(names.contains(&*filter), "no end-to-end test matches {filter}");
    }

    let on_kernel = |series: &str| {
        let mut failed = Vec::new();
        for (cpus, filters) in &rounds {
            let mut command = Command::new(&tests);
            command.current_dir(workspace().join("memtrace-daemon")).envs(environment.clone());
            if options.core {
                command.env("MEMTRACE_TEST_PYTHONS", "/usr/bin/python3");
            }
            // There, a daemon that is preempted as it makes its maps can cost another one events.
            if series.starts_with("7.") {
                command.arg("--test-threads=1");
            }
            let limit = if options.core { CORE_LIMIT } else { LIMIT };
            let guest = Guest {
                series,
                preempt: options.preempt(series),
                cpus: *cpus,
                limit,
                is_labelled: options.kernels.len() > 1,
            };
            if guest.run(command.arg("--include-ignored").args(filters))? != 0 {
                failed.push(format!("--kernel {series} --cpus {cpus}"));
            }
        }
        anyhow::Ok(failed)
    };
    // A guest takes one core, so the kernels run side by side. Installing them can't.
    debian::emulator()?;
    options.kernels.iter().try_for_each(|series| debian::kernel(series).map(drop))?;
    let failed = thread::scope(|scope| {
        let runs =
            Vec::from_iter(options.kernels.iter().map(|&series| scope.spawn(move || on_kernel(series))));
        runs.into_iter().map(joined).collect::<anyhow::Result<Vec<_>>>()
    })?
    .concat();
    ensure!(failed.is_empty(), "tests failed with {}", failed.join(", and with "));
    Ok(())
}
