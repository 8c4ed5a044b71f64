//! What events are called, and when they happened.

use std::time::{Duration, UNIX_EPOCH};

use memtrace_proto::{Event, event::Kind};

/// Such as "oom_kill".
pub fn kind_name(kind: Kind) -> String {
    kind.as_str_name().trim_start_matches("KIND_").to_ascii_lowercase()
}

/// In UTC, to the millisecond.
pub fn time(event: &Event) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(event.time_unix_ns)).to_string()
}
