//! Whatever happens to the daemon, the target carries on; and whatever a target or a client does, so does the daemon.

mod guest;
