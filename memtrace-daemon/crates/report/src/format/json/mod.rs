//! Reports as JSON. docs/snapshots.md lists the keys.
//!
//! The keys are a promise to users: add to them, and never change one.

mod check;
mod diff;
mod escape;
mod findings;
mod footprint;
mod gpu;
mod leaks;
mod snapshot;
mod stacks;
mod window;

pub use self::{check::write_verdict, escape::write_value, leaks::write_leaks};
pub(super) use self::{diff::write_diff, snapshot::write};
