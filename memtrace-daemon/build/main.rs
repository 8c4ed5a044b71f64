//! Compiles the eBPF programs and the recorder, which the daemon embeds.

use std::{env, path::PathBuf, process::ExitCode};

mod ebpf;

use ebpf::Embedded;

fn build() -> Result<(), String> {
    let folder = |name| env::var_os(name).map(PathBuf::from).ok_or(format!("cargo did not set {name}"));
    let workspace = folder("CARGO_MANIFEST_DIR")?.join("..");
    let target_dir = folder("OUT_DIR")?;
    let arch = env::var("CARGO_CFG_TARGET_ARCH").map_err(|_| "cargo did not name the processor")?;
    for input in ["memtrace-ebpf", "memtrace-common", "memtrace-daemon/crates/recorder", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }

    for embedded in Embedded::ALL {
        let name = embedded.name();
        let mut cargo = embedded.cargo("build", &arch, &workspace, &target_dir).map_err(|tool| {
            format!("memtrace-{name} needs {tool}. Run `cargo xtask setup` in memtrace's source folder to install it")
        })?;
        if !cargo.status().map_err(|error| format!("can't run cargo: {error}"))?.success() {
            return Err(format!("memtrace-{name} did not compile"));
        }
        let object = target_dir.join(embedded.target(&arch)).join(format!("{name}/libmemtrace_{name}.so"));
        println!("cargo::rustc-env=MEMTRACE_{}_OBJECT={}", name.to_uppercase(), object.display());
    }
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
