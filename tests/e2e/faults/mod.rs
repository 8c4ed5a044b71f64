//! Whatever happens to the daemon, the target carries on; and whatever a target or a client does, so does the daemon.

mod claims;
mod clients;
mod crowds;
mod daemon;
mod damage;
mod guest;
mod overflow;
mod storage;
mod targets;

use crate::support::{Sandbox, Server};

/// A shell that runs each order.
fn shell(sandbox: &Sandbox) -> Server {
    Server::spawn(
        sandbox
            .command("sh")
            .args(["-c", r#"echo ready; while read order; do eval "$order"; echo $?; done"#]),
    )
}
