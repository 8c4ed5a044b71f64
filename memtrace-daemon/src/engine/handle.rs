//! How other threads reach the engine.

use std::sync::mpsc;

use memtrace_core::{engine::Engine, event::Event};

use super::{
    Descriptors,
    jobs::{Job, Wait, Work},
    replies::Replies,
};
use crate::{
    bpf::Drain,
    linux::{clock, worker::Stopped},
};

#[derive(Clone)]
pub struct EngineHandle {
    pub(super) drain: Drain<Job>,
    pub(super) replies: Replies,
}

impl EngineHandle {
    fn send(&self, wait: Wait, work: Work) {
        self.drain.post(Job { wait, time: clock::now(), work });
    }

    /// Runs `work` once what has happened so far is in the books.
    pub fn call<R: Send + 'static>(
        &self,
        wait: Wait,
        work: impl FnOnce(&mut Engine) -> R + Send + 'static,
    ) -> Result<R, Stopped> {
        self.run(wait, |engine, _| work(engine))
    }

    /// Runs work that hands open files to the engine. It waits for no parked record.
    pub fn call_with_files<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine, &mut Descriptors) -> R + Send + 'static,
    ) -> Result<R, Stopped> {
        self.run(Wait::Nothing, work)
    }

    fn run<R: Send + 'static>(
        &self,
        wait: Wait,
        work: impl FnOnce(&mut Engine, &mut Descriptors) -> R + Send + 'static,
    ) -> Result<R, Stopped> {
        let (reply, result) = mpsc::sync_channel(1);
        self.send(wait, Box::new(move |engine, descriptors| drop(reply.send(work(engine, descriptors)))));
        result.recv().map_err(|_| Stopped)
    }

    /// Has `work` run, and waits neither for it nor for a parked record.
    pub fn post(&self, work: impl FnOnce(&mut Engine) + Send + 'static) {
        self.send(Wait::Nothing, Box::new(|engine, _| work(engine)));
    }

    /// Gives it an event, ahead of any later job.
    pub fn tell(&self, event: Event) {
        self.replies.tell(event);
    }
}
