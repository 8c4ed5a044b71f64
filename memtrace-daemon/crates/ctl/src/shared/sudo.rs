//! Who is behind sudo.

use nix::unistd::{Gid, Uid, geteuid};

/// The user and group of whoever called sudo, unless that was root.
pub fn caller() -> Option<(Uid, Gid)> {
    let number = |name| std::env::var(name).ok()?.parse().ok();
    let user = Uid::from_raw(number("SUDO_UID")?);
    let group = Gid::from_raw(number("SUDO_GID")?);
    (geteuid().is_root() && !user.is_root()).then_some((user, group))
}
