//! The upper panes: the process tree, and the chosen domain over time.

use memtrace_proto::Domain;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::{Line, Span},
    widgets::{Row, Sparkline, Table, TableState},
};

use super::{
    rows::{figure, growth, history, time_span},
    screen::{pane, untrusted},
    state::State,
};
use memtrace_report::{
    frames,
    select::{domain_key, domain_of},
    text::processes::{rss, state as fate},
    units::{about, bytes, count, duration},
};

/// The chosen domain of each chosen process.
pub fn domains(state: &State) -> Vec<&Domain> {
    let key = state.domain();
    state
        .processes()
        .flat_map(|process| &process.domains)
        .filter(|domain| domain_key(domain) == key)
        .collect()
}

pub fn draw(frame: &mut Frame, area: Rect, state: &State) {
    let chart = if area.width >= 110 { area.width / 4 } else { 0 };
    let [left, right] = Layout::horizontal([Constraint::Fill(1), Constraint::Length(chart)]).areas(area);
    draw_tree(frame, left, state);
    let domains = domains(state);
    let (from, to) = time_span(state);
    let values = history(
        domains.iter().filter_map(|it| it.timeline.as_ref()),
        (from, to),
        chart.saturating_sub(4).into(),
    );
    let most = about(domains.iter().any(|it| it.estimated), bytes(values.iter().copied().max().unwrap_or(0)));
    let block = pane(vec![untrusted(state.domain().0).bold(), format!(" up to {most}").into()])
        .title_bottom(Line::from(format!(" {} ", duration(to - from)).dim()).right_aligned());
    // The widget multiplies them by its height.
    let top = values.iter().copied().max().unwrap_or(0).max(1) as f64;
    let heights = values.iter().map(|&value| (value as f64 / top * 1000.0) as u64);
    frame.render_widget(Sparkline::default().data(heights).style(Color::Blue).block(block), right);
}

fn draw_tree(frame: &mut Frame, area: Rect, state: &State) {
    let snapshot = &state.books.snapshot;
    let key = state.domain();
    let mut rates = vec![0.0; snapshot.processes.len()];
    for (usage, rate) in snapshot.usages.iter().zip(&state.books.growth) {
        if domain_key(domain_of(snapshot, usage)) == key {
            rates[usage.process as usize] += rate;
        }
    }
    let figures = |indexes: &[usize]| {
        let rate = indexes.iter().map(|&at| rates[at]).sum();
        let domains = || {
            indexes.iter().flat_map(|&at| &snapshot.processes[at].domains).filter(|it| domain_key(it) == key)
        };
        let sum = domains().map(|it| state.view.of(it.counters).0).reduce(u64::saturating_add);
        let estimated = domains().any(|it| it.estimated);
        [figure(sum.map_or("-".into(), |sum| about(estimated, bytes(sum)))), growth(rate, estimated)]
    };
    let line =
        |pid: Span<'static>,
         fate: Span<'static>,
         rss: String,
         [size, rate]: [Line<'static>; 2],
         name: Line<'static>| { Row::new([figure(pid), fate.into(), figure(rss), size, rate, name]) };
    let everyone = format!("all ({})", count(state.tree.len() as u64, "process", "processes"));
    let mut rows = vec![line(
        "".into(),
        "".into(),
        String::new(),
        figures(&Vec::from_iter(state.tree.iter().map(|row| row.index))),
        everyone.into(),
    )];
    let mut pid_width = 3;
    for row in &state.tree {
        let process = &snapshot.processes[row.index];
        let pid = untrusted(&frames::pid(process));
        pid_width = pid_width.max(pid.width().min(24) as u16);
        let fate = match fate(process) {
            fate if process.oom_killed => fate.red(),
            fate if fate == "running" => fate.into(),
            fate => fate.dim(),
        };
        let mark = if process.gaps.is_empty() { "" } else { "! " };
        let name = vec![row.branches.clone().dim(), mark.yellow(), untrusted(&frames::command_line(process))];
        let figures = figures(&[row.index]);
        rows.push(line(pid, fate, rss(process).map_or("-".into(), bytes), figures, name.into()));
    }
    let titles = [figure(state.view.name().to_uppercase()), figure("GROWTH/MIN")];
    let header = line("PID".into(), "STATE".into(), "RSS".into(), titles, "PROCESS".into()).dim();
    let widths = [pid_width, 10, 9, 10, 11].map(Constraint::Length).into_iter().chain([Constraint::Fill(1)]);
    let hidden =
        if state.hidden > 0 { format!(" e shows {} that ended ", state.hidden) } else { String::new() };
    let block = pane("Processes".bold()).title_bottom(Line::from(hidden.dim()).right_aligned());
    let table = Table::new(rows, widths).header(header).column_spacing(2).block(block);
    let chosen = state.tree.iter().position(|row| Some(snapshot.processes[row.index].id) == state.process);
    let mut cursor = TableState::new().with_selected(chosen.map_or(0, |at| at + 1));
    frame.render_stateful_widget(
        table.highlight_symbol("› ").row_highlight_style(Style::new().bold()),
        area,
        &mut cursor,
    );
}
