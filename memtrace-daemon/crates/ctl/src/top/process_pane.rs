//! The upper panes: the process tree, and the chosen domain over time.

use memtrace_proto::process;
use memtrace_report::{
    domain::DomainKey,
    process::{command_line, is_marked, pid_label, rss, state_label},
    units::{bytes, count, duration, mark_estimate},
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::{Line, Span},
    widgets::{Row, Sparkline, Table, TableState},
};

use super::{
    state::State,
    widgets::{growth_cell, history, pane, right_aligned, untrusted},
};

pub fn draw(screen: &mut Frame, area: Rect, state: &State) {
    let chart_width = if area.width >= 110 { area.width / 4 } else { 0 };
    let [left, right] =
        Layout::horizontal([Constraint::Fill(1), Constraint::Length(chart_width)]).areas(area);
    draw_tree(screen, left, state);
    draw_chart(screen, right, state);
}

fn draw_chart(screen: &mut Frame, area: Rect, state: &State) {
    let domains = state.domains();
    let span = state.time_span();
    let timelines = domains.iter().filter_map(|it| it.timeline.as_ref());
    // The border and the padding take four columns.
    let values = history(timelines, span, area.width.saturating_sub(4).into());
    let most = values.iter().copied().max().unwrap_or(0);
    let scale = mark_estimate(domains.iter().any(|it| it.estimated), bytes(most));
    let block = pane(vec![untrusted(state.domain().name).bold(), format!(" up to {scale}").into()])
        .title_bottom(Line::from(format!(" {} ", duration(span.duration_ns())).dim()).right_aligned());
    // The widget multiplies each value by its height, which could overflow with bytes.
    let heights = values.iter().map(|&value| (value as f64 / most.max(1) as f64 * 1000.0) as u64);
    screen.render_widget(Sparkline::default().data(heights).style(Color::Blue).block(block), area);
}

/// `figures` are the size and the growth.
fn table_row<'a>(
    pid: Span<'a>,
    state: Span<'a>,
    rss: String,
    figures: [Line<'a>; 2],
    name: Line<'a>,
) -> Row<'a> {
    let [size, growth] = figures;
    Row::new([right_aligned(pid), state.into(), right_aligned(rss), size, growth, name])
}

fn draw_tree(screen: &mut Frame, area: Rect, state: &State) {
    let snapshot = &state.analysis.snapshot;
    let key = state.domain();
    let mut rates = vec![0.0; snapshot.processes.len()];
    for (usage, growth) in snapshot.usages.iter().zip(&state.analysis.growth) {
        if DomainKey::of_usage(snapshot, usage) == key {
            rates[usage.process as usize] += growth.bytes_per_minute;
        }
    }
    let figures = |indexes: &[usize]| {
        let rate = indexes.iter().map(|&at| rates[at]).sum();
        let domains = || {
            indexes
                .iter()
                .flat_map(|&at| &snapshot.processes[at].domains)
                .filter(|it| DomainKey::of(it) == key)
        };
        let sum = domains().map(|it| state.view.of(it.counters).bytes).reduce(u64::saturating_add);
        let estimated = domains().any(|it| it.estimated);
        [
            right_aligned(sum.map_or("-".into(), |sum| mark_estimate(estimated, bytes(sum)))),
            growth_cell(rate, estimated),
        ]
    };
    let everyone = format!("all ({})", count(state.tree.len() as u64, "process", "processes"));
    let mut rows = vec![table_row(
        "".into(),
        "".into(),
        String::new(),
        figures(&Vec::from_iter(state.tree.iter().map(|row| row.index))),
        everyone.into(),
    )];
    let mut pid_width = 3;
    for row in &state.tree {
        let process = &snapshot.processes[row.index];
        let pid = untrusted(&pid_label(process));
        pid_width = pid_width.max(pid.width().min(24) as u16);
        let label = state_label(process);
        let label = match process.state() {
            _ if process.oom_killed => label.red(),
            process::State::Running | process::State::Unspecified => label.into(),
            _ => label.dim(),
        };
        let mark = if is_marked(process) { "! " } else { "" };
        let name = vec![row.branches.clone().dim(), mark.yellow(), untrusted(&command_line(process))];
        let figures = figures(&[row.index]);
        rows.push(table_row(pid, label, rss(process).map_or("-".into(), bytes), figures, name.into()));
    }
    let titles = [right_aligned(state.view.name().to_uppercase()), right_aligned("GROWTH/MIN")];
    let header = table_row("PID".into(), "STATE".into(), "RSS".into(), titles, "PROCESS".into()).dim();
    let widths = [pid_width, 10, 9, 10, 11].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    let hidden =
        if state.hidden > 0 { format!(" e shows {} that ended ", state.hidden) } else { String::new() };
    let block = pane("Processes".bold()).title_bottom(Line::from(hidden.dim()).right_aligned());
    let table = Table::new(rows, widths).header(header).column_spacing(2).block(block);
    let chosen = state.tree.iter().position(|row| Some(snapshot.processes[row.index].id) == state.process);
    // The first row is that of all processes.
    let mut cursor = TableState::new().with_selected(chosen.map_or(0, |at| at + 1));
    screen.render_stateful_widget(
        table.highlight_symbol("› ").row_highlight_style(Style::new().bold()),
        area,
        &mut cursor,
    );
}
