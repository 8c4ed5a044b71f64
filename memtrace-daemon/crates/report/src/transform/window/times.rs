//! The options that choose a window, and the part of a trace that they stand for.

use memtrace_proto::{Snapshot, Window};

use crate::{
    display::{
        units::precise_duration,
        when::{self, Time},
    },
    model::timeline::TimeSpan,
    transform::error::{Error, Reason},
};

/// Reports round the length of a trace to a tenth of a second, and clocks are read to the second. A time that is no
/// further outside the trace stands for its edge.
const SLACK_NS: i128 = 100_000_000;
const CLOCK_SLACK_NS: i128 = 1_000_000_000;

/// A moment or a window. The default is the whole trace.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Times {
    /// Show what was live at this time: a duration since the trace began, such as 90s, or a time such as 03:00
    #[arg(long, value_name = "TIME", value_parser = Time::parse, conflicts_with_all = ["from", "to"])]
    pub at: Option<Time>,

    /// Only the window from this time on: `peak` is its highest moment, and `allocated` what was allocated in it
    #[arg(long, value_name = "TIME", value_parser = Time::parse)]
    pub from: Option<Time>,

    /// Only the window up to this time: `live` is what was live then
    #[arg(long, value_name = "TIME", value_parser = Time::parse)]
    pub to: Option<Time>,
}

impl Times {
    /// Whether any time is given.
    pub fn is_set(&self) -> bool {
        self.at.is_some() || self.from.is_some() || self.to.is_some()
    }

    /// The window in this snapshot's trace; `None` if no time is given.
    pub fn window(&self, snapshot: &Snapshot) -> Result<Option<Window>, Error> {
        let place = |time: Option<&Time>| time.map(|time| place(snapshot, time)).transpose();
        let window = Window {
            from_ns: place(self.from.as_ref())?,
            to_ns: place(self.at.as_ref().or(self.to.as_ref()))?,
            is_unix: false,
            only_running: self.at.is_some(),
        };
        Ok(self.is_set().then_some(window))
    }
}

/// When the trace began, in nanoseconds since 1970, and what the snapshot has of it.
fn trace(snapshot: &Snapshot) -> (u64, TimeSpan) {
    let Some(info) = &snapshot.info else { return Default::default() };
    (
        info.started_unix_ns,
        TimeSpan { from_ns: info.window.unwrap_or_default().from_ns(), to_ns: info.taken_ns },
    )
}

/// A time in nanoseconds since the trace began. It fails if that is outside the trace.
fn place(snapshot: &Snapshot, time: &Time) -> Result<u64, Error> {
    let (started, whole) = trace(snapshot);
    let asked = time.in_trace(started, started.saturating_add(whole.to_ns)).map_err(Reason::UnclearTime)?;
    let nearest = asked.min(whole.to_ns.into()).max(whole.from_ns.into());
    let slack = if matches!(time, Time::Since(_)) { SLACK_NS } else { CLOCK_SLACK_NS };
    if (asked - nearest).abs() <= slack {
        return Ok(nearest as u64);
    }
    let asked = match time {
        Time::Since(since) => precise_duration(*since),
        Time::OfDay(text) => text.trim().into(),
        Time::Unix(_) | Time::End => when::describe((asked + i128::from(started)) as u64),
    };
    let edge =
        |time: u64| format!("{} ({})", precise_duration(time), when::describe(started.saturating_add(time)));
    Err(Reason::OutsideTrace { asked, from: edge(whole.from_ns), to: edge(whole.to_ns) }.into())
}

pub fn span_of(snapshot: &Snapshot, window: Window) -> Result<TimeSpan, Error> {
    let (_, whole) = trace(snapshot);
    let time = if window.is_unix { Time::Unix } else { Time::Since };
    let edge = |asked: Option<u64>, default| asked.map_or(Ok(default), |it| place(snapshot, &time(it)));
    let span =
        TimeSpan { from_ns: edge(window.from_ns, whole.from_ns)?, to_ns: edge(window.to_ns, whole.to_ns)? };
    if span.to_ns < span.from_ns {
        return Err(Reason::Backwards {
            from: precise_duration(span.from_ns),
            to: precise_duration(span.to_ns),
        }
        .into());
    }
    Ok(span)
}
