//! Watching the daemon's own health: telling systemd of it, and cleaning up after a failure.

use std::{io, sync::Arc, thread, time::Duration};

use sd_notify::NotifyState;
use tracing::error;

use crate::tracer::Tracer;

const ROUND: Duration = Duration::from_millis(250);

/// Starts the thread. After a failure it takes the probes off at once, since a command may run on for hours.
pub fn start(tracer: Arc<Tracer>) -> io::Result<()> {
    let has_watchdog = sd_notify::watchdog_enabled().is_some();
    let supervise = move || {
        let failed = loop {
            match tracer.health().failed_thread() {
                Some(thread) => break thread,
                None if has_watchdog && tracer.health().is_working() => {
                    _ = sd_notify::notify(&[NotifyState::Watchdog])
                }
                None => {}
            }
            thread::sleep(ROUND);
        };
        error!("tracing has stopped, because the thread {failed} has failed. That is a fault in memtrace");
        tracer.close();
    };
    thread::Builder::new().name("supervise".into()).spawn(supervise).map(drop)
}
