//! Building for either processor.

use std::process::Command;

use anyhow::Context;

use crate::{arch::Arch, ebpf, setup::apt_install, shell::cargo};

/// The crates that keep their optimization in a build for an emulator's tests. The rest have little to do there.
const BUSY_CRATES: &[&str] = &[
    "addr2line",
    "alloc",
    "aya",
    "aya-obj",
    "compiler_builtins",
    "core",
    "crc32fast",
    "gimli",
    "hashbrown",
    "memchr",
    "memtrace-common",
    "memtrace-core",
    "memtrace-daemon",
    "memtrace-symbols",
    "object",
    "std",
];

/// `cargo SUBCOMMAND --release` for a processor. A cross build compiles the standard library too, so that it needs no
/// other toolchain.
pub fn cargo_for(arch: Arch, subcommand: &str) -> anyhow::Result<Command> {
    let mut cargo = cargo(&[subcommand, "--release", "--locked"]);
    if arch != Arch::HOST {
        let compiler = format!("gcc-{}-linux-gnu", arch.name().replace('_', "-"));
        apt_install(&[&compiler, &format!("libc6-dev-{}-cross", arch.debian_name())])?;
        let linker = format!("CARGO_TARGET_{}_LINKER", arch.target().replace('-', "_").to_uppercase());
        cargo.args(["-Zbuild-std", "--target", &arch.target()]).env(linker, arch.tool("gcc"));
        cargo.env("RUSTC_BOOTSTRAP", "1").env("CARGO_TARGET_DIR", arch.target_dir());
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::rust_src().context("rust-src is missing")?);
    }
    Ok(cargo)
}

/// Builds the programs and the end-to-end tests. A cross build is optimized less, to fit into CI's time.
pub fn build_for_tests(arch: Arch) -> anyhow::Result<Command> {
    let mut cargo = cargo_for(arch, "test")?;
    cargo.args(["--test", "e2e", "--no-run"]);
    if arch != Arch::HOST {
        cargo.arg("--config=profile.release.opt-level=0");
        // Otherwise the optimized crates would use the others' copies of generic functions.
        cargo.arg(format!("--config=target.{}.rustflags=['-Zshare-generics=no']", arch.target()));
        cargo.args(BUSY_CRATES.iter().map(|it| format!("--config=profile.release.package.{it}.opt-level=1")));
    }
    Ok(cargo)
}
