//! Uprobes: what to probe, where exactly, and in which processes.

mod catalogue;
pub mod expected;
mod follow;
mod inspect;
mod perf;
mod set;
mod tracefs;
mod tree;
mod x86_64;

pub use self::{
    follow::{FollowError, Follower},
    inspect::Options,
    set::Prober,
};
