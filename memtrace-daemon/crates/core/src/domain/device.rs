//! The books of one of CUDA's or PyTorch's domains.

use super::{OutOfMemory, call::Request};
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
    /// Where PyTorch's totals for this GPU are from. A trace has none, and without them zeros would pass for exact.
    pub totals: Option<TotalsSource>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TotalsSource {
    /// PyTorch has reported them, and will report each change.
    Reports,
    /// They were read from the process's memory.
    Memory,
}

impl DeviceBooks {
    /// Keeps a request that has found no room, with what was live.
    pub fn note_out_of_memory(&mut self, at: At, request: Request, stack: &StackRef, by_torch: bool) {
        let requested = request.size;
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
            private_pool: request.private_pool,
            private_free: self
                .pool
                .private_free()
                .filter(|_| self.pool.segment_bytes() >= self.pool.reserved),
            live,
            by_torch,
        });
    }
}
