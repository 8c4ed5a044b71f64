//! Reports as JSON. docs/snapshots.md lists the keys.
//!
//! The keys are a promise to users: add to them, and never change one.

mod diff;
mod escape;
mod findings;
mod footprint;
mod leaks;
mod snapshot;
mod stacks;

pub(super) use self::{diff::write_diff, snapshot::write};
pub use self::{escape::write_value, leaks::write_leaks};
