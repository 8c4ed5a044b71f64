//! The books of one of CUDA's or PyTorch's domains.

use hashbrown::HashMap;

use super::OutOfMemory;
use crate::{
    ledger::{At, Books, Pool},
    stack::StackRef,
};

/// How many failed requests are kept: the first and the latest, since a program can catch any number.
const MAX_OUT_OF_MEMORY: usize = 8;

/// How many of the stacks that were live are kept with each.
const MAX_LIVE_STACKS: usize = 1000;

#[derive(Default)]
pub struct DeviceBooks {
    pub books: Books<StackRef>,
    pub pool: Pool<StackRef>,
    pub out_of_memory: Vec<OutOfMemory>,
    /// The sizes of the blocks that PyTorch has taken from CUDA.
    pub held_by_torch: HashMap<u64, u64>,
    /// Whether PyTorch has told us its totals for this GPU. A trace doesn't, and without them zeros would pass for exact.
    pub has_totals: bool,
}

impl DeviceBooks {
    /// The live bytes that PyTorch has not taken.
    pub fn outside_torch(&self) -> u64 {
        let live = self.books.accounts.total().live.bytes;
        self.held_by_torch.values().fold(live, |rest, &size| rest.saturating_sub(size))
    }

    /// Keeps a request that has found no room, with what was live.
    pub fn note_out_of_memory(&mut self, at: At, requested: u64, stack: &StackRef, by_torch: bool) {
        // PyTorch retries a failed call from another place in its allocator, and the two are one request.
        let is_retry_of = |last: &OutOfMemory| {
            (last.at.thread, last.requested) == (at.thread, requested)
                && last.stack.python.has_lines_of(&stack.python)
                && last.stack != *stack
        };
        if by_torch && self.out_of_memory.last().is_some_and(is_retry_of) {
            return;
        }
        let accounts = self.books.accounts.iter().map(|it| (it.stack.clone(), it.counters().live));
        let mut live: Vec<_> = accounts.filter(|(_, live)| live.bytes > 0).collect();
        live.sort_by_key(|(_, live)| std::cmp::Reverse(live.bytes));
        live.truncate(MAX_LIVE_STACKS);
        if self.out_of_memory.len() == MAX_OUT_OF_MEMORY {
            self.out_of_memory.remove(1);
        }
        let allocated = self.books.accounts.total().live.bytes;
        let reserved = self.pool.reserved;
        self.out_of_memory.push(OutOfMemory {
            at,
            requested,
            stack: stack.clone(),
            allocated,
            reserved,
            live,
            by_torch,
        });
    }
}
