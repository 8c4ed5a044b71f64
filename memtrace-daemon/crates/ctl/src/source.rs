//! Where a report's snapshot comes from.

use std::path::PathBuf;

use memtrace_proto::{Snapshot, file};
use memtrace_report::Selection;

use crate::{
    args::{Address, DebugFiles, Saved},
    client::Client,
    naming::add_names,
    progress::Progress,
    saved,
};

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// What the daemon is tracing now.
    Daemon(&'a Address),
    /// A snapshot that the daemon has saved.
    Saved(&'a Address, &'a Saved),
    /// Snapshot files, which are merged.
    Files(&'a [PathBuf]),
}

impl<'a> Source<'a> {
    pub fn files_or_daemon(files: &'a [PathBuf], daemon: &'a Address) -> Self {
        if files.is_empty() { Self::Daemon(daemon) } else { Self::Files(files) }
    }

    /// If the selection has pids, the daemon sends only those processes. The other sources still have them all.
    pub fn load(
        self,
        selection: &Selection,
        debug_files: &DebugFiles,
        progress: &Progress,
    ) -> anyhow::Result<Snapshot> {
        let mut snapshot = self.fetch(selection, progress)?;
        add_names(&mut snapshot, debug_files, progress)?;
        Ok(snapshot)
    }

    fn fetch(self, selection: &Selection, progress: &Progress) -> anyhow::Result<Snapshot> {
        match self {
            Self::Daemon(address) => {
                progress.stage("Waiting for the daemon's snapshot");
                Client::connect(address)?.snapshot(&selection.pid)
            }
            Self::Saved(address, choice) => {
                let mut client = Client::connect(address)?;
                let (name, remark) = saved::resolve(&mut client, choice, selection.pod.as_deref())?;
                remark.inspect(|remark| progress.say(remark));
                client.saved_snapshot(name)
            }
            Self::Files(paths) => {
                let mut parts = Vec::new();
                for (number, path) in (1..).zip(paths) {
                    let name = path.display().to_string();
                    progress.stage(&format!("Reading {name} ({number} of {})", paths.len()));
                    parts.push((name, file::read(path)?));
                }
                progress.stage("Merging");
                Ok(memtrace_report::merge(parts)?)
            }
        }
    }
}
