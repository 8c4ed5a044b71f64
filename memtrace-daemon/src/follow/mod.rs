//! The thread that starts and stops the tracing of process trees, and keeps their probes in step with their files.
//!
//! Once a process is a member and its threads are in scope, the kernel carries both on to all that it starts. The
//! follower only deals with what was there before, and with the few things that break that chain.

mod adopt;
mod budget;
mod expecting;
mod follower;
mod membership;
mod order;
mod probing;
mod reassign;
mod selector;
mod teaching;
mod tree;
mod trees;
mod writers;

pub use self::{
    follower::{Follower, Settings},
    membership::Membership,
    order::{FollowError, Order},
    probing::Probing,
    selector::{Selector, cgroup_path},
    trees::TreeList,
};
