//! From snapshots to what a format writes: a smaller snapshot, a diff or a list of leaks.

pub mod check;
mod compact;
pub mod diff;
pub mod digest;
pub mod error;
mod filter;
pub mod findings;
pub mod fold;
pub mod group;
pub mod largest;
#[cfg(test)]
mod leak_tests;
pub mod leaks;
pub mod merge;
pub mod needs;
mod select_leaks;
pub mod selection;
pub mod window;
mod workers;
