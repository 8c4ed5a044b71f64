//! Processes that run while a test talks to them. Each is ended when its handle is dropped.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{Report, Sandbox, stdout, wait_until};

/// Stops a process of ours, and returns once all its threads have stopped. They run on for a moment after the signal.
pub fn suspend(pid: u32) {
    kill(Pid::from_raw(pid as i32), Signal::SIGSTOP).unwrap();
    let process = procfs::process::Process::new(pid as i32).unwrap();
    wait_until("it has stopped", || {
        process.tasks().unwrap().flatten().all(|thread| thread.stat().is_ok_and(|stat| stat.state == 'T'))
    });
}

pub fn resume(pid: u32) {
    kill(Pid::from_raw(pid as i32), Signal::SIGCONT).unwrap();
}

pub struct Daemon<'a> {
    sandbox: &'a Sandbox,
    child: Child,
}

impl<'a> Daemon<'a> {
    pub fn start(sandbox: &'a Sandbox, options: &[&str]) -> Self {
        Self::spawn(sandbox, sandbox.memtraced().args(options).stderr(Stdio::null()))
    }

    /// Returns once the socket is there.
    pub fn spawn(sandbox: &'a Sandbox, command: &mut Command) -> Self {
        let mut daemon = Self { sandbox, child: command.spawn().unwrap() };
        wait_until("the daemon is ready", || {
            assert_eq!(daemon.child.try_wait().unwrap(), None, "the daemon has exited");
            std::os::unix::net::UnixStream::connect(sandbox.path("socket")).is_ok()
        });
        daemon
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        if signal == Signal::SIGSTOP {
            return suspend(self.pid());
        }
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn wait(mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    /// How many descriptors it has open whose target contains `kind`.
    pub fn descriptors(&self, kind: &str) -> usize {
        let open = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        targets.filter(|target| target.to_string_lossy().contains(kind)).count()
    }

    pub fn snapshot(&self) -> Report {
        Report::parse(&stdout(&mut self.sandbox.ctl(&["snapshot", "--format=json"])))
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
            self.child.wait().unwrap();
        }
    }
}

/// A program that prints a line when it is ready, and answers each line of its input with one.
pub struct Server {
    child: Child,
    answers: BufReader<ChildStdout>,
    pub pid: String,
}

impl Server {
    /// tests/programs/server.c.
    pub fn start(sandbox: &Sandbox) -> Self {
        let program = sandbox.path("server");
        if !program.exists() {
            sandbox.program("server");
        }
        Self::spawn(&mut sandbox.command(program))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut server = Self { pid: child.id().to_string(), child, answers };
        assert_eq!(server.answer(), "ready");
        server
    }

    fn answer(&mut self) -> String {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn order(&mut self, order: &str) -> String {
        writeln!(self.child.stdin.as_mut().unwrap(), "{order}").unwrap();
        self.answer()
    }
}

/// A shell that runs each order, and answers with its status.
pub fn shell(sandbox: &Sandbox) -> Server {
    Server::spawn(sandbox.command("sh").args(["-c", OBEY]))
}

/// Its script.
pub const OBEY: &str = r#"echo ready; while read -r order; do eval "$order"; echo $?; done"#;

impl Drop for Server {
    fn drop(&mut self) {
        // This closes its input first.
        let status = self.child.wait().unwrap();
        assert!(status.success() || std::thread::panicking(), "the server ended with {status}");
    }
}
