//! What the tests share.

mod daemon;
mod fast;
mod report;
mod sandbox;

use std::{
    env,
    io::Write,
    path::PathBuf,
    process::{Command, Output},
    thread,
    time::{Duration, Instant},
};

pub use self::{
    daemon::{Daemon, OBEY, Server, resume, shell, suspend},
    fast::with_fast,
    report::{Frame, Gap, Process, Report, Stack},
    sandbox::Sandbox,
};

/// The user and group `nobody`.
pub const NOBODY: u32 = 65_534;

pub const IS_AARCH64: bool = cfg!(target_arch = "aarch64");

/// The processor, as Debian and container images have it.
pub const DEBIAN_ARCH: &str = if IS_AARCH64 { "arm64" } else { "amd64" };

/// The value in an `Option`, or else an end to the test, which has said why it can't run.
macro_rules! need {
    ($found:expr) => {
        match $found {
            Some(found) => found,
            None => return,
        }
    };
}

/// Defines `fast::NAME` for each of these tests: the same test, with `--fast` in each [`Sandbox::traced`].
macro_rules! again_with_fast {
    ($($test:ident),+ $(,)?) => {
        mod fast {
            $(#[test]
            fn $test() {
                crate::support::with_fast(super::$test);
            })+
        }
    };
}

/// Says why the test can't run. In CI that is a failure.
pub fn skip<T>(why: &str) -> Option<T> {
    assert!(env::var_os("CI").is_none(), "this test can't run: {why}");
    // Not eprintln!, which the harness hides.
    let _ = writeln!(std::io::stderr(), "{} can't run: {why}", thread::current().name().unwrap_or("a test"));
    None
}

/// Whether `cargo xtask vm` has booted this machine.
pub fn is_guest() -> bool {
    env::var_os("MEMTRACE_TEST_GUEST").is_some()
}

/// A program on `PATH`, or a path among the tools that `cargo xtask test` installs.
pub fn tool(name: &str) -> Option<PathBuf> {
    let base = name.rsplit('/').next().filter(|base| *base != "python").unwrap_or(name);
    let installed = env::var_os("MEMTRACE_TEST_TOOLS").map(|tools| PathBuf::from(tools).join(name));
    let on_path: Vec<_> =
        env::split_paths(&env::var_os("PATH").unwrap()).map(|folder| folder.join(base)).collect();
    let found = installed.into_iter().chain(on_path).find(|path| path.is_file());
    found.or_else(|| skip(&format!("it needs {name}, which `cargo xtask test` installs")))
}

/// The interpreters that `cargo xtask test` has found or installed.
pub fn pythons() -> Vec<String> {
    env::var("MEMTRACE_TEST_PYTHONS").unwrap_or("python3".into()).split(':').map(Into::into).collect()
}

/// For a slow test: only the first of those, unless `cargo xtask test` was given `--matrix`.
pub fn some_pythons() -> Vec<String> {
    let count = if env::var("MEMTRACE_TEST_MATRIX").is_ok_and(|it| it == "true") { usize::MAX } else { 1 };
    pythons().into_iter().take(count).collect()
}

/// A file in the compiler's folders.
pub fn library(sandbox: &Sandbox, name: &str) -> Option<String> {
    let path = stdout(sandbox.command("cc").arg(format!("-print-file-name={name}"))).trim().to_owned();
    if path.contains('/') {
        Some(path)
    } else {
        skip(&format!("it needs {name}, which `cargo xtask test` installs"))
    }
}

pub fn repository() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs a command that must succeed.
pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    output
}

pub fn stdout(command: &mut Command) -> String {
    text(&succeed(command).stdout)
}

/// Runs a command that must fail with `status` and one line that has all the `words`.
pub fn refused(command: &mut Command, status: i32, words: &[&str]) {
    let output = command.output().unwrap();
    let message = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {message}");
    assert!(
        message.lines().count() == 1 && words.iter().all(|word| message.contains(word)),
        "{command:?}: {message}"
    );
}

/// The limit is only there so that a failure ends.
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    let limit = Duration::from_secs(if is_guest() { 300 } else { 60 });
    while !holds() {
        assert!(start.elapsed() < limit, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
