//! The pieces that several panes are drawn with.

use memtrace_proto::Timeline;
use memtrace_report::{
    frame, printable,
    table::shorten,
    text::kind_suffix,
    timeline::{TimeSpan, resample},
    units::{mark_estimate, signed_bytes},
};
use ratatui::{
    style::{Color, Stylize},
    text::{Line, Span},
    widgets::{Block, BorderType, Padding},
};

use super::rows::Row;

/// Text from a traced process, with its control characters spelled out.
pub fn untrusted(text: &str) -> Span<'static> {
    printable(text).into_owned().into()
}

/// A border with a title.
pub fn pane<'a>(title: impl Into<Line<'a>>) -> Block<'a> {
    let mut title = title.into();
    title.spans.insert(0, " ".into());
    title.spans.push(" ".into());
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Color::DarkGray)
        .title_style(Color::Reset)
        .title(title)
        .padding(Padding::horizontal(1))
}

pub fn right_aligned<'a>(text: impl Into<Span<'a>>) -> Line<'a> {
    Line::from(text.into()).right_aligned()
}

pub fn growth_cell(bytes_per_minute: f64, estimated: bool) -> Line<'static> {
    let text = mark_estimate(estimated, signed_bytes(bytes_per_minute as i64));
    right_aligned(match bytes_per_minute as i64 {
        0 => "·".dim(),
        1.. => text.red(),
        _ => text.green(),
    })
}

/// The sum of the timelines, in so many `slices`.
pub fn history<'a>(timelines: impl Iterator<Item = &'a Timeline>, span: TimeSpan, slices: usize) -> Vec<u64> {
    timelines.fold(vec![0; slices], |sums, timeline| {
        sums.into_iter()
            .zip(resample(timeline, span, slices))
            .map(|(a, b): (u64, u64)| a.saturating_add(b))
            .collect()
    })
}

/// The row's function, padded to `width`, and its location.
pub fn row_label(row: &Row, width: usize) -> Line<'static> {
    let Some(frame) = &row.key.frame else { return "(no frames)".dim().into() };
    let function = format!("{:width$}", shorten(&printable(&frame::function(frame)), 60));
    let location = frame::location(frame).map(|it| format!("  {it}")).unwrap_or_default();
    Line::from(vec![
        function.into(),
        untrusted(&location).cyan(),
        Span::from(kind_suffix(&row.key.kind)).dim(),
    ])
}
