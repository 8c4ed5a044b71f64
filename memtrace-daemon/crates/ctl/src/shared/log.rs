//! Messages on standard error, for a terminal or for the journal.

use std::{env, fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

/// Formats a message as `program: text`, or for the journal as `<priority>text`.
struct Plain {
    program: &'static str,
    to_journal: bool,
}

/// Whether standard error is systemd's journal. `JOURNAL_STREAM` is inherited by programs whose output goes elsewhere,
/// so the device and inode in it must match too.
fn is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}

/// As syslog numbers them.
fn priority(level: Level) -> u8 {
    match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Plain
{
    fn format_event(&self, context: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let level = *event.metadata().level();
        let message = memtrace_report::printable(&message);
        if self.to_journal {
            return writeln!(out, "<{}>{message}", priority(level));
        }
        writeln!(out, "{}: {}{message}", self.program, if level == Level::WARN { "warning: " } else { "" })
    }
}

/// Sends `tracing`'s messages to standard error. `verbose` adds memtrace's debug messages and its libraries' warnings.
pub fn start(program: &'static str, verbose: bool) {
    let ours = if verbose { Level::DEBUG } else { Level::INFO };
    let of_libraries = if verbose { Level::WARN } else { Level::ERROR };
    let layer = tracing_subscriber::fmt::layer()
        .event_format(Plain { program, to_journal: is_journal() })
        .with_writer(io::stderr)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(layer)
        .with(Targets::new().with_default(of_libraries).with_target("memtrace", ours))
        .init();
}
