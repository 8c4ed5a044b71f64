//! A daemon that follows a running workload, or runs one in the background.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::fs::FileTypeExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::Bench;
use crate::shell::{Run, as_root};

/// A workload that answers each line of its input with a number, and an empty one once it is ready.
pub struct Target(pub Child);

impl Target {
    pub fn start(command: &mut Command) -> anyhow::Result<Self> {
        let mut target = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        target.ask("")?;
        Ok(target)
    }

    pub fn ask(&mut self, order: &str) -> anyhow::Result<f64> {
        self.order(order)?;
        self.answer()
    }

    pub fn order(&mut self, order: &str) -> anyhow::Result<()> {
        Ok(self.0.stdin.as_mut().context("it has no input")?.write_all(format!("{order}\n").as_bytes())?)
    }

    pub fn answer(&mut self) -> anyhow::Result<f64> {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().context("it has no output")?).read_line(&mut line)?;
        line.trim().parse().with_context(|| format!("the workload printed {line:?}"))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}

pub struct Attached<'a> {
    bench: &'a Bench,
    /// The daemon, or the sudo that runs it.
    child: Child,
    pub pid: u64,
    /// How long it took until its socket was there.
    pub start_up: Duration,
}

impl<'a> Attached<'a> {
    pub fn to(bench: &'a Bench, target: &Child, options: &[&str]) -> anyhow::Result<Self> {
        Self::start(bench, &[&["--follow-pid", &target.id().to_string()], options].concat())
    }

    pub fn start(bench: &'a Bench, options: &[&str]) -> anyhow::Result<Self> {
        let mut daemon = as_root(bench.programs.join("memtraced"))?;
        daemon.arg("--socket").arg(socket(bench)).args(options).stdin(Stdio::null()).stderr(Stdio::null());
        // One that was killed has left it.
        let _ = std::fs::remove_file(socket(bench));
        let started = Instant::now();
        let mut attached = Self { bench, child: daemon.spawn()?, pid: 0, start_up: Duration::ZERO };
        while !socket(bench).metadata().is_ok_and(|it| it.file_type().is_socket()) {
            ensure!(
                attached.child.try_wait()?.is_none(),
                "memtraced did not start. See `memtracectl doctor`"
            );
            thread::sleep(Duration::from_millis(2));
        }
        attached.start_up = started.elapsed();
        attached.pid = attached.figure("pid")? as u64;
        Ok(attached)
    }

    /// One number of its status. A result counts only if no event has been lost.
    pub fn figure(&self, key: &str) -> anyhow::Result<f64> {
        let status = self.status()?;
        ensure!(status["lost_events"] == 0, "{} events were lost", status["lost_events"]);
        status[key].as_f64().with_context(|| format!("the status has no {key}"))
    }

    /// The seconds that its threads have run.
    pub fn cpu_time(&self) -> anyhow::Result<f64> {
        let mut nanoseconds = 0.0;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.pid))? {
            let figures = std::fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
            nanoseconds += figures.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0.0);
        }
        Ok(nanoseconds / 1e9)
    }

    /// A size in its `/proc` status, besides its rings, which it maps twice.
    pub fn megabytes(&self, name: &str) -> anyhow::Result<f64> {
        Ok((self.bytes(name).context("it has no such size")? - 2.0 * self.figure("ring_bytes")?) / 1e6)
    }

    fn bytes(&self, name: &str) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).ok()?;
        let size = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        Some(size?.parse::<f64>().ok()? * 1024.0)
    }

    /// Waits for a daemon that has a command. Its peak is polled, since the one that wait4 gives may be the command's.
    pub fn most_megabytes_until_it_exits(mut self) -> anyhow::Result<f64> {
        let rings = 2.0 * self.figure("ring_bytes")?;
        let mut most = 0.0;
        while let Some(bytes) = self.bytes("VmHWM:") {
            most = bytes;
            thread::sleep(Duration::from_millis(10));
        }
        ensure!(self.child.wait()?.success(), "memtraced or its command has failed");
        Ok((most - rings) / 1e6)
    }

    /// The milliseconds that it takes to write a snapshot file.
    pub fn time_snapshot(&self) -> anyhow::Result<f64> {
        let started = Instant::now();
        self.ctl(&["snapshot", "--format=snapshot", "-o", "/dev/null"])?.run()?;
        Ok(started.elapsed().as_secs_f64() * 1e3)
    }

    pub fn signal(&self, signal: &str) -> anyhow::Result<()> {
        as_root("sh")?.args(["-c", &format!("kill -s {signal} {}", self.pid)]).run()
    }

    pub fn ctl(&self, arguments: &[&str]) -> anyhow::Result<Command> {
        let mut ctl = as_root(self.bench.programs.join("memtracectl"))?;
        ctl.args(arguments).arg("--socket").arg(socket(self.bench));
        Ok(ctl)
    }

    pub fn status(&self) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.ctl(&["status", "--format=json"])?.read()?)?)
    }

    /// Sends the signal of this name, and waits until the daemon has gone.
    pub fn end(&mut self, signal: &str) -> anyhow::Result<()> {
        if self.child.try_wait()?.is_none() && self.pid != 0 {
            self.signal(signal)?;
            self.child.wait()?;
        }
        Ok(())
    }
}

fn socket(bench: &Bench) -> PathBuf {
    bench.scratch.path().join("socket")
}

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        let _ = self.end("TERM");
    }
}
