//! The daemon's messages, on standard error.

use std::fmt;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Plain
{
    fn format_event(&self, context: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        let level = if *event.metadata().level() == Level::WARN { "warning: " } else { "" };
        writeln!(out, "memtraced: {level}{}", crate::report::printable(&message))
    }
}

pub fn start(verbose: bool) {
    let (ours, theirs) = if verbose { (Level::DEBUG, Level::WARN) } else { (Level::INFO, Level::ERROR) };
    let layer = tracing_subscriber::fmt::layer()
        .event_format(Plain)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(layer)
        .with(Targets::new().with_default(theirs).with_target("memtrace", ours))
        .init();
}
