//! The loop of the engine's thread.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, select_biased};
use memtrace_core::{
    engine::{Engine, Settings},
    event::Event,
    question::Answer,
};

use super::{
    Descriptors, Effector, EngineHandle, LossWatch,
    jobs::Job,
    replies::{Replies, Reply},
};
use crate::{
    bpf::{Batch, Delivery, Drain, Merge, RecorderRings, Ring},
    linux::{clock, health::Health},
};

/// The part of `--max-memory` for the records that the engine has yet to take.
const BACKLOG_SHARE: u64 = 8;

/// The part for those that it has parked.
const PARKED_SHARE: u64 = 16;

/// While an image waits for an answer, the replies are looked at after this many records.
const RECORDS_BETWEEN_REPLIES: u32 = 32;

/// New deliveries are looked at after this many.
const RECORDS_BETWEEN_PREVIEWS: u32 = 128;

/// How long all other work waits for an answer once the parked records have their share, and for each further one.
const LAST_CHANCE: Duration = Duration::from_millis(250);
const FURTHER_CHANCE: Duration = Duration::from_millis(10);

/// The engine's end of its channels.
pub struct Inbox {
    deliveries: Receiver<Delivery<Job>>,
    replies: Receiver<Reply>,
    reply_to: Replies,
}

impl Inbox {
    /// Starts the drain. Jobs and records wait until an [`EngineThread`] has been started with the inbox.
    pub fn open(
        rings: Vec<Ring>,
        recorders: RecorderRings,
        max_memory: u64,
        health: &Health,
    ) -> io::Result<(Self, EngineHandle)> {
        let (drain, deliveries) =
            Drain::start(rings, recorders, (max_memory / BACKLOG_SHARE) as usize, health)?;
        let (sender, replies) = crossbeam_channel::unbounded();
        let reply_to = Replies(sender);
        Ok((
            Self { deliveries, replies, reply_to: reply_to.clone() },
            EngineHandle { drain, replies: reply_to },
        ))
    }
}

enum Input {
    Reply(Reply),
    Delivery(Delivery<Job>),
}

pub struct EngineThread {
    engine: Engine,
    inbox: Inbox,
    effector: Effector,
    descriptors: Descriptors,
    /// See [`Event::Tick`].
    names_weight: Arc<AtomicUsize>,
    max_parked: usize,
    /// The deliveries that have had their first look, oldest first.
    previewed: VecDeque<Delivery<Job>>,
    /// The jobs that wait for parked records, oldest first.
    jobs: Vec<Job>,
}

impl EngineThread {
    pub fn new(settings: Settings, inbox: Inbox, effector: Effector, names_weight: Arc<AtomicUsize>) -> Self {
        Self {
            engine: Engine::new(settings),
            inbox,
            effector,
            descriptors: Descriptors::default(),
            names_weight,
            max_parked: (settings.max_memory / PARKED_SHARE) as usize,
            previewed: VecDeque::new(),
            jobs: Vec::new(),
        }
    }

    /// Starts the thread. It calls `between_batches` several times a second.
    pub fn start(
        mut self,
        mut losses: LossWatch,
        health: Health,
        mut between_batches: impl FnMut() + Send + 'static,
    ) -> io::Result<()> {
        health.clone().spawn("engine", move || {
            // Until we have taught it a rule, the kernel copies whole stacks, which costs the target more.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -10);
            let mut merge = Merge::default();
            loop {
                match self.next_input() {
                    Some(Input::Reply(reply)) => health.guard(|| {
                        self.take_reply(reply);
                        self.check_disks();
                    }),
                    Some(Input::Delivery(Delivery::Message(job))) => self.jobs.push(job),
                    // The probes are on their way off, so the books stay as they were.
                    Some(Input::Delivery(Delivery::Records(_))) if health.failed_thread().is_some() => {}
                    Some(Input::Delivery(Delivery::Records(parcel))) => health.guard(|| {
                        if self.previewed.is_empty() {
                            self.preview(&parcel.batch);
                        }
                        losses.news(&self.effector.maps).for_each(|event| self.handle(event));
                        self.take_batch(&parcel.batch, &mut merge);
                        between_batches();
                    }),
                    None => return,
                }
                self.run_jobs(&health);
                health.note_progress();
            }
        })
    }

    /// Waits for the next thing to do. `None` once the drain has gone.
    fn next_input(&mut self) -> Option<Input> {
        if let Ok(reply) = self.inbox.replies.try_recv() {
            return Some(Input::Reply(reply));
        }
        self.previewed.pop_front().map(Input::Delivery).or_else(|| {
            select_biased! {
                recv(self.inbox.replies) -> reply => reply.ok().map(Input::Reply),
                recv(self.inbox.deliveries) -> delivery => delivery.ok().map(Input::Delivery),
            }
        })
    }

    /// See [`Engine::preview`].
    fn preview(&mut self, batch: &Batch) {
        self.engine.set_time(clock::now());
        for (_, record) in batch.records() {
            self.engine.preview(record);
            if self.engine.has_effects() {
                self.settle();
            }
        }
    }

    fn preview_deliveries(&mut self) {
        for _ in 0..self.inbox.deliveries.len() {
            let Ok(delivery) = self.inbox.deliveries.try_recv() else { break };
            if let Delivery::Records(parcel) = &delivery {
                self.preview(&parcel.batch);
            }
            self.previewed.push_back(delivery);
        }
    }

    fn take_batch(&mut self, batch: &Batch, merge: &mut Merge) {
        self.engine.set_time(clock::now());
        self.preview_deliveries();
        let mut since_replies = 0;
        let mut since_preview = 0;
        merge.feed(batch, |record| {
            self.engine.record(record);
            if self.engine.has_effects() {
                self.settle();
            }
            since_preview = (since_preview + 1) % RECORDS_BETWEEN_PREVIEWS;
            if since_preview == 0 {
                self.preview_deliveries();
            }
            if self.engine.is_waiting() {
                since_replies = (since_replies + 1) % RECORDS_BETWEEN_REPLIES;
                if since_replies == 0 {
                    self.take_replies();
                    self.limit_parking();
                }
            }
        });
        let names_weight = self.names_weight.load(Ordering::Relaxed);
        self.handle(Event::Tick { complete_until: batch.complete_until, names_weight });
        self.check_disks();
    }

    fn check_disks(&mut self) {
        self.descriptors.check_disks(&self.engine, clock::now(), &self.inbox.reply_to);
    }

    fn limit_parking(&mut self) {
        let mut deadline = None;
        while self.engine.parked_weight() > self.max_parked {
            match self
                .inbox
                .replies
                .recv_deadline(*deadline.get_or_insert_with(|| Instant::now() + LAST_CHANCE))
            {
                Ok(reply) => self.take_reply(reply),
                Err(_) => {
                    self.handle(Event::StopWaiting);
                    deadline = Some(Instant::now() + FURTHER_CHANCE);
                }
            }
        }
    }

    fn take_replies(&mut self) {
        while let Ok(reply) = self.inbox.replies.try_recv() {
            self.take_reply(reply);
        }
    }

    fn take_reply(&mut self, reply: Reply) {
        let engine = &self.engine;
        let event = match reply {
            Reply::Event(event) => event,
            Reply::File(ticket, mapping, open) => {
                let info = open.and_then(|open| self.descriptors.keep(engine, mapping.tree, open));
                Event::Answer(ticket, Answer::File(mapping, info))
            }
            Reply::Mappings(ticket, image, ranges) => {
                let found = engine.tree_of(image).zip(ranges);
                let found = found.map(|(tree, ranges)| self.descriptors.keep_mapped(engine, tree, ranges));
                Event::Answer(ticket, Answer::Mappings(image, found))
            }
        };
        self.handle(event);
    }

    fn handle(&mut self, event: Event) {
        self.engine.set_time(clock::now());
        self.engine.handle(event);
        self.settle();
    }

    /// Carries out the engine's effects, and has it book the parked records that no longer wait.
    fn settle(&mut self) {
        while self.engine.has_effects() || self.engine.resume() {
            if !self.engine.has_effects() {
                continue;
            }
            for effect in self.engine.take_effects() {
                if let Some(result) =
                    self.effector.carry_out(effect, &mut self.descriptors, &self.inbox.reply_to)
                {
                    self.engine.set_time(clock::now());
                    self.engine.handle(result);
                }
            }
            self.engine.set_time(clock::now());
        }
    }

    fn run_jobs(&mut self, health: &Health) {
        // After a failure, parked records may stay so for good.
        let has_failed = health.failed_thread().is_some();
        while let Some(next) =
            self.jobs.iter().position(|job| has_failed || job.is_due(&self.engine, clock::now()))
        {
            let job = self.jobs.remove(next);
            health.guard(|| self.take_replies());
            health.guard(|| {
                self.engine.set_time(clock::now());
                (job.work)(&mut self.engine, &mut self.descriptors);
                self.settle();
            });
        }
    }
}
