//! Keeping one tree from using up what the others need.

use std::{os::fd::AsRawFd, sync::LazyLock};

use nix::sys::resource::{Resource, getrlimit};

/// Whether a tree may keep what it has just taken of something of which `used` out of `capacity` are gone.
///
/// The first half is for anybody. The second is for the trees that hold little, so that even all the trees of one user
/// can't take it. `held` counts what the tree has.
pub fn is_fair(used: usize, capacity: usize, held: impl FnOnce() -> usize) -> bool {
    used <= capacity / 2 || held() <= (capacity / 256).max(32)
}

/// The same for a new descriptor. The kernel gives out the lowest free number, so that many are in use.
pub fn is_fair_descriptor(descriptor: &impl AsRawFd, held: impl FnOnce() -> usize) -> bool {
    static LIMIT: LazyLock<u64> =
        LazyLock::new(|| getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft));
    is_fair(descriptor.as_raw_fd() as usize, *LIMIT as usize, held)
}

/// What a tree is told.
pub fn exceeded(what: &str) -> std::io::Error {
    std::io::Error::other(format!("its tree has used its share of the daemon's {what}"))
}
