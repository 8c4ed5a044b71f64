//! The processors that memtrace runs on.

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Context, bail};

use crate::shell::target_dir;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    Aarch64,
    X86_64,
}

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

    /// Cargo's target folder. A cross build has its own, so that it can run beside another.
    pub fn target_dir(self) -> PathBuf {
        if self == Self::HOST { target_dir() } else { target_dir().join("cross") }
    }

    /// Where its programs are built.
    pub fn release_folder(self) -> PathBuf {
        let target = if self == Self::HOST { String::new() } else { self.target() };
        self.target_dir().join(target).join("release")
    }
}
