//! The daemon's events, such as the start of a process or an out-of-memory kill, as text.

use std::time::{Duration, UNIX_EPOCH};

use memtrace_proto::{Event, event::Kind};

use crate::{
    display::{escape::printable, table::shorten, units::bytes},
    model::process::command_line,
};

/// The name of a kind of event, such as `oom_kill`.
pub fn kind_name(kind: Kind) -> String {
    kind.as_str_name().trim_start_matches("KIND_").to_ascii_lowercase()
}

/// When the event happened: in UTC, to the millisecond.
pub fn time(event: &Event) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(event.time_unix_ns)).to_string()
}

/// One line for a person, safe for a terminal.
pub fn describe(event: &Event) -> String {
    let Some(process) = &event.process else { return printable(&event.detail).into() };
    let mut who = vec![shorten(&printable(&command_line(process)), 60).to_string()];
    let place = if !process.pod.is_empty() {
        format!("{} in pod {}", process.container, crate::model::process::pod(process))
    } else if !process.job.is_empty() {
        format!("job {}", process.job)
    } else {
        process.unit.clone()
    };
    who.extend((!place.is_empty()).then(|| printable(&place).into()));
    who.extend(event.rss_bytes.map(|rss| format!("RSS {}", bytes(rss))));
    format!("pid {} ({}): {}", process.pid, who.join("; "), printable(&event.detail))
}
