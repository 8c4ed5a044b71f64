//! What a snapshot needs of one domain.

use super::Domain;
use crate::{
    ledger::{Amount, At, Pool, PrivatePool, Statement},
    stack::StackRef,
};

/// A request that a device had no room for.
#[derive(Clone)]
pub struct OutOfMemory {
    /// When it failed.
    pub at: At,
    /// The bytes that it asked for.
    pub requested: u64,
    /// Where it was made.
    pub stack: StackRef,
    /// The domain's live bytes at that moment.
    pub allocated: u64,
    /// What PyTorch had reserved on the device at that moment.
    pub reserved: u64,
    /// The private pool that it was made in.
    pub private_pool: Option<PrivatePool>,
    /// What was free in private pools at that moment.
    pub private_free: Option<u64>,
    /// The largest of the stacks that were live.
    pub live: Vec<(StackRef, Amount)>,
    /// Whether it is a call to CUDA that PyTorch made.
    pub(super) by_torch: bool,
}

/// A copy of one domain's books, without the table of live blocks.
#[derive(Clone)]
pub struct DomainSummary {
    /// Which domain it is.
    pub domain: Domain,
    /// Its figures, in all and by stack.
    pub statement: Statement<StackRef>,
    /// PyTorch's blocks, segments and latest events. Empty in other domains.
    pub pool: Pool<StackRef>,
    /// The first and the latest requests that found no room.
    pub out_of_memory: Vec<OutOfMemory>,
}

impl DomainSummary {
    /// Every stack that it refers to.
    pub fn stacks(&self) -> impl Iterator<Item = &StackRef> {
        let pool = &self.pool;
        let extents = pool.segments.values().chain(pool.events.iter().map(|event| &event.extent));
        self.statement
            .accounts
            .iter()
            .map(|account| &account.stack)
            .chain(extents.flat_map(|extent| &extent.stack))
            .chain(
                self.out_of_memory
                    .iter()
                    .flat_map(|it| it.live.iter().map(|(stack, _)| stack).chain([&it.stack])),
            )
    }
}
