//! A test's own folder, and the programs that it builds and runs there.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use tempfile::TempDir;

use super::{NOBODY, Report, repository, skip, stdout, succeed};

pub struct Sandbox(TempDir);

impl Sandbox {
    /// For a test that traces.
    pub fn new() -> Option<Self> {
        if nix::unistd::geteuid().is_root() { Some(Self::without_root()) } else { skip("it needs root") }
    }

    pub fn without_root() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
        Self(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs in the folder, with its socket, and as if sudo had not been used.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env("MEMTRACE_SOCKET", self.path("socket")).env_remove("SUDO_UID");
        command
    }

    pub fn memtraced(&self) -> Command {
        self.command(env!("CARGO_BIN_EXE_memtraced"))
    }

    pub fn ctl(&self, arguments: &[&str]) -> Command {
        let mut ctl = self.command(env!("CARGO_BIN_EXE_memtracectl"));
        ctl.args(arguments);
        ctl
    }

    /// The same command as `nobody`, from a copy that this user can reach.
    pub fn as_nobody(&self, command: &Command) -> Command {
        let copy = self.0.path().join(PathBuf::from(command.get_program()).file_name().unwrap());
        if !copy.exists() {
            // By another process: a descriptor of ours could leak into another test's fork, and block the exec.
            succeed(Command::new("cp").arg(command.get_program()).arg(&copy));
        }
        let mut lowered = self.command(copy);
        lowered.args(command.get_args()).uid(NOBODY).gid(NOBODY);
        lowered
    }

    /// Builds a file of tests/programs as distributions do: optimized, with no frame pointers.
    pub fn build(&self, source: &str, name: &str, flags: &[&str]) -> String {
        let mut compiler = self.command(if source.ends_with(".cpp") { "c++" } else { "cc" });
        compiler.args(["-O2", "-g", "-fomit-frame-pointer", "-pthread", "-o", name]);
        succeed(compiler.arg(repository().join("tests/programs").join(source)).args(flags));
        self.path(name).to_str().unwrap().into()
    }

    /// Builds NAME.c.
    pub fn program(&self, name: &str) -> String {
        self.build(&format!("{name}.c"), name, &[])
    }

    /// memtraced with `options`, set to run `command` and to write the file that [`Self::report`] reads.
    pub fn traced(&self, options: &[&str], command: &[&str]) -> Command {
        let mut daemon = self.memtraced();
        daemon.args(["--output", "out.memtrace"]).args(options).arg("--").args(command);
        daemon
    }

    pub fn report(&self) -> Report {
        Report::parse(&stdout(&mut self.ctl(&["report", "out.memtrace", "--format=json"])))
    }

    /// Traces a command that must succeed, and must lose no event.
    pub fn trace(&self, command: &[&str]) -> Report {
        succeed(&mut self.traced(&[], command));
        let report = self.report();
        assert_eq!(report.lost_events, 0);
        report
    }
}
