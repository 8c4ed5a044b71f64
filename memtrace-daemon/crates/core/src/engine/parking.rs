//! Holding back an image's records while the engine waits for an answer about it, so that all others can go on.
//!
//! An image's records must keep their order. So must those of the children and programs that its parked records start,
//! and those of a vfork child, which shares its books. They all join its queue.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::{
    ImageId, TreeId,
    effect::{Effect, Effects},
    process::Image,
    question::{Question, Ticket},
    record::{Body, Record},
};

/// A copy of a record, aligned as the original was.
pub struct Parked {
    words: Box<[u64]>,
    len: usize,
    /// When it was parked.
    since: u64,
}

impl Parked {
    fn new(bytes: &[u8], now: u64) -> Self {
        let mut words: Box<[u64]> = vec![0; bytes.len().div_ceil(8)].into();
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { words, len: bytes.len(), since: now }
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }

    fn weight(&self) -> usize {
        self.len + size_of::<Self>() + 16
    }
}

struct Queue {
    /// `None` if its images may have changed trees.
    tree: Option<TreeId>,
    /// When it last asked a question.
    asked: u64,
    /// The books of its images are complete up to this moment.
    complete_until: u64,
    awaited: Vec<Ticket>,
    records: VecDeque<Parked>,
    images: Vec<ImageId>,
}

impl Queue {
    /// When the oldest of its records was parked or, if it has none, when it asked.
    fn waits_since(&self) -> u64 {
        self.records.front().map_or(self.asked, |first| first.since.min(self.asked))
    }
}

/// Names a queue by the image that it began with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct QueueId(ImageId);

#[derive(Default)]
pub struct Parking {
    queues: HashMap<QueueId, Queue>,
    by_image: HashMap<ImageId, QueueId>,
    /// The queues that have had all their answers.
    ready: Vec<QueueId>,
    unanswered: HashMap<Ticket, Question>,
    last_ticket: u64,
    weight: usize,
    /// Whether records that have been parked for too long are being booked, without waiting for any answer.
    pub has_overdue: bool,
}

impl Parking {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub fn queue_of(&self, image: ImageId) -> Option<QueueId> {
        self.by_image.get(&image).copied()
    }

    /// Asks a question, unless it is under way, and holds back the image's records from `time` on until the answer.
    pub fn ask(
        &mut self,
        image: &Image,
        time: u64,
        now: u64,
        question: Question,
        effects: &mut Effects,
    ) -> QueueId {
        let under_way = self.unanswered.iter().find(|(_, other)| question.is_same(other));
        let ticket = under_way.map(|(&ticket, _)| ticket).unwrap_or_else(|| {
            self.last_ticket += 1;
            let ticket = Ticket(self.last_ticket);
            self.unanswered.insert(ticket, question.clone());
            effects.push(Effect::Ask(ticket, question));
            ticket
        });
        let books = image.books_id();
        let id = self.queue_of(image.identity.id).or(self.queue_of(books)).unwrap_or(QueueId(books));
        let queue = self.queues.entry(id).or_insert_with(|| {
            self.by_image.insert(books, id);
            Queue {
                tree: Some(image.identity.tree),
                asked: now,
                complete_until: time,
                awaited: Vec::new(),
                records: VecDeque::new(),
                images: vec![books],
            }
        });
        queue.asked = now;
        queue.awaited.push(ticket);
        id
    }

    /// Parks a record behind the others. `bytes` are those of `record`.
    pub fn park(&mut self, id: QueueId, record: &Record, bytes: &[u8], now: u64) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let started = match record.body {
            Body::Fork(fork) => Some(ImageId(fork.child)),
            Body::Exec(exec, _) => Some(ImageId(exec.next)),
            _ => None,
        };
        if let Some(image) = started {
            queue.images.push(image);
            self.by_image.insert(image, id);
        }
        let parked = Parked::new(bytes, now);
        self.weight += parked.weight();
        queue.records.push_back(parked);
    }

    /// Parks a record that is to be tried again first.
    pub fn park_first(&mut self, id: QueueId, bytes: &[u8], now: u64) {
        let Some(queue) = self.queues.get_mut(&id) else { return };
        let parked = Parked::new(bytes, queue.records.front().map_or(now, |next| next.since));
        self.weight += parked.weight();
        queue.records.push_front(parked);
    }

    /// Notes that a question has been answered, and says whether this is its first answer.
    pub fn answered(&mut self, ticket: Ticket) -> bool {
        for (&id, queue) in self.queues.iter_mut().filter(|(_, queue)| queue.awaited.contains(&ticket)) {
            queue.awaited.retain(|&other| other != ticket);
            if queue.awaited.is_empty() {
                self.ready.push(id);
            }
        }
        self.unanswered.remove(&ticket).is_some()
    }

    /// The next record that no longer has to wait.
    pub fn next(&mut self) -> Option<Parked> {
        while let Some(&id) = self.ready.last() {
            if let Some(queue) = self.queues.get_mut(&id).filter(|queue| queue.awaited.is_empty()) {
                if let Some(parked) = queue.records.pop_front() {
                    self.weight -= parked.weight();
                    // A record begins with its time.
                    queue.complete_until = parked.words[0];
                    return Some(parked);
                }
                queue.images.iter().for_each(|image| _ = self.by_image.remove(image));
                self.queues.remove(&id);
            }
            self.ready.pop();
        }
        None
    }

    /// The questions for which some queue has been waiting since `time` or before.
    pub fn awaited_since(&self, time: u64) -> HashMap<Ticket, Question> {
        let late = self.queues.values().filter(|queue| queue.waits_since() <= time);
        self.questions_of(late)
    }

    /// The questions that one queue waits for.
    pub fn awaited_by(&self, id: QueueId) -> HashMap<Ticket, Question> {
        self.questions_of(self.queues.get(&id).into_iter())
    }

    fn questions_of<'a>(&self, queues: impl Iterator<Item = &'a Queue>) -> HashMap<Ticket, Question> {
        let tickets = queues.flat_map(|queue| &queue.awaited);
        tickets.filter_map(|ticket| Some((*ticket, self.unanswered.get(ticket)?.clone()))).collect()
    }

    /// The moment from which on some records of `tree`, or of any tree, are not in the books yet.
    pub fn incomplete_from(&self, tree: Option<TreeId>) -> Option<u64> {
        let queues = self
            .queues
            .values()
            .filter(|queue| tree.zip(queue.tree).is_none_or(|(wanted, own)| wanted == own));
        queues.map(|queue| queue.complete_until).min()
    }

    /// Since when an image has been waiting, if it is.
    pub fn waits_since(&self, image: ImageId) -> Option<u64> {
        self.queues.get(&self.queue_of(image)?).map(Queue::waits_since)
    }

    /// From now on, the present queues count for every tree.
    pub fn forget_trees(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.tree = None);
    }

    /// About how much memory the records take.
    pub fn weight(&self) -> usize {
        self.weight
    }
}
