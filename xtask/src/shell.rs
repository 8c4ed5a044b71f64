//! Running other programs.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::MetadataExt,
    panic::resume_unwind,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::ScopedJoinHandle,
};

use anyhow::{Context, ensure};
use cargo_metadata::{Metadata, MetadataCommand};

use crate::ebpf::find_program;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new("."))
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Prints a line of progress.
pub fn say(what: &str) {
    eprintln!("xtask: {what}");
}

/// Ways to run a command, whose errors say which command failed.
pub trait Run {
    /// Runs to the end, and fails unless the program succeeds.
    fn run(&mut self) -> anyhow::Result<()>;
    /// Like `run`, but returns the standard output, and shows the standard error only on failure.
    fn read(&mut self) -> anyhow::Result<String>;
    /// Runs it silently, and says whether it succeeded.
    fn succeeds(&mut self) -> bool;
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

impl Run for Command {
    fn run(&mut self) -> anyhow::Result<()> {
        let status = self.status().with_context(|| format!("can't run `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed", describe(self));
        Ok(())
    }

    fn read(&mut self) -> anyhow::Result<String> {
        let output = self.output().with_context(|| format!("can't run `{}`", describe(self)))?;
        ensure!(
            output.status.success(),
            "`{}` failed:\n{}",
            describe(self),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success())
    }
}

/// Waits for a thread and returns its result. If it has panicked, so does the caller.
pub fn joined<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// A cargo command that runs in the workspace.
pub fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace()).args(arguments);
    // `cargo run` set these for us. Build scripts watch some, and would run again under a plain `cargo build`.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The same command, with only the processor time that nothing else wants.
pub fn when_idle(command: &Command) -> Command {
    let mut nice = Command::new("nice");
    nice.arg("-n19").arg(command.get_program()).args(command.get_args());
    nice.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => nice.env(name, value),
            None => nice.env_remove(name),
        };
    }
    nice
}

/// What `cargo metadata` says of the workspace, with `options`.
pub fn metadata(options: &[&str]) -> anyhow::Result<Metadata> {
    let json = cargo(&["metadata", "--locked", "--format-version=1"]).args(options).read()?;
    Ok(MetadataCommand::parse(json)?)
}

/// The arguments that go before a command to run it as root, with our environment. There are none for root.
pub fn root_prefix() -> anyhow::Result<Vec<OsString>> {
    if fs::metadata("/proc/self")?.uid() == 0 {
        return Ok(Vec::new());
    }
    let sudo = find_program("sudo").context("this needs root, and there is no sudo. Run it as root")?;
    let mut path = OsString::from("PATH=");
    path.push(env::var_os("PATH").unwrap_or_default());
    Ok(vec![sudo.into(), "--preserve-env".into(), "env".into(), path])
}

pub fn as_root(program: impl AsRef<OsStr>) -> anyhow::Result<Command> {
    let mut words = root_prefix()?;
    words.push(program.as_ref().into());
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Ok(command)
}

/// Builds memtraced and memtracectl, and returns their folder.
pub fn build_release() -> anyhow::Result<PathBuf> {
    cargo(&["build", "--release", "--locked"]).run()?;
    Ok(target_dir().join("release"))
}

/// Compiles one of the project's C files as distributions do: optimized, with no frame pointers.
pub fn compile_c(source: &str) -> anyhow::Result<PathBuf> {
    let source = workspace().join(source);
    let program = target_dir().join(source.file_stem().unwrap_or_default());
    fs::create_dir_all(target_dir())?;
    Command::new("cc")
        .args(["-O2", "-g", "-fomit-frame-pointer", "-pthread", "-o"])
        .arg(&program)
        .arg(source)
        .run()?;
    Ok(program)
}
