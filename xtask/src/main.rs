//! `cargo xtask`: sets up, runs, tests, packs and measures memtrace.

mod arch;
mod bench;
mod cross;
mod dist;
#[path = "../../memtrace-daemon/build/ebpf.rs"]
mod ebpf;
mod gpu_kit;
mod laptops;
mod layers;
mod setup;
mod shell;
mod test;
mod tools;
mod vm;
mod web;

use std::{env, ffi::OsString, os::unix::process::CommandExt, process::ExitCode};

use crate::shell::{Run, as_root, build_release, compile_c};

const USAGE: &str = "\
Usage: cargo xtask TASK

  setup                     Install what building needs: LLVM, bpf-linker and rust-src
  run [COMMAND [ARG]…]      Set up, build, and trace the command or else an example
  test [--matrix] [FILTER]  Set up, lint, and run every test, or those that match; --matrix adds the slow checks
  laptops                   Check that memtracectl compiles for macOS and Windows
  layers                    Check for dependency cycles between crates, folders and files
  vm [GUEST] [--core] [FILTER]…
                            Run the end-to-end tests under QEMU, on one or all of Debian's kernels; --core is the set that CI runs
  vm [GUEST] -- COMMAND [ARG]…
                            Run a command there, as root
  dist [--arch ARCH]        Build a .deb, an .rpm, a tarball and a container image for both processors, or one, in target/dist
  gpu-kit [--arch ARCH]     Build a folder that checks memtrace on a real GPU, in target/gpu-kit
  bench [NAME]              Measure what tracing costs

GUEST is any of --arch ARCH, --kernel 6.1|6.12|7.2, --cpus N and --preempt MODE. ARCH is x86_64 or aarch64.";

/// `cargo xtask run`: traces `command`, or else one of the examples.
fn run(command: &[OsString]) -> anyhow::Result<()> {
    setup::build_tools()?;
    let programs = build_release()?;
    let command = match command.strip_prefix(&["--".into()]).unwrap_or(command) {
        [] => vec![compile_c("examples/leaky_workers.c")?.into()],
        command => command.to_vec(),
    };
    let output = shell::target_dir().join("last-run.memtrace");
    let socket = format!("/run/memtrace/run-{}.sock", std::process::id());
    let mut daemon = as_root(programs.join("memtraced"))?;
    daemon.args(["--socket", &socket, "--output"]).arg(output).arg("--").args(command);
    Err(daemon.exec().into())
}

fn main() -> ExitCode {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let rest = arguments.get(1..).unwrap_or_default();
    let done = match arguments.first().and_then(|task| task.to_str()) {
        Some("setup") => setup::build_tools(),
        Some("run") => run(rest),
        Some("test") => test::run(rest),
        Some("laptops") => laptops::check().and_then(|mut check| check.run()),
        Some("layers") => layers::check(),
        Some("vm") => match vm::run(rest) {
            Ok(status) => return ExitCode::from(status),
            Err(error) => Err(error),
        },
        Some("dist") => dist::run(rest),
        Some("gpu-kit") => gpu_kit::run(rest),
        Some("bench") => bench::run(rest),
        task => {
            eprintln!("{USAGE}");
            return ExitCode::from(if matches!(task, Some("help" | "--help" | "-h")) { 0 } else { 2 });
        }
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
