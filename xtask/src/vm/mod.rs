//! The end-to-end tests, or any command, on the oldest kernel that memtrace supports and on later ones.

mod debian;
mod guest;
mod options;
mod relay;
mod share;

use std::{ffi::OsString, path::PathBuf, process::Command, thread, time::Duration};

use anyhow::{Context, ensure};
use cargo_metadata::Message;

use self::{guest::Guest, options::Options};
use crate::{
    arch::Arch,
    cross, setup,
    shell::{Run, joined, workspace},
    tools::{self, Environment, Versions},
};

/// The kernel swaps perf contexts only between tasks on one CPU, so these also run in a guest that has no other.
const DEEP_TREES: &[&str] = &["tree::a_chain_of", "tree::daemons_that_outlive"];

/// The core set, which CI runs together with [`DEEP_TREES`]: the tests that need a guest, and one for each thing
/// that depends on the kernel. It is small because a daemon takes about five seconds to start in a guest.
const CORE: &[&str] = &[
    "guest::",
    "attach::covers_existing_threads",
    "errors::doctor",
    "fast::bypass::a_block_can_come_from_glibc",
    "fast::processes::every_kind_of_child",
    "faults::targets::a_seccomp_filter",
    "heap::counts_each_function",
    "held_files::an_unloaded",
    "python::attaching_to_a_running",
    "stacks::hard_stacks_are_whole_with_no_frame",
];

/// It has this too on x86-64, whose machine code the test reads.
const ON_X86_64: &[&str] = &["preemption::no_uprobe"];

/// With another processor, the core set also has one test for each thing that depends on that.
const BY_PROCESSOR: &[&str] = &[
    "allocators::every_form_of_new",
    "allocators::generated_code",
    "faults::targets::fast::longjmp",
    "faults::targets::longjmp",
    "fast::unnoticed::errno",
    "paging::pages_are_charged",
    "paging::ranges_come_out",
    "python::fast::stacks_equal",
    "stacks::fast::hard_stacks_are_whole_with_frame",
];

/// What CI runs with another processor: some tests with small pages, and others with larger ones and fewer address bits.
const SHORT: [(&str, &[&str]); 2] = [
    (
        "6.1",
        &[
            "fast::processes::every_kind_of_child",
            "heap::counts_each_function",
            "python::attaching_to_a_running",
        ],
    ),
    ("6.12", &["paging::pages_are_charged", "stacks::fast::hard_stacks_are_whole_with_frame"]),
];

const CORE_TIMEOUT: Duration = Duration::from_mins(20);
const TIMEOUT: Duration = Duration::from_hours(4);

/// Its arguments are the tests' program and the filters. One that matches nothing would pass, as would a core test that has
/// been renamed.
const RUN_TESTS: &str = r#"
names=$("$0" --list) || exit
for filter; do
    case $names in *"$filter"*) ;; *) echo "no end-to-end test matches $filter" >&2; exit 1 ;; esac
done
exec "$0" --include-ignored "$@"
"#;

const DEFAULT_CPUS: u32 = 2;

/// One boot of each kernel, and the tests that run in it.
struct Round {
    cpus: u32,
    filters: Vec<OsString>,
}

impl Round {
    fn of(cpus: u32, filters: &[&str]) -> Self {
        Self { cpus, filters: filters.iter().map(OsString::from).collect() }
    }
}

/// Returns the status to exit with.
pub fn run(arguments: &[OsString]) -> anyhow::Result<u8> {
    let options = Options::parse(arguments)?;
    if let Some(command) = &options.command {
        return run_command(&options, command);
    }
    setup::build_tools()?;
    let environment = if options.arch == Arch::HOST {
        tools::test_environment(Versions::Usual)?.into()
    } else {
        Vec::new()
    };
    run_tests(&options, &environment).map(|()| 0)
}

/// Runs the core set on all kernels; or on the oldest and the newest, with deep trees only where they are hardest.
pub fn run_core_tests(versions: Versions, environment: &Environment) -> anyhow::Result<()> {
    let options = Options::core();
    if versions == Versions::All {
        return run_tests(&options, environment);
    }
    let [oldest, .., newest] = options::KERNELS;
    let main = || {
        Round::of(DEFAULT_CPUS, &[CORE, if Arch::HOST == Arch::X86_64 { ON_X86_64 } else { &[] }].concat())
    };
    run_rounds(
        &options,
        &[(oldest, vec![main(), Round::of(1, DEEP_TREES)]), (newest, vec![main()])],
        environment,
    )
}

/// Runs a short part of the core set with the other processor, or all of it.
pub fn run_tests_of_other_processor(versions: Versions) -> anyhow::Result<()> {
    let mut options = Options::core();
    options.arch = Arch::OTHER;
    if versions == Versions::All {
        return run_tests(&options, &[]);
    }
    run_rounds(
        &options,
        &SHORT.map(|(series, filters)| (series, vec![Round::of(DEFAULT_CPUS, filters)])),
        &[],
    )
}

/// Runs the tests with Kubernetes and Apptainer, on one kernel.
pub fn run_cluster_tests(environment: &Environment) -> anyhow::Result<()> {
    run_tests(&Options::parse(&["--kernel=6.12".into(), "fleet::cluster::".into()])?, environment)
}

fn guest<'a>(options: &Options, series: &'a str, cpus: u32) -> Guest<'a> {
    // Tests run on all the kernels at once, so their output needs labels. A command runs on one at a time.
    let is_interleaved = options.command.is_none() && options.kernels.len() > 1;
    Guest {
        arch: options.arch,
        series,
        cpus,
        preempt: options.preempt(series),
        timeout: if options.core && options.arch == Arch::HOST { CORE_TIMEOUT } else { TIMEOUT },
        label: is_interleaved.then_some(series),
    }
}

/// Returns the highest exit status that the command has on any kernel.
fn run_command(options: &Options, command: &[OsString]) -> anyhow::Result<u8> {
    ensure!(!options.core && options.filters.is_empty(), "give either tests or a command, not both");
    let (program, arguments) = command.split_first().context("there is no command after --")?;
    let cpus = options.cpus.unwrap_or(DEFAULT_CPUS);
    let mut worst = 0;
    for series in &options.kernels {
        worst = worst.max(guest(options, series, cpus).run(Command::new(program).args(arguments))?);
    }
    Ok(worst)
}

/// Returns the path of the end-to-end tests' program.
fn build_tests(arch: Arch) -> anyhow::Result<PathBuf> {
    let mut build = cross::build_for_tests(arch)?;
    let messages = build.arg("--message-format=json-render-diagnostics").read()?;
    let program = Message::parse_stream(messages.as_bytes()).find_map(|message| match message {
        Ok(Message::CompilerArtifact(artifact)) if artifact.target.name == "e2e" => artifact.executable,
        _ => None,
    });
    Ok(program.context("cargo built no tests")?.into())
}

fn rounds(options: &Options) -> Vec<Round> {
    let mut main = Round { cpus: options.cpus.unwrap_or(DEFAULT_CPUS), filters: options.filters.clone() };
    if !options.core {
        return vec![main];
    }
    main.filters.extend(CORE.iter().chain(DEEP_TREES).map(OsString::from));
    if options.arch == Arch::X86_64 {
        main.filters.extend(ON_X86_64.iter().map(OsString::from));
    }
    if options.arch != Arch::HOST {
        main.filters.extend(BY_PROCESSOR.iter().map(OsString::from));
        return vec![main];
    }
    let on_one_cpu = Round::of(1, DEEP_TREES);
    if options.cpus.is_none() { vec![main, on_one_cpu] } else { vec![main] }
}

fn run_tests(options: &Options, environment: &[(&str, OsString)]) -> anyhow::Result<()> {
    if !options.core && options.arch == Arch::HOST {
        tools::container_runtimes()?;
    }
    run_rounds(options, &Vec::from_iter(options.kernels.iter().map(|&it| (it, rounds(options)))), environment)
}

/// `kernels` has the rounds of each.
fn run_rounds(
    options: &Options,
    kernels: &[(&str, Vec<Round>)],
    environment: &[(&str, OsString)],
) -> anyhow::Result<()> {
    let tests = build_tests(options.arch)?;

    // Returns the options that repeat each round that has failed.
    let test_kernel = |series: &str, rounds: &[Round]| {
        let mut failed = Vec::new();
        for Round { cpus, filters } in rounds {
            let mut command = Command::new("sh");
            command.args(["-c", RUN_TESTS]).arg(&tests);
            command.current_dir(workspace().join("memtrace-daemon")).envs(environment.iter().cloned());
            if options.core || options.arch != Arch::HOST {
                command.env("MEMTRACE_TEST_PYTHONS", "/usr/bin/python3");
            }
            // On Linux 7, a daemon that is preempted while it creates its maps can make another one lose events.
            if series.starts_with("7.") {
                command.env("RUST_TEST_THREADS", "1");
            }
            if guest(options, series, *cpus).run(command.args(filters))? != 0 {
                failed.push(format!("--arch {} --kernel {series} --cpus {cpus}", options.arch.name()));
            }
        }
        anyhow::Ok(failed)
    };
    // A guest takes one core, so the kernels run side by side. They are installed first, since apt can't run so.
    debian::emulator()?;
    debian::system(options.arch)?;
    kernels.iter().try_for_each(|(series, _)| debian::kernel(series, options.arch).map(drop))?;
    let failed = thread::scope(|scope| {
        let runs = Vec::from_iter(
            kernels.iter().map(|(series, rounds)| scope.spawn(move || test_kernel(series, rounds))),
        );
        runs.into_iter().map(joined).collect::<anyhow::Result<Vec<_>>>()
    })?
    .concat();
    ensure!(failed.is_empty(), "tests failed with {}", failed.join(", and with "));
    Ok(())
}
