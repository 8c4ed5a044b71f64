//! The books of one domain of one process: what is live, and what each stack has done.
//!
//! Pure accounting: events go in, in order, and figures come out.

mod accounts;
mod blocks;
mod books;
mod counters;
mod occupancy;
mod pages;
mod pool;
mod ranges;
#[cfg(test)]
mod tests;
mod threads;
mod timeline;

// For tests that take made-up events all the way to a report.
#[doc(hidden)]
pub use self::accounts::Accounts;
pub(crate) use self::{
    accounts::MergePlan,
    books::Books,
    occupancy::HeapPage,
    pages::{Lifted, Pages},
    ranges::Ranges,
};
pub use self::{
    accounts::{Account, Backing, Figures, Level, Moment, Statement},
    counters::{Amount, Counters},
    occupancy::{Occupancy, Pin},
    pool::{Action, Extent, ExtentKind, Pool, PoolEvent, PrivatePool},
    timeline::{Point, Timeline},
};

/// When, and on which thread, something happened.
#[derive(Clone, Copy, Debug)]
pub struct At {
    /// See [`SECOND`](crate::SECOND).
    pub time: u64,
    /// The thread's id.
    pub thread: u32,
}
