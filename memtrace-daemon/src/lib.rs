//! memtrace shows which code, in which process, holds memory.
//!
//! This library is the body of the two programs. Other programs should use the gRPC service, whose types are in
//! `memtrace-proto`. docs/architecture.md follows an allocation through the modules.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("memtrace runs on Linux on x86-64 only");

mod clock;
mod credentials;
mod ctl;
mod daemon;
mod elf;
mod engine;
mod health;
mod kernel;
mod ledger;
mod memory;
mod output;
mod probe;
mod process;
mod report;
mod saved;
mod service;
mod share;
mod snapshot;
mod stack;
mod sudo;
mod tracer;
mod worker;

pub use ctl::main as memtracectl;
pub use daemon::main as memtraced;

const VERSION: &str = env!("CARGO_PKG_VERSION");

const DEFAULT_SOCKET: &str = "/run/memtrace/memtraced.sock";
