//! Uprobes: which allocators there are, which of their instructions to probe, and putting the probes on.

mod catalogue;
pub mod expected;
mod guard;
mod inlining;
mod inspect;
mod lease;
mod pins;
mod scope;
mod set;
mod sites;

#[cfg(all(test, target_arch = "x86_64"))]
pub use self::catalogue::JEMALLOC;
pub use self::{
    inspect::{allocators_in, inspect},
    lease::Lease,
    pins::Pins,
    scope::{MAX_PASSES, Reach, Scope, close_all},
    set::{ProbeSet, Prober},
    sites::Returns,
};
