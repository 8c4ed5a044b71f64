//! The lower pane: the largest lines, or the stacks of one of them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use memtrace_proto::{Process, Timeline};
use ratatui::{
    Frame,
    layout::{Constraint, Rect},
    style::{Color, Stylize},
    text::{Line, Span},
    widgets::{Block, Paragraph, Row as TableRow, Table},
};

use super::{
    processes::domains,
    screen::{pane, untrusted},
    state::{Row, State, VIEWS},
};
use memtrace_report::{
    Selection, frames, leaks, printable,
    select::domain_keys,
    table::shorten,
    text::{self, Layout},
    timeline::{bars, resample},
    units::{about, bytes, duration, number, signed_bytes},
};

const TREND_WIDTH: usize = 12;
const MAX_STACKS: usize = 100;

pub fn figure<'a>(text: impl Into<Span<'a>>) -> Line<'a> {
    Line::from(text.into()).right_aligned()
}

pub fn growth(rate: f64, estimated: bool) -> Line<'static> {
    let text = about(estimated, signed_bytes(rate as i64));
    figure(match rate as i64 {
        0 => "·".dim(),
        1.. => text.red(),
        _ => text.green(),
    })
}

/// The time in which the chosen processes were traced.
pub fn time_span(state: &State) -> (u64, u64) {
    let snapshot = &state.books.snapshot;
    state
        .processes()
        .map(|it| leaks::watched(snapshot, it))
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        .unwrap_or_default()
}

/// The sum of the timelines, in so many `slices`.
pub fn history<'a>(
    timelines: impl Iterator<Item = &'a Timeline>,
    (from, to): (u64, u64),
    slices: usize,
) -> Vec<u64> {
    timelines.fold(vec![0; slices], |sums, timeline| {
        sums.into_iter()
            .zip(resample(timeline, from, to, slices))
            .map(|(a, b): (u64, u64)| a.saturating_add(b))
            .collect()
    })
}

fn tabs(names: impl Iterator<Item = (String, bool)>) -> Vec<Span<'static>> {
    let tab = |(name, chosen): (String, bool)| {
        let name = untrusted(&format!(" {name} "));
        if chosen { name.bold().reversed() } else { name.dim() }
    };
    names.map(tab).collect()
}

fn frame_of(state: &State, width: u16) -> Block<'static> {
    let domain = state.domain();
    let all = domain_keys(&state.books.snapshot.processes);
    let domains = |every: bool| {
        tabs(
            all.iter()
                .filter(|&&it| every || it == domain)
                .map(|&it| (frames::domain_title(it), it == domain)),
        )
    };
    let views = |every: bool| {
        tabs(
            VIEWS
                .iter()
                .filter(|&&it| every || it == state.view)
                .map(|&it| (it.name().into(), it == state.view)),
        )
    };
    let fits =
        |spans: &[Vec<Span>; 2]| spans.concat().iter().map(Span::width).sum::<usize>() + 8 <= width.into();
    let choices = [[domains(true), views(true)], [domains(true), views(false)]];
    let [domains, mut views] = choices.into_iter().find(fits).unwrap_or([domains(false), views(false)]);
    views.insert(0, " ".into());
    views.push(" ".into());
    pane(domains).title(Line::from(views).right_aligned())
}

/// What the rows are, and how they were chosen.
fn caption(state: &State) -> Line<'static> {
    let rows = Layout::report(&Selection { group_by: state.group, ..Selection::default() })
        .entries(state.rows.len());
    let order = if state.by_growth { "growth" } else { "size" };
    let window = state
        .books
        .window_ns
        .map_or("lasting growth only".into(), |it| format!("growth over the last {}", duration(it)));
    let filter = if state.filter.is_empty() { String::new() } else { format!("matching {} ", state.filter) };
    Line::from(vec![
        format!(" {rows} ").dim(),
        untrusted(&filter).yellow(),
        format!("by {order} · {window} ").dim(),
    ])
}

fn owners<'a>(state: &'a State, usages: &[usize]) -> Vec<&'a Process> {
    let snapshot = &state.books.snapshot;
    let indexes: BTreeSet<_> = usages.iter().map(|&at| snapshot.usages[at].process).collect();
    indexes.into_iter().map(|at| &snapshot.processes[at as usize]).collect()
}

/// Its function is padded to `width`.
fn place(row: &Row, width: usize) -> Line<'static> {
    let Some(frame) = &row.key.frame else { return "(no frames)".dim().into() };
    let function = format!("{:width$}", shorten(&printable(&frames::function(frame)), 60));
    let location = frames::location(frame).map(|it| format!("  {it}")).unwrap_or_default();
    Line::from(vec![
        function.into(),
        untrusted(&location).cyan(),
        Span::from(text::kind(&row.key.kind)).dim(),
    ])
}

pub fn draw(frame: &mut Frame, area: Rect, state: &State) {
    let block = frame_of(state, area.width).title_bottom(caption(state).right_aligned());
    if state.rows.is_empty() {
        let why = match (state.tree.is_empty(), state.filter.is_empty()) {
            (true, _) => "No process is followed. Start with `memtracectl follow PID`.".into(),
            (_, true) => {
                format!("No {} here. Try another view (v) or domain (d).", state.view.measure())
            }
            _ => "No stack matches. Esc clears the filter.".into(),
        };
        return frame.render_widget(Paragraph::new(why.dim()).block(block), area);
    }
    let domains = domains(state);
    let span = time_span(state);
    let usages = &state.books.snapshot.usages;
    let total = domains.iter().map(|it| state.view.of(it.counters).0).fold(0, u64::saturating_add);
    let estimated = domains.iter().any(|it| it.estimated);
    // A narrow terminal keeps its room for the names.
    let wanted = [0, 0, 70, 100, 0, 85, 0, 0, 125].map(|least| area.width >= least);
    fn keep<T>(cells: [T; 9], wanted: [bool; 9]) -> impl Iterator<Item = T> {
        cells.into_iter().zip(wanted).filter_map(|(cell, wanted)| wanted.then_some(cell))
    }
    let height = usize::from(area.height.saturating_sub(3)).max(1);
    let cursor = state.cursor();
    let shown = state.rows.iter().enumerate().skip(cursor / height * height).take(height);
    let functions =
        shown.clone().filter_map(|(_, row)| row.key.frame.as_ref()).map(|it| frames::function(it).len());
    let function_width = functions.filter(|&it| it <= usize::from(area.width) / 6).max().unwrap_or(0);
    let rows = shown.map(|(at, row)| {
        let timelines = row.usages.iter().filter_map(|&at| usages[at].timeline.as_ref());
        let cells = [
            if at == cursor { "›" } else { "" }.cyan().into(),
            figure(about(estimated, bytes(row.bytes))),
            figure(format!("{:.0}%", 100.0 * row.bytes as f64 / total.max(1) as f64)),
            figure(number(row.count)),
            growth(row.growth, estimated),
            format!(" {}", bars(&history(timelines, span, TREND_WIDTH)))
                .fg(if row.growth > 0.0 { Color::Blue } else { Color::DarkGray })
                .into(),
            if row.steady { "▲" } else { "" }.red().into(),
            place(row, function_width),
            match owners(state, &row.usages)[..] {
                [only] => figure(untrusted(&frames::pid(only)).dim()),
                ref many => figure(format!("{} processes", many.len()).dim()),
            },
        ];
        let row = TableRow::new(keep(cells, wanted));
        if at == cursor { row.bold().underlined() } else { row }
    });
    let pieces = text::pieces(state.domain().0, 0)[2..].to_uppercase();
    let [view, group] = [state.view.name(), state.group.name()].map(str::to_uppercase);
    let titles = [
        "".into(),
        figure(view),
        figure("SHARE"),
        figure(pieces),
        figure("GROWTH/MIN"),
        " HISTORY".into(),
        "".into(),
        group.into(),
        figure("PID"),
    ];
    let widths = [1, 10, 6, 11, 12, TREND_WIDTH as u16 + 1, 1, 0, 14]
        .map(|it| if it == 0 { Constraint::Fill(1) } else { Constraint::Length(it) });
    let table = Table::new(rows, keep(widths, wanted)).header(TableRow::new(keep(titles, wanted)).dim());
    frame.render_widget(table.block(block), area);
}

/// Returns the first line that it shows, which is `scroll` unless that is past the end.
pub fn draw_stacks(frame: &mut Frame, area: Rect, state: &State, scroll: usize) -> usize {
    let (snapshot, Some(row)) = (&state.books.snapshot, state.rows.get(state.cursor())) else { return 0 };
    let mut by_stack = BTreeMap::<_, Vec<_>>::new();
    row.usages.iter().for_each(|&at| by_stack.entry(snapshot.usages[at].stack).or_default().push(at));
    let sum = |usages: &[usize]| {
        let figures = usages.iter().map(|&at| state.view.of(snapshot.usages[at].counters));
        figures.fold((0, 0), |a: (u64, u64), b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)))
    };
    let mut stacks: Vec<_> =
        by_stack.into_iter().map(|(stack, usages)| (sum(&usages), stack, usages)).collect();
    stacks.sort_by_key(|it| Reverse(it.0));

    let layout = Layout::report(&Selection { whole_stacks: true, ..Selection::default() });
    let estimated = domains(state).iter().any(|it| it.estimated);
    let mut lines = Vec::new();
    for ((size, count), stack, usages) in stacks.iter().take(MAX_STACKS) {
        let rest = format!(
            " in {}, {}",
            text::pieces(state.domain().0, *count),
            text::owners(&owners(state, usages))
        );
        lines.push(Line::from(vec![about(estimated, bytes(*size)).bold(), rest.into()]));
        let frames = text::frame_rows(snapshot, *stack, &layout);
        let width =
            frames.iter().filter(|it| it.len() > 1).map(|it| it[0].chars().count()).max().unwrap_or(0);
        let width = width.min(usize::from(area.width) * 3 / 5).max(2);
        lines.extend(frames.into_iter().map(|cells| match &cells[..] {
            [function, location] => {
                let function = shorten(function, width);
                Line::from(vec![format!("  {function:width$}  ").into(), location.clone().cyan()])
            }
            _ => format!("  {}", cells.concat()).into(),
        }));
        lines.push(Line::default());
    }
    lines.pop();
    let scroll = scroll.min(lines.len().saturating_sub(area.height.saturating_sub(2).into()));
    let shown =
        if stacks.len() > MAX_STACKS { format!("the largest {MAX_STACKS} of ") } else { String::new() };
    let caption = format!(" {shown}{} by {} ", layout.entries(stacks.len()), state.view.measure());
    let block = pane(place(row, 0).bold()).title_bottom(Line::from(caption.dim()).right_aligned());
    frame.render_widget(Paragraph::new(lines.split_off(scroll)).block(block), area);
    scroll
}
