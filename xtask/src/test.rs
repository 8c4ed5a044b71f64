//! `cargo xtask test`: every lint and every test.

use std::{ffi::OsString, path::Path, process::Command, thread};

use anyhow::anyhow;

use crate::{
    arch::Arch,
    cross, dist, ebpf, gpu_kit, laptops, layers, setup,
    shell::{Run, cargo, joined, root_prefix, say, target_dir, when_idle, workspace},
    tools::{self, Environment, Versions},
    vm, web,
};

/// End-to-end tests that only `--matrix` or a filter runs. They are slow, and other tests of their feature always run.
const SLOW: &[&str] = &[
    "allocators::fast::the_same_work",
    "cuda::kit::the_kit_keeps",
    "cuda::the_same_with_expandable",
    "fast::python_objects::they_are_still_counted",
    "faults::crowds::ten_thousand",
    "page::a_diff_counts",
    "page::a_gpu_has_its_segments",
    "page::a_hundred_thousand_stacks",
    "python::fast::every_kind_of_worker",
    "python::fast::the_example",
    "python::fast::the_five_largest",
];

pub fn run(arguments: &[OsString]) -> anyhow::Result<()> {
    let (matrix, filter): (Vec<_>, Vec<_>) = arguments.iter().partition(|argument| *argument == "--matrix");
    let versions = if matrix.is_empty() { Versions::Usual } else { Versions::All };
    setup::build_tools()?;
    // Installing the tools mostly waits for the network, so the build runs meanwhile.
    let (built, environment) = thread::scope(|scope| {
        let building = scope.spawn(|| cargo_test(&["--lib", "--test", "e2e", "--no-run"]).run());
        let environment = web::install().and_then(|()| tools::test_environment(versions));
        (joined(building), environment)
    });
    let environment = built.and(environment)?;
    if !filter.is_empty() {
        return run_on_host(&filter, &[], &environment);
    }

    let for_others = [laptops::check()?, cross::build_for_tests(Arch::OTHER)?];
    thread::scope(|scope| {
        let building = scope.spawn(|| for_others.iter().try_for_each(|it| when_idle(it).read().map(drop)));
        let tested = lint()
            .and_then(|()| run_on_host(&[], if versions == Versions::All { &[] } else { SLOW }, &environment))
            .and_then(|()| vm::run_core_tests(versions, &environment));
        say(&format!("waiting for the builds for macOS, Windows and {}", Arch::OTHER.name()));
        tested.and(joined(building))
    })?;
    dist::pack(&Arch::ALL)?;
    vm::run_tests_of_other_processor(versions)?;
    if versions == Versions::All {
        vm::run_cluster_tests(&environment)?;
    }
    Ok(())
}

/// Optimized, since the end-to-end tests are about the programs that users run.
fn cargo_test(targets: &[&str]) -> Command {
    let mut test = cargo(&["test", "--release", "--locked"]);
    test.args(targets);
    test
}

fn run_on_host(filter: &[&OsString], skipped: &[&str], environment: &Environment) -> anyhow::Result<()> {
    let test = |targets: &[&str]| {
        let mut test = cargo_test(targets);
        test.args(filter).envs(environment.clone());
        test
    };
    say("unit tests");
    test(&["--lib"]).run()?;
    test(&["--doc"]).run()?;
    // In the profile that xtask itself was built in, so that its dependencies are not compiled again.
    cargo(&["test", "--locked", "--package=xtask", "--example=xtask"]).args(filter).run()?;
    dist::pack(&[Arch::HOST])?;
    gpu_kit::pack(Arch::HOST)?;
    say("end-to-end tests, as root");
    let mut end_to_end = test(&["--test", "e2e"]);
    if let runner @ [_, ..] = &root_prefix()?[..] {
        end_to_end.arg(format!("--config=target.{}.runner={runner:?}", Arch::HOST.target()));
    }
    if !skipped.is_empty() {
        end_to_end.arg("--").args(skipped.iter().map(|name| format!("--skip={name}")));
    }
    // The tests wait about a third of the time.
    let threads = thread::available_parallelism()?.get() * 3 / 2;
    end_to_end
        .env("RUST_TEST_THREADS", std::env::var("RUST_TEST_THREADS").unwrap_or(threads.to_string()))
        .run()
}

fn lint() -> anyhow::Result<()> {
    layers::check()?;
    web::lint()?;
    lint_rust()?;
    lint_python(&tools::python_tools()?)
}

fn lint_rust() -> anyhow::Result<()> {
    say("rustfmt and clippy");
    cargo(&["fmt", "--all", "--check"]).run()?;
    // In the tests' profile, so that the macros and build scripts are not compiled again.
    cargo(&["clippy", "--release", "--locked", "--workspace", "--all-targets", "--", "--deny=warnings"])
        .run()?;
    for (embedded, arch) in ebpf::Embedded::ALL.into_iter().flat_map(|it| Arch::ALL.map(|arch| (it, arch))) {
        let clippy = embedded.cargo("clippy", arch.name(), workspace(), &target_dir().join("ebpf-lint"));
        clippy.map_err(|tool| anyhow!("{tool} is missing"))?.args(["--", "--deny=warnings"]).run()?;
    }
    Ok(())
}

fn lint_python(programs: &Path) -> anyhow::Result<()> {
    say("ruff and mypy");
    let tool = |name: &str, arguments: &[&str]| {
        let mut tool = Command::new(programs.join(name));
        tool.current_dir(workspace()).args(arguments);
        tool
    };
    tool("ruff", &["check"]).run()?;
    tool("ruff", &["format", "--check", "examples", "tests", "xtask"]).run()?;
    // mypy needs the modules that the example client imports.
    let generated = tempfile::tempdir()?;
    let protos = ["proto/memtrace/v1/memtrace.proto", "proto/memtrace/v1/snapshot.proto"];
    tool("python", &["-m", "grpc_tools.protoc", "-Iproto"])
        .args(
            ["python", "pyi", "grpc_python"]
                .map(|kind| format!("--{kind}_out={}", generated.path().display())),
        )
        .args(protos)
        .run()?;
    tool("mypy", &["examples", "xtask"]).env("MYPYPATH", generated.path()).run()
}
