//! Compiles the eBPF programs, which the daemon embeds.

use std::{env, path::PathBuf, process::ExitCode};

mod ebpf;

fn build() -> Result<(), String> {
    let folder = |name| env::var_os(name).map(PathBuf::from).ok_or(format!("cargo did not set {name}"));
    let workspace = folder("CARGO_MANIFEST_DIR")?.join("..");
    let target_dir = folder("OUT_DIR")?;
    for input in ["memtrace-ebpf", "memtrace-common", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }

    let mut cargo = ebpf::cargo("build", &workspace, &target_dir).map_err(|tool| {
        format!(
            "the eBPF programs need {tool}. Run `cargo xtask setup` in memtrace's source folder to install it"
        )
    })?;
    if !cargo.status().map_err(|error| format!("can't run cargo: {error}"))?.success() {
        return Err("the eBPF programs did not compile".into());
    }
    let object = target_dir.join("bpfel-unknown-none/ebpf/libmemtrace_ebpf.so");
    println!("cargo::rustc-env=MEMTRACE_EBPF_OBJECT={}", object.display());
    Ok(())
}

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            println!("cargo::error={message}");
            ExitCode::FAILURE
        }
    }
}
