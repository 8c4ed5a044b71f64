//! Connecting a process's recorder, and keeping it in step with the process's entry in the kernel.

use std::{fs::File, sync::Arc};

use memtrace_common::{maps::Process, python::Interpreter, recorder::Request};

use super::Maps;
use crate::bpf::{command, recorded::Connection};

/// Each takes one of the daemon's mappings, of which the kernel allows some 65,000.
const MAX_RECORDERS: usize = 8192;

/// Why a process is left to the probes.
pub enum Refusal {
    ForNow,
    ForGood,
}

impl Maps {
    /// Returns the memory that the process is to map. `is_fit` is asked while the process runs the image that it is for.
    pub fn connect_recorder(
        &self,
        pid: u32,
        request: Request,
        is_fit: impl FnOnce() -> bool,
    ) -> Result<File, Refusal> {
        let process = self.process(pid).ok_or(Refusal::ForGood)?;
        let image = process.image;
        if !is_fit() || !self.is_running(pid, image) {
            return Err(Refusal::ForGood);
        }
        let mut connections = self.recorders.lock();
        // A vfork child would connect in its parent's name.
        if process.books != image || connections.len() >= MAX_RECORDERS {
            return Err(Refusal::ForNow);
        }
        // One that has given up waiting asks again.
        if connections.get(&pid).is_some_and(|earlier| {
            earlier.image == image && earlier.was_used.load(std::sync::atomic::Ordering::Relaxed)
        }) {
            return Err(Refusal::ForGood);
        }
        let (connection, memory) = Connection::new(image, request.objects != 0, self.sample_interval)
            .map_err(|_| Refusal::ForNow)?;
        command::run(&self.connect_recorder, &[pid.into(), image, request.mark_offset])
            .map_err(|_| Refusal::ForGood)?;
        let connection = Arc::new(connection);
        self.instruct(pid, &connection);
        self.recorders.start_draining(connection.clone());
        connections.insert(pid, connection).inspect(|earlier| earlier.close());
        Ok(memory)
    }

    /// Passes on what has changed to the recorders whose pid and image are `wanted`, and closes those whose image has ended.
    pub fn instruct_recorders(&self, wanted: impl Fn(u32, u64) -> bool) {
        let mut connections = self.recorders.lock();
        connections
            .retain(|&pid, connection| !wanted(pid, connection.image) || self.instruct(pid, connection));
    }

    /// Says whether the image is still followed.
    fn instruct(&self, pid: u32, connection: &Connection) -> bool {
        let process = self.process(pid).filter(|process| process.image == connection.image);
        match process {
            Some(process) => {
                connection.instruct(process.heap, process.heap_so_far, || self.python_of(&process))
            }
            None => connection.close(),
        }
        process.is_some()
    }

    /// The interpreter that the probes know a process to have, and its anchor.
    fn python_of(&self, process: &Process) -> Option<(Interpreter, u64)> {
        let loaded = self.loaded.lock().get(&process.books, 0).map_or(process.python, |loaded| loaded.0);
        (loaded.file_key != 0).then_some(())?;
        Some((self.interpreters.lock().get(&loaded.file_key, 0).ok()?.0, loaded.anchor))
    }
}
