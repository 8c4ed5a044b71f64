//! Uprobes: what to probe, where exactly, and in which processes.

mod adopt;
mod budget;
mod catalogue;
mod choose;
mod expected;
mod files;
mod follow;
mod inlining;
mod inspect;
mod lease;
mod pins;
mod reassign;
mod set;
mod sites;
mod spread;
mod tree;
mod writers;
mod x86_64;

pub use self::{
    choose::{Selector, cgroup_path},
    follow::{FollowError, Follower, Order, Settings},
    inspect::inspect_now,
    pins::Pins,
    set::Prober,
};
