//! Dividing the screen among the panes, and drawing the heading, the warning, the footer and the help.

use memtrace_report::{Paint, process::gap_kinds, text::headline};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Modifier, Stylize},
    text::{Line, Span},
    widgets::{Clear, Paragraph},
};

use super::{
    process_pane, row_pane, stack_pane,
    state::{Feed, Mode, State},
    widgets::{pane, untrusted},
};

const KEYS: [(&str, &str); 13] = [
    ("↑ ↓  j k", "choose a row; also PgUp, PgDn, Home and End"),
    ("Enter", "open the row's stacks, and close them"),
    ("← →  Tab", "choose a process"),
    ("a", "all processes"),
    ("e", "show or hide the processes that have ended"),
    ("d", "next domain"),
    ("v", "next view: live, peak, allocated, temporary"),
    ("s", "sort by size or by growth"),
    ("g", "group by line, function, module or stack"),
    ("/", "keep the stacks with a frame that matches; Esc clears"),
    ("Space", "pause"),
    ("q", "quit"),
    ("", "▲ marks steady growth, and ~ an estimate"),
];

fn heading(state: &State) -> Line<'static> {
    let feed = match state.feed {
        _ if state.error.is_some() => "stale".red().bold(),
        Feed::Saved => "saved".into(),
        Feed::Paused => "paused".yellow().bold(),
        Feed::Live => "live".green(),
    };
    let headline = headline(&state.analysis.snapshot.info.clone().unwrap_or_default());
    Line::from(vec![" memtrace ".bold().reversed(), " ".into(), feed, "  ".into(), headline.dim()])
}

/// What makes the figures on the screen incomplete.
fn warning(state: &State) -> Option<Line<'static>> {
    if let Some(error) = &state.error {
        return Some(untrusted(&format!(" ! {error}")).red().into());
    }
    let snapshot = &state.analysis.snapshot;
    let gaps = match snapshot.processes.iter().find(|it| Some(it.id) == state.process) {
        Some(process) => Vec::from_iter(process.gaps.iter().map(|gap| &*gap.detail)).join("; "),
        None => gap_kinds(snapshot.info.as_slice(), &snapshot.processes).join(", "),
    };
    (!gaps.is_empty()).then(|| untrusted(&format!(" ! Gaps: {gaps}")).yellow().into())
}

fn footer(state: &State, width: u16) -> Line<'static> {
    let keys: &[_] = match state.mode {
        Mode::Typing => return Line::from(vec![" / ".bold(), untrusted(&state.filter), " ".reversed()]),
        Mode::Stacks(_) => &[("q", "quit"), ("Esc", "back"), ("↑↓", "scroll")],
        Mode::Rows | Mode::Help => &[
            ("q", "quit"),
            ("?", "help"),
            ("Enter", "stacks"),
            ("←→", "process"),
            ("d", "domain"),
            ("v", "view"),
            ("s", "sort"),
            ("g", "group"),
            ("/", "filter"),
        ],
    };
    let mut line = Line::default();
    for (key, action) in keys {
        let more = [format!(" {key} ").bold().cyan(), format!("{action} ").dim()];
        if line.width() + more.iter().map(Span::width).sum::<usize>() <= usize::from(width) + 1 {
            line.extend(more);
        }
    }
    line
}

fn help(screen: &mut Frame, area: Rect) {
    let lines = KEYS.map(|(key, action)| Line::from(vec![format!("{key:10}").bold().cyan(), action.into()]));
    let area = area.centered(Constraint::Length(68), Constraint::Length(KEYS.len() as u16 + 2));
    screen.render_widget(Clear, area);
    screen.render_widget(Paragraph::new(lines.to_vec()).block(pane("Keys".bold())), area);
}

pub fn draw(screen: &mut Frame, state: &mut State, paint: Paint) {
    let area = screen.area();
    let warning = warning(state);
    let tree_height = (state.tree.len() + 4).max(7).min(usize::from(area.height / 3).max(5)) as u16;
    let heights = [1, tree_height, u16::from(warning.is_some())].map(Constraint::Length);
    let [top, upper, middle, lower, bottom] =
        Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)])).areas(area);
    screen.render_widget(heading(state), top);
    process_pane::draw(screen, upper, state);
    screen.render_widget(warning.unwrap_or_default(), middle);
    match state.mode {
        Mode::Stacks(line) => state.mode = Mode::Stacks(stack_pane::draw(screen, lower, state, line)),
        _ => row_pane::draw(screen, lower, state),
    }
    screen.render_widget(footer(state, area.width), bottom);
    if state.mode == Mode::Help {
        help(screen, area);
    }
    // The panes always draw in colour, so it is taken off here if the user wants none.
    for cell in screen.buffer_mut().content.iter_mut().filter(|_| !paint.is_on()) {
        cell.set_fg(Color::Reset).modifier.remove(Modifier::DIM);
    }
}
