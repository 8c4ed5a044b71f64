//! The part of the trace that a report is about, and how accurate its figures are.

use memtrace_proto::{self as proto, resolution::Accuracy};
use serde::Serialize;

#[derive(Serialize)]
pub struct Window {
    from_ns: u64,
    to_ns: u64,
}

impl From<proto::Window> for Window {
    fn from(window: proto::Window) -> Self {
        Self { from_ns: window.from_ns(), to_ns: window.to_ns() }
    }
}

#[derive(Serialize)]
pub struct Resolution {
    live: Option<&'static str>,
    peak: Option<&'static str>,
    allocated: Option<&'static str>,
    time_ns: u64,
    peak_at_most_bytes: u64,
}

fn mark(accuracy: Accuracy) -> Option<&'static str> {
    match accuracy {
        Accuracy::Unspecified => None,
        Accuracy::Estimate => Some("estimate"),
        Accuracy::AtLeast => Some("at_least"),
        Accuracy::AtMost => Some("at_most"),
    }
}

impl From<proto::Resolution> for Resolution {
    fn from(it: proto::Resolution) -> Self {
        Self {
            live: mark(it.live()),
            peak: mark(it.peak()),
            allocated: mark(it.allocated()),
            time_ns: it.time_ns,
            peak_at_most_bytes: it.peak_at_most_bytes,
        }
    }
}
