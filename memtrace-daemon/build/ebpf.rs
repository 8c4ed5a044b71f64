//! How cargo is run on the eBPF crate. The build script and `xtask` both use this file.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

fn rustc_prints(arguments: &[&str]) -> String {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let printed =
        Command::new(rustc).args(arguments).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).trim().to_owned()
}

/// The compiler's version, such as `1.95.0`.
pub fn rust_version() -> String {
    rustc_prints(&["--version"]).split(' ').nth(1).unwrap_or_default().to_owned()
}

/// Where cargo keeps what it installs.
pub fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME")
        .map_or_else(|| env::home_dir().unwrap_or_default().join(".cargo"), PathBuf::from)
}

/// Where the set-up puts the standard library's source when rustup is not the one to fetch it.
pub fn private_rust_src() -> PathBuf {
    cargo_home().join("memtrace").join(format!("rust-src-{}", rust_version()))
}

/// The standard library's source. Rust ships no compiled `core` for eBPF.
pub fn rust_src() -> Option<PathBuf> {
    [PathBuf::from(rustc_prints(&["--print", "sysroot"])), private_rust_src()]
        .into_iter()
        .map(|prefix| prefix.join("lib/rustlib/src/rust/library"))
        .find(|library| library.join("core/Cargo.toml").exists())
}

/// The program called `name`, on `PATH` or among cargo's.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain([cargo_home().join("bin")])
        .map(|dir| dir.join(name))
        .find(|file| file.is_file())
}

/// `cargo SUBCOMMAND` for the eBPF crate, or the name of the tool that is missing.
pub fn cargo(subcommand: &str, workspace: &Path, target_dir: &Path) -> Result<Command, &'static str> {
    let linker = find_program("bpf-linker").ok_or("bpf-linker")?;
    let library = rust_src().ok_or("rust-src")?;
    // Version 3 of the instruction set has the atomic add that returns a value.
    let mut flags = OsString::from(
        "--cfg=bpf_target_arch=\"x86_64\"\x1f-Ctarget-cpu=v3\x1f-Clink-arg=--btf\x1f-Clinker=",
    );
    flags.push(linker);

    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace)
        .args([subcommand, "--package=memtrace-ebpf", "--profile=ebpf", "--target=bpfel-unknown-none"])
        .args(["-Zbuild-std=core", "--target-dir"])
        .arg(target_dir)
        // build-std is unstable; this lets the stable compiler do it.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    Ok(cargo)
}
