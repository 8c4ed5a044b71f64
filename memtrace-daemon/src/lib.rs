//! memtrace shows which code, in which process, holds memory.
//!
//! This library is the body of the two programs. Other programs should use the gRPC service, whose types are in
//! `memtrace-proto`. docs/architecture.md follows one command through the modules.

#[cfg(not(all(target_os = "linux", any(target_arch = "aarch64", target_arch = "x86_64"))))]
compile_error!("memtraced runs only on Linux, on x86-64 and aarch64");

mod arch;
mod bpf;
mod daemon;
mod elf;
mod engine;
mod fast;
mod files;
mod follow;
mod gpu;
mod linux;
mod probe;
mod service;
mod snapshot;
mod symbols;
mod tracer;
mod unwind;

use std::process::ExitCode;

use clap::CommandFactory;
pub use daemon::main as memtraced;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Runs memtracectl with this process's arguments.
pub fn memtracectl() -> ExitCode {
    memtrace_ctl::main(Some(&memtrace_ctl::DaemonHooks {
        command_line: daemon::args::Args::command,
        diagnose: || {
            let mut diagnosis = bpf::support::diagnose();
            diagnosis.checks.extend(bpf::support::try_programs());
            diagnosis
        },
    }))
}
