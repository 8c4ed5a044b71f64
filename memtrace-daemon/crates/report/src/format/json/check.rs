//! The verdict of `check`.

use std::io::{self, Write};

use memtrace_proto::{LimitResult, Verdict, verdict::Outcome};
use serde_json::{Value, json};

use super::{
    escape::write_value,
    stacks::{Frame, ProcessRef},
};

fn name(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Passed => "passed",
        Outcome::Failed => "failed",
        Outcome::Unknown | Outcome::Unspecified => "unknown",
    }
}

fn result(it: &LimitResult) -> Value {
    let lines = it.lines.iter().map(|line| {
        json!({"bytes": line.bytes, "baseline_bytes": line.baseline_bytes, "frame": line.frame.as_ref().map(Frame::new)})
    });
    json!({
        "limit": it.limit,
        "outcome": name(it.outcome()),
        "text": it.text,
        "limit_bytes": it.limit_bytes,
        "bytes": it.bytes,
        "at_most_bytes": it.at_most_bytes,
        "baseline_bytes": it.baseline_bytes,
        "function": it.function,
        "process": it.process.as_ref().map(ProcessRef::from),
        "lines": Value::from_iter(lines),
        "gaps": it.gaps,
    })
}

/// Writes the outcome, and each limit's result.
pub fn write_verdict(verdict: &Verdict, out: &mut dyn Write) -> io::Result<()> {
    let results = Value::from_iter(verdict.results.iter().map(result));
    write_value(&json!({"outcome": name(verdict.outcome()), "results": results, "notes": verdict.notes}), out)
}
