//! The threads of `--snapshot-every`: one takes the snapshots, and one stores the events.

use std::{
    io,
    sync::Arc,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use memtrace_proto::{Event, event::Kind};
use tokio::sync::broadcast::error::RecvError;

use super::state_dir::{Occasion, StateDir, unix_ns};
use crate::tracer::{Query, Subset, Tracer};

pub fn start(tracer: &Arc<Tracer>, state_dir: &Arc<StateDir>, every: Duration) -> io::Result<()> {
    let mut events = tracer.subscribe();
    let mut store = state_dir.clone().event_writer()?;
    tracer.health().spawn("events", move || {
        loop {
            match events.blocking_recv() {
                Ok(published) => store(published.event),
                Err(RecvError::Lagged(missed)) => store(Event {
                    kind: Kind::Missed.into(),
                    time_unix_ns: unix_ns(SystemTime::now()),
                    detail: format!("{missed} events were not stored, because the disk did not keep up"),
                    ..Event::default()
                }),
                Err(RecvError::Closed) => return,
            }
        }
    })?;
    let (books, state_dir) = (tracer.clone(), state_dir.clone());
    tracer.health().spawn("history", move || {
        loop {
            thread::sleep(until_next(SystemTime::now(), every));
            let Ok(snapshot) = books.snapshot(Query::default(), Subset::All) else { return };
            state_dir.add_to_history(Occasion::Periodic, &snapshot);
        }
    })
}

/// Snapshots are taken at whole multiples of their interval, such as 03:00 and 03:10, and so at once on all hosts.
fn until_next(now: SystemTime, every: Duration) -> Duration {
    let since_last = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() % every.as_nanos();
    every - Duration::from_nanos(since_last as u64)
}
