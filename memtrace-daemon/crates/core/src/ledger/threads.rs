//! A value for each thread of a process. Those that stand for a recorder's rings are found with no hashing.

use hashbrown::HashMap;
use memtrace_common::recorder::ring_of;

#[derive(Default)]
pub struct Threads<T> {
    by_ring: Vec<T>,
    by_id: HashMap<u32, T>,
}

impl<T: Default> Threads<T> {
    /// The thread's value, which starts as the default.
    #[inline(always)]
    pub fn entry(&mut self, thread: u32) -> &mut T {
        match ring_of(thread) {
            Some(ring) if ring < self.by_ring.len() => &mut self.by_ring[ring],
            _ => self.look_up_or_add(thread),
        }
    }

    fn look_up_or_add(&mut self, thread: u32) -> &mut T {
        let Some(ring) = ring_of(thread) else { return self.by_id.entry(thread).or_default() };
        self.by_ring.resize_with(ring + 1, T::default);
        &mut self.by_ring[ring]
    }

    pub fn get_mut(&mut self, thread: u32) -> Option<&mut T> {
        match ring_of(thread) {
            Some(ring) => self.by_ring.get_mut(ring),
            None => self.by_id.get_mut(&thread),
        }
    }

    /// For a thread that the kernel has seen end. A ring passes to another thread.
    pub fn remove(&mut self, thread: u32) {
        self.by_id.remove(&thread);
    }

    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.by_ring.iter().chain(self.by_id.values())
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.by_ring.iter_mut().chain(self.by_id.values_mut())
    }
}
