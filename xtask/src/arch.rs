//! The processors that memtrace runs on, and building for the one that this machine doesn't have.

use std::{ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Context, bail};

use crate::{
    ebpf,
    setup::apt_install,
    shell::{cargo, target_dir},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    Aarch64,
    X86_64,
}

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

impl Arch {
    pub const ALL: [Self; 2] = [Self::Aarch64, Self::X86_64];
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };
    pub const OTHER: Self = if cfg!(target_arch = "aarch64") { Self::X86_64 } else { Self::Aarch64 };

    pub fn named(name: &str) -> anyhow::Result<Self> {
        let is_named = |arch: &Self| [arch.name(), arch.debian_name()].contains(&name);
        Self::ALL.into_iter().find(is_named).context("--arch takes x86_64 or aarch64")
    }

    /// The one that `--arch` names, in the arguments of a task that has no other options.
    pub fn chosen(arguments: &[OsString]) -> anyhow::Result<Option<Self>> {
        let line = arguments.join(" ".as_ref()).to_string_lossy().replace('=', " ");
        match line.strip_prefix("--arch") {
            Some(name) => Self::named(name.trim()).map(Some),
            None if line.is_empty() => Ok(None),
            None => bail!("the only option is --arch. See `cargo xtask help`"),
        }
    }

    /// As Rust, rpm and `uname` have it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64",
            Self::X86_64 => "x86_64",
        }
    }

    /// As Debian and container images have it.
    pub fn debian_name(self) -> &'static str {
        match self {
            Self::Aarch64 => "arm64",
            Self::X86_64 => "amd64",
        }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }

    /// The name of gcc, or of one of binutils, for this processor.
    pub fn tool(self, name: &str) -> String {
        if self == Self::HOST { name.into() } else { format!("{}-linux-gnu-{name}", self.name()) }
    }

    /// Where its programs are built.
    pub fn release_folder(self) -> PathBuf {
        let target = if self == Self::HOST { String::new() } else { self.target() };
        target_dir().join(target).join("release")
    }

    /// `cargo SUBCOMMAND --release` for this processor. A cross build compiles the standard library too, so that it needs no
    /// other toolchain.
    pub fn cargo(self, subcommand: &str) -> anyhow::Result<Command> {
        let mut cargo = cargo(&[subcommand, "--release", "--locked"]);
        if self != Self::HOST {
            let compiler = format!("gcc-{}-linux-gnu", self.name().replace('_', "-"));
            apt_install(&[&compiler, &format!("libc6-dev-{}-cross", self.debian_name())])?;
            let linker = format!("CARGO_TARGET_{}_LINKER", self.target().replace('-', "_").to_uppercase());
            cargo.args(["-Zbuild-std", "--target", &self.target()]).env(linker, self.tool("gcc"));
            cargo.env("RUSTC_BOOTSTRAP", "1");
            cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::rust_src().context("rust-src is missing")?);
        }
        Ok(cargo)
    }

    /// Builds the programs and the end-to-end tests. A cross build is optimized less, to fit into CI's time.
    pub fn cargo_for_tests(self) -> anyhow::Result<Command> {
        let mut cargo = self.cargo("test")?;
        cargo.args(["--test", "e2e", "--no-run"]);
        if self != Self::HOST {
            cargo.arg("--config=profile.release.opt-level=0");
            cargo.args(
                BUSY_CRATES.iter().map(|it| format!("--config=profile.release.package.{it}.opt-level=1")),
            );
        }
        Ok(cargo)
    }
}
