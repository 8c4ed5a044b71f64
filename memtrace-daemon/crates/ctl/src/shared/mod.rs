//! What memtraced needs as well as memtracectl: both start commands, write files, log and speak TLS.
#![expect(missing_docs, reason = "the public items are not settled")]

pub mod command;
pub mod credentials;
pub mod launch;
pub mod log;
pub mod output;
pub mod signals;
mod sudo;
