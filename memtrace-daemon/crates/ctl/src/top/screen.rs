//! The screen's parts, and the lines around its panes.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Modifier, Stylize},
    text::{Line, Span},
    widgets::{Block, BorderType, Clear, Padding, Paragraph},
};

use super::{
    processes, rows,
    state::{Mode, State},
};
use memtrace_report::{self as report, Paint, printable, text::moment};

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

/// Text from a traced process.
pub fn untrusted(text: &str) -> Span<'static> {
    printable(text).into_owned().into()
}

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

fn heading(state: &State) -> Line<'static> {
    let source = match (&state.trouble, state.is_live, state.paused) {
        (Some(_), ..) => "stale".red().bold(),
        (_, false, _) => "saved".into(),
        (_, _, true) => "paused".yellow().bold(),
        _ => "live".green(),
    };
    let moment = moment(&state.books.snapshot.info.clone().unwrap_or_default());
    Line::from(vec![" memtrace ".bold().reversed(), " ".into(), source, "  ".into(), moment.dim()])
}

/// What makes the figures on the screen incomplete.
fn warning(state: &State) -> Option<Line<'static>> {
    if let Some(trouble) = &state.trouble {
        return Some(untrusted(&format!(" ! {trouble}")).red().into());
    }
    let snapshot = &state.books.snapshot;
    let gaps = match snapshot.processes.iter().find(|it| Some(it.id) == state.process) {
        Some(process) => Vec::from_iter(process.gaps.iter().map(|gap| &*gap.detail)).join("; "),
        None => report::gap_kinds(snapshot.info.as_slice(), &snapshot.processes).join(", "),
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

fn help(frame: &mut Frame, area: Rect) {
    let lines = KEYS.map(|(key, action)| Line::from(vec![format!("{key:10}").bold().cyan(), action.into()]));
    let area = area.centered(Constraint::Length(68), Constraint::Length(KEYS.len() as u16 + 2));
    frame.render_widget(Clear, area);
    frame.render_widget(Paragraph::new(lines.to_vec()).block(pane("Keys".bold())), area);
}

pub fn draw(frame: &mut Frame, state: &mut State, paint: Paint) {
    let area = frame.area();
    let warning = warning(state);
    let processes = (state.tree.len() + 4).max(7).min(usize::from(area.height / 3).max(5)) as u16;
    let heights = [1, processes, u16::from(warning.is_some())].map(Constraint::Length);
    let [top, upper, middle, lower, bottom] =
        Layout::vertical(heights.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)])).areas(area);
    frame.render_widget(heading(state), top);
    processes::draw(frame, upper, state);
    frame.render_widget(warning.unwrap_or_default(), middle);
    match state.mode {
        Mode::Stacks(line) => state.mode = Mode::Stacks(rows::draw_stacks(frame, lower, state, line)),
        _ => rows::draw(frame, lower, state),
    }
    frame.render_widget(footer(state, area.width), bottom);
    if state.mode == Mode::Help {
        help(frame, area);
    }
    for cell in frame.buffer_mut().content.iter_mut().filter(|_| !paint.is_on()) {
        cell.set_fg(Color::Reset).modifier.remove(Modifier::DIM);
    }
}
