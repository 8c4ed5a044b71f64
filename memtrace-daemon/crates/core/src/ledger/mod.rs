//! The books of one domain of one process: what is live, and what each stack has done.
//!
//! Pure accounting: events go in, in order, and figures come out.

mod accounts;
mod blocks;
mod books;
mod counters;
mod pages;
mod pool;
mod ranges;
#[cfg(test)]
mod tests;
mod timeline;

pub use self::{
    accounts::{ACCOUNT_WEIGHT, Account, Accounts, Backing, MergePlan, Statement},
    books::Books,
    counters::{Amount, Counters},
    pages::{Lifted, Pages},
    pool::{Action, Event, Extent, Pool},
    ranges::Ranges,
    timeline::Timeline,
};

/// When, and on which thread, something happened.
#[derive(Clone, Copy, Debug)]
pub struct At {
    pub time: u64,
    pub thread: u32,
}
