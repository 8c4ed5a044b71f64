//! The command line of `cargo xtask vm`.

use std::ffi::OsString;

use anyhow::{Context, bail};

use crate::arch::Arch;

pub const KERNELS: [&str; 3] = ["6.1", "6.12", "7.2"];

const PREEMPTION_MODES: [&str; 4] = ["none", "voluntary", "lazy", "full"];

pub struct Options {
    pub arch: Arch,
    pub kernels: Vec<&'static str>,
    pub cpus: Option<u32>,
    preempt: Option<&'static str>,
    /// Whether to run the core set of tests.
    pub core: bool,
    pub filters: Vec<OsString>,
    /// What to run in place of the tests.
    pub command: Option<Vec<OsString>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            arch: Arch::HOST,
            kernels: Vec::new(),
            cpus: None,
            preempt: None,
            core: false,
            filters: Vec::new(),
            command: None,
        }
    }
}

impl Options {
    /// The core set of tests, on every kernel.
    pub fn core() -> Self {
        Self { kernels: KERNELS.into(), core: true, ..Self::default() }
    }

    pub fn parse(arguments: &[OsString]) -> anyhow::Result<Self> {
        let mut options = Self::default();
        let mut words = arguments.iter();
        while let Some(word) = words.next() {
            let text = word.to_string_lossy();
            let (name, attached) = text.split_once('=').map_or((&*text, None), |(name, it)| (name, Some(it)));
            let mut value = || attached.or_else(|| words.next()?.to_str()).unwrap_or_default();
            match name {
                "--arch" => options.arch = Arch::named(value())?,
                "--kernel" => {
                    let wanted = value();
                    let kernel = KERNELS.into_iter().find(|series| *series == wanted);
                    options.kernels.push(
                        kernel.with_context(|| format!("--kernel takes one of {}", KERNELS.join(", ")))?,
                    );
                }
                "--cpus" => {
                    let cpus = value().parse().ok().filter(|cpus| (1..=64).contains(cpus));
                    options.cpus = Some(cpus.context("--cpus takes a number from 1 to 64")?);
                }
                "--preempt" => {
                    let wanted = value();
                    let mode = PREEMPTION_MODES.into_iter().find(|mode| *mode == wanted);
                    let modes = PREEMPTION_MODES.join(", ");
                    options.preempt = Some(mode.with_context(|| format!("--preempt takes one of {modes}"))?);
                }
                "--core" => options.core = true,
                "--" => options.command = Some(words.by_ref().cloned().collect()),
                _ if name.starts_with('-') => bail!("vm has no option {name}. See `cargo xtask help`"),
                _ => options.filters.push(word.clone()),
            }
        }
        if options.kernels.is_empty() {
            options.kernels = KERNELS.into();
        }
        // A guest with another processor lacks the tools of most tests.
        options.core |= options.arch != Arch::HOST && options.filters.is_empty() && options.command.is_none();
        options.kernels.sort_unstable();
        options.kernels.dedup();
        Ok(options)
    }

    /// The kernel's preemption mode. Full preemption is the hardest on the probes, so it is the default, except
    /// that 6.1 keeps Debian's own so that this is tested too. So does aarch64's 6.12, since its 6.1 has no fentry.
    pub fn preempt(&self, series: &str) -> &'static str {
        let is_voluntary = series == "6.1" || (series == "6.12" && self.arch == Arch::Aarch64);
        self.preempt.unwrap_or(if is_voluntary { "voluntary" } else { "full" })
    }
}
