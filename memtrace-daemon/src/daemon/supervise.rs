//! Watching the daemon's own health: feeding systemd's watchdog, and shutting down after a failure.

use std::{io, sync::Arc, thread, time::Duration};

use nix::{
    sys::signal::{Signal, kill},
    unistd::getpid,
};
use sd_notify::NotifyState;
use tracing::error;

use crate::{linux::health::Health, tracer::Tracer};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// When the daemon exits after one of its threads has failed.
#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    AtOnce,
    /// A launched command must not be disturbed, and its status is the daemon's.
    AfterCommand,
}

/// Starts the thread. After a failure it takes the probes off at once, since a command may run on for hours.
///
/// SIGTERM must already be blocked, and be what the main thread waits for.
pub fn start(tracer: Arc<Tracer>, exit: Exit) -> io::Result<()> {
    let supervise = move || {
        let failed = wait_for_failure(tracer.health());
        error!("tracing has stopped, because the thread {failed} has failed. That is a fault in memtrace");
        if exit == Exit::AtOnce {
            let _ = kill(getpid(), Signal::SIGTERM);
        }
        tracer.close();
    };
    thread::Builder::new().name("supervise".into()).spawn(supervise).map(drop)
}

/// Returns the name of the first thread that fails. Until then, feeds the watchdog whenever the engine makes progress.
fn wait_for_failure(health: &Health) -> &str {
    let has_watchdog = sd_notify::watchdog_enabled().is_some();
    loop {
        if let Some(thread) = health.failed_thread() {
            return thread;
        }
        if has_watchdog && health.is_working() {
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        thread::sleep(POLL_INTERVAL);
    }
}
