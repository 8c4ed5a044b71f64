//! Messages on standard error, for a terminal or for the journal.

use std::{env, fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

struct Plain {
    program: &'static str,
    to_journal: bool,
}

/// The variable is inherited by programs whose output goes elsewhere, so it names the stream.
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

pub fn start(program: &'static str, verbose: bool) {
    let (ours, theirs) = if verbose { (Level::DEBUG, Level::WARN) } else { (Level::INFO, Level::ERROR) };
    let layer = tracing_subscriber::fmt::layer()
        .event_format(Plain { program, to_journal: is_journal() })
        .with_writer(io::stderr)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(layer)
        .with(Targets::new().with_default(theirs).with_target("memtrace", ours))
        .init();
}
