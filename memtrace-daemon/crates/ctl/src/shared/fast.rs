//! The options `--fast` and `--python-objects`, and the environment that they give a command.

use std::{env, ffi::OsString, fs, os::unix::ffi::OsStringExt};

use anyhow::Context;
use memtrace_proto::{HeapMode, Recorder};

/// For the warning about overhead, where a command was launched without it.
pub const FAST_ADVICE: &str = "--fast costs a small part of that. Or: ";

/// How a launched command's heap is recorded.
#[derive(clap::Args, Clone, Copy)]
pub struct FastArgs {
    /// Record the heap inside COMMAND's processes, with a preloaded library. Many times cheaper than the probes, which
    /// still count whatever it can't
    #[arg(long)]
    fast: bool,

    /// Put Python's small objects in the heap too, each under its own line. Implies --fast
    #[arg(long)]
    python_objects: bool,
}

impl FastArgs {
    /// Whether the command is to have the recorder.
    pub fn is_on(self) -> bool {
        self.flag().is_some()
    }

    /// The option that says so.
    pub fn flag(self) -> Option<&'static str> {
        self.python_objects.then_some("--python-objects").or(self.fast.then_some("--fast"))
    }

    /// For a heap that is traced in this way.
    pub fn warn_if_idle(self, heap: HeapMode) {
        if let Some(flag) = self.flag().filter(|_| !heap.is_on()) {
            tracing::warn!(
                "the heap is off, so {flag} records nothing until `memtracectl follow --heap` turns it on"
            );
        }
    }

    /// The variables to set for the command. `recorder` is from the daemon's answer.
    pub fn variables(self, recorder: Option<Recorder>) -> anyhow::Result<Vec<(&'static str, OsString)>> {
        let Some(flag) = self.flag() else { return Ok(Vec::new()) };
        let Recorder { preload, socket } =
            recorder.with_context(|| format!("the running memtraced is too old for {flag}. Restart it"))?;
        let settings = format!("{}:{}:{socket}", seccomp_filters(), u8::from(self.python_objects));
        let libraries = put_first(&preload, env::var_os("LD_PRELOAD").unwrap_or_default());
        Ok(vec![("LD_PRELOAD", libraries), ("MEMTRACE_RECORDER", settings.into())])
    }
}

/// How many this process has, and so its command will have.
fn seccomp_filters() -> u32 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:")?.trim().parse().ok()).unwrap_or(0)
}

/// Any other recorder, as that of an outer `--fast`, is left out.
fn put_first(recorder: &str, others: OsString) -> OsString {
    let name = recorder.rsplit('/').next().unwrap_or(recorder);
    let others = others.into_vec();
    let others = others
        .split(|byte| b": ".contains(byte))
        .filter(|it| !it.is_empty() && !it.ends_with(name.as_bytes()));
    OsString::from_vec(Vec::from_iter([recorder.as_bytes()].into_iter().chain(others)).join(&b':'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_libraries_follow_the_one_recorder() {
        assert_eq!(put_first("/new/rec.so", "".into()), "/new/rec.so");
        assert_eq!(put_first("/new/rec.so", "/old/rec.so:a.so  /b/c.so:".into()), "/new/rec.so:a.so:/b/c.so");
    }
}
