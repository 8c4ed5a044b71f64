//! What memtraced needs as well as memtracectl: both start commands, write files, log and speak TLS.

#[cfg(target_os = "linux")]
pub mod command;
pub mod credentials;
#[cfg(target_os = "linux")]
pub mod fast;
#[cfg(target_os = "linux")]
pub mod launch;
#[cfg(target_os = "linux")]
pub mod log;
pub mod output;
#[cfg(target_os = "linux")]
pub mod signals;
#[cfg(unix)]
mod sudo;
pub mod trust;
