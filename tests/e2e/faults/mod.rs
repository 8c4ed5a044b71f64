//! Whatever happens to the daemon, the target carries on; and whatever a target or a client does, so does the daemon.

mod claims;
mod clients;
mod crowds;
mod daemon;
mod damage;
mod guest;
mod overflow;
mod stall;
mod storage;
mod targets;

use crate::support::shell;
