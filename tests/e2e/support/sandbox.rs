//! A test's own folder, and the programs that it builds and runs there.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tempfile::TempDir;

use super::{NOBODY, Report, fast, is_guest, repository, skip, stdout, succeed};

pub struct Sandbox {
    folder: TempDir,
    /// Whether commands are launched with `--fast`.
    is_fast: bool,
    /// Tests that watch the whole machine would see each other's leaks and kills.
    _turn: Option<MutexGuard<'static, ()>>,
}

/// Compiling is slow in a guest, so a guest uses what the host or an earlier guest has built from the same input.
fn place_to_keep(source: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let beside = fs::read_dir(source.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let mut inputs: Vec<_> = beside.filter(|path| path.extension().is_some_and(|it| it == "h")).collect();
    inputs.sort();
    inputs.push(source.into());
    let mut hasher = DefaultHasher::new();
    (std::env::consts::ARCH, name, flags).hash(&mut hasher);
    inputs.iter().for_each(|input| fs::read(input).unwrap().hash(&mut hasher));
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("program-{:016x}", hasher.finish()))
}

fn keep(program: &Path, place: &Path) -> std::io::Result<()> {
    let copy = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
    fs::copy(program, &copy)?;
    Ok(copy.into_temp_path().persist(place)?)
}

impl Sandbox {
    /// For a test that traces.
    pub fn new() -> Option<Self> {
        if nix::unistd::geteuid().is_root() { Some(Self::without_root()) } else { skip("it needs root") }
    }

    /// For a test that launches its commands with `--fast`.
    pub fn fast() -> Option<Self> {
        Some(Self { is_fast: true, ..Self::new()? })
    }

    /// For a test that acts on the whole machine. Put it in a module named `guest`, which CI runs on each kernel,
    /// and mark it `#[ignore = "needs a guest: cargo xtask vm"]`.
    pub fn in_guest() -> Option<Self> {
        static MACHINE: Mutex<()> = Mutex::new(());
        let sandbox = if is_guest() { Self::new() } else { skip("it needs a guest: cargo xtask vm") }?;
        Some(Self { _turn: Some(MACHINE.lock().unwrap_or_else(PoisonError::into_inner)), ..sandbox })
    }

    pub fn without_root() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
        Self { folder, is_fast: fast::is_on(), _turn: None }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs in the folder, with its socket, and as if sudo had not been used.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.path())
            .env("MEMTRACE_SOCKET", self.path("socket"))
            .env_remove("SUDO_UID");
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
        let copy = self.folder.path().join(PathBuf::from(command.get_program()).file_name().unwrap());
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
        let source = repository().join("tests/programs").join(source);
        let program = self.path(name);
        let is_reusable = !flags.iter().any(|flag| flag.contains(self.folder.path().to_str().unwrap()));
        let kept = is_reusable.then(|| place_to_keep(&source, name, flags));
        if let Some(kept) = kept.as_ref().filter(|kept| is_guest() && kept.exists()) {
            // By another process, as in `as_nobody`.
            succeed(Command::new("cp").arg("--remove-destination").arg(kept).arg(&program));
        } else {
            compiler.args(["-O2", "-g", "-fomit-frame-pointer", "-pthread", "-o", name]);
            succeed(compiler.arg(source).args(flags));
            // This only saves time, and fails if the folder is another user's.
            let _ = kept.map(|kept| keep(&program, &kept));
        }
        program.to_str().unwrap().into()
    }

    /// Builds NAME.c.
    pub fn program(&self, name: &str) -> String {
        self.build(&format!("{name}.c"), name, &[])
    }

    /// memtraced with `options`, set to run `command` and to write the file that [`Self::report`] reads.
    pub fn traced(&self, options: &[&str], command: &[&str]) -> Command {
        let mut daemon = self.memtraced();
        daemon.args(self.is_fast.then_some("--fast"));
        daemon.args(["--output", "out.memtrace"]).args(options).arg("--").args(command);
        daemon
    }

    pub fn report(&self) -> Report {
        let report = Report::parse(&stdout(&mut self.ctl(&["report", "out.memtrace", "--format=json"])));
        fast::note(&report);
        report
    }

    /// Traces a command that must succeed, and must lose no event.
    pub fn trace(&self, command: &[&str]) -> Report {
        succeed(&mut self.traced(&[], command));
        let report = self.report();
        assert_eq!(report.lost_events, 0);
        report
    }
}
