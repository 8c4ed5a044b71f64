//! The lower pane: the largest lines, functions, modules or stacks.

use memtrace_report::{
    View,
    domain::domain_keys,
    frame,
    process::pid_label,
    table::sparkline,
    units::{bytes, duration, mark_estimate, number},
};
use ratatui::{
    Frame,
    layout::{Constraint, Rect},
    style::{Color, Stylize},
    text::{Line, Span},
    widgets::{Block, Paragraph, Row as TableRow, Table},
};

use super::{
    state::State,
    widgets::{growth_cell, history, pane, right_aligned, row_label, untrusted},
};

const HISTORY_WIDTH: u16 = 12;

struct Column {
    width: Constraint,
    /// A pane that is narrower than this leaves the column out, to keep room for the names.
    min_pane_width: u16,
}

const COLUMNS: [Column; 9] = [
    Column { width: Constraint::Length(1), min_pane_width: 0 }, // the cursor
    Column { width: Constraint::Length(10), min_pane_width: 0 }, // the bytes
    Column { width: Constraint::Length(6), min_pane_width: 70 }, // their share
    Column { width: Constraint::Length(11), min_pane_width: 100 }, // the blocks
    Column { width: Constraint::Length(12), min_pane_width: 0 }, // the growth
    Column { width: Constraint::Length(HISTORY_WIDTH + 1), min_pane_width: 85 }, // the history
    Column { width: Constraint::Length(1), min_pane_width: 0 }, // the mark of steady growth
    Column { width: Constraint::Fill(1), min_pane_width: 0 },   // the name
    Column { width: Constraint::Length(14), min_pane_width: 125 }, // the pid
];

/// Of one item for each of [`COLUMNS`], those whose columns the pane has room for.
fn visible<T>(items: [T; COLUMNS.len()], pane_width: u16) -> impl Iterator<Item = T> {
    let with_columns = items.into_iter().zip(COLUMNS);
    with_columns.filter_map(move |(item, column)| (pane_width >= column.min_pane_width).then_some(item))
}

/// The names of all the `choices`, with the chosen one highlighted.
fn tabs<T: Copy + PartialEq>(choices: &[T], chosen: T, name: impl Fn(T) -> String) -> Vec<Span<'static>> {
    let tab = |&choice: &T| {
        let name = untrusted(&format!(" {} ", name(choice)));
        if choice == chosen { name.bold().reversed() } else { name.dim() }
    };
    choices.iter().map(tab).collect()
}

/// The border, with tabs for the domains and the views. If they don't all fit, it shows only the chosen ones.
fn border(state: &State, width: u16) -> Block<'static> {
    let all = domain_keys(&state.analysis.snapshot.processes);
    let chosen = Vec::from_iter(all.iter().copied().filter(|&it| it == state.domain()));
    let domains = |keys| tabs(keys, state.domain(), |key| key.title());
    let views = |views: &[View]| tabs(views, state.view, |view| view.name().into());
    let fits =
        |spans: &[Vec<Span>; 2]| spans.concat().iter().map(Span::width).sum::<usize>() + 8 <= width.into();
    let choices = [[domains(&all), views(&View::ALL)], [domains(&all), views(&[state.view])]];
    let shortest = [domains(&chosen), views(&[state.view])];
    let [domains, mut views] = choices.into_iter().find(fits).unwrap_or(shortest);
    views.insert(0, " ".into());
    views.push(" ".into());
    pane(domains).title(Line::from(views).right_aligned())
}

/// What the rows are, and how they were chosen.
fn caption(state: &State) -> Line<'static> {
    let rows = state.group.count(state.rows.len());
    let order = if state.by_growth { "growth" } else { "size" };
    let window = state
        .analysis
        .window_ns
        .map_or("lasting growth only".into(), |it| format!("growth over the last {}", duration(it)));
    let filter = if state.filter.is_empty() { String::new() } else { format!("matching {} ", state.filter) };
    Line::from(vec![
        format!(" {rows} ").dim(),
        untrusted(&filter).yellow(),
        format!("by {order} · {window} ").dim(),
    ])
}

pub fn draw(screen: &mut Frame, area: Rect, state: &State) {
    let block = border(state, area.width).title_bottom(caption(state).right_aligned());
    if state.rows.is_empty() {
        let why = match (state.tree.is_empty(), state.filter.is_empty()) {
            (true, _) => "No process is followed. Start with `memtracectl follow PID`.".into(),
            (_, true) => {
                format!("No {} here. Try another view (v) or domain (d).", state.view.measure())
            }
            _ => "No stack matches. Esc clears the filter.".into(),
        };
        return screen.render_widget(Paragraph::new(why.dim()).block(block), area);
    }
    let domains = state.domains();
    let span = state.time_span();
    let usages = &state.analysis.snapshot.usages;
    let total = domains.iter().map(|it| state.view.of(it.counters).bytes).fold(0, u64::saturating_add);
    let estimated = domains.iter().any(|it| it.estimated);
    let height = usize::from(area.height.saturating_sub(3)).max(1);
    let cursor = state.cursor();
    // The rows are shown a page at a time.
    let shown = state.rows.iter().enumerate().skip(cursor / height * height).take(height);
    let functions =
        shown.clone().filter_map(|(_, row)| row.key.frame.as_ref()).map(|it| frame::function(it).len());
    let function_width = functions.filter(|&it| it <= usize::from(area.width) / 6).max().unwrap_or(0);
    let rows = shown.map(|(at, row)| {
        let timelines = row.usages.iter().filter_map(|&at| usages[at].timeline.as_ref());
        let cells = [
            if at == cursor { "›" } else { "" }.cyan().into(),
            right_aligned(mark_estimate(estimated, bytes(row.amount.bytes))),
            right_aligned(format!("{:.0}%", 100.0 * row.amount.bytes as f64 / total.max(1) as f64)),
            right_aligned(number(row.amount.count)),
            growth_cell(row.growth.bytes_per_minute, estimated),
            format!(" {}", sparkline(&history(timelines, span, HISTORY_WIDTH.into())))
                .fg(if row.growth.bytes_per_minute > 0.0 { Color::Blue } else { Color::DarkGray })
                .into(),
            if row.growth.is_steady { "▲" } else { "" }.red().into(),
            row_label(row, function_width),
            match state.processes_of(&row.usages)[..] {
                [only] => right_aligned(untrusted(&pid_label(only)).dim()),
                ref many => right_aligned(format!("{} processes", many.len()).dim()),
            },
        ];
        let row = TableRow::new(visible(cells, area.width));
        if at == cursor { row.bold().underlined() } else { row }
    });
    let units = format!("{}s", state.domain().unit()).to_uppercase();
    let titles = [
        "".into(),
        right_aligned(state.view.name().to_uppercase()),
        right_aligned("SHARE"),
        right_aligned(units),
        right_aligned("GROWTH/MIN"),
        " HISTORY".into(),
        "".into(),
        state.group.name().to_uppercase().into(),
        right_aligned("PID"),
    ];
    let widths = visible(COLUMNS.map(|column| column.width), area.width);
    let table = Table::new(rows, widths).header(TableRow::new(visible(titles, area.width)).dim());
    screen.render_widget(table.block(block), area);
}
