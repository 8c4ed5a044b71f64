//! A daemon that follows a running workload.

use std::{
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, ensure};
use serde_json::Value;

use super::Bench;
use crate::shell::{Run, as_root};

pub struct Attached<'a> {
    bench: &'a Bench,
    /// The daemon, or the sudo that runs it.
    child: Child,
    pub pid: u64,
}

impl<'a> Attached<'a> {
    pub fn to(bench: &'a Bench, target: &Child, options: &[&str]) -> anyhow::Result<Self> {
        let mut daemon = as_root(bench.programs.join("memtraced"))?;
        daemon
            .arg("--socket")
            .arg(socket(bench))
            .args(["--follow-pid", &target.id().to_string()])
            .args(options);
        let mut attached =
            Self { bench, child: daemon.stdin(Stdio::null()).stderr(Stdio::null()).spawn()?, pid: 0 };
        loop {
            if let Ok(status) = attached.status() {
                attached.pid = status["pid"].as_u64().context("the status has no pid")?;
                return Ok(attached);
            }
            ensure!(
                attached.child.try_wait()?.is_none(),
                "memtraced did not start. See `memtracectl doctor`"
            );
            thread::sleep(Duration::from_millis(20));
        }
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
            as_root("sh")?.args(["-c", &format!("kill -s {signal} {}", self.pid)]).run()?;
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
