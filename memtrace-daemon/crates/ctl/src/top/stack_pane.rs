//! The lower pane after Enter: the stacks of the chosen row.

use std::{cmp::Reverse, collections::BTreeMap};

use memtrace_report::{
    Amount, Group,
    table::shorten,
    text,
    units::{bytes, mark_estimate},
};
use ratatui::{Frame, layout::Rect, style::Stylize, text::Line, widgets::Paragraph};

use super::{
    state::State,
    widgets::{pane, row_label},
};

const MAX_STACKS: usize = 100;

/// Returns the first line that it shows, which is `scroll` unless that is past the end.
pub fn draw(screen: &mut Frame, area: Rect, state: &State, scroll: usize) -> usize {
    let Some(row) = state.rows.get(state.cursor()) else { return 0 };
    let snapshot = &state.analysis.snapshot;
    let mut by_stack = BTreeMap::<_, Vec<_>>::new();
    row.usages.iter().for_each(|&at| by_stack.entry(snapshot.usages[at].stack).or_default().push(at));
    let sum = |usages: &[usize]| {
        let figures = usages.iter().map(|&at| state.view.of(snapshot.usages[at].counters));
        figures.fold(Amount::default(), Amount::saturating_add)
    };
    let mut stacks: Vec<_> =
        by_stack.into_iter().map(|(stack, usages)| (sum(&usages), stack, usages)).collect();
    stacks.sort_by_key(|(amount, ..)| Reverse(*amount));

    let estimated = state.domains().iter().any(|it| it.estimated);
    let mut lines = Vec::new();
    for (amount, stack, usages) in stacks.iter().take(MAX_STACKS) {
        let rest = format!(
            " in {}, {}",
            text::count_in(state.domain(), amount.count),
            text::list_processes(&state.processes_of(usages))
        );
        lines.push(Line::from(vec![mark_estimate(estimated, bytes(amount.bytes)).bold(), rest.into()]));
        let frames = text::whole_stack_rows(snapshot, *stack);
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
    let caption = format!(" {shown}{} by {} ", Group::Stack.count(stacks.len()), state.view.measure());
    let block = pane(row_label(row, 0).bold()).title_bottom(Line::from(caption.dim()).right_aligned());
    screen.render_widget(Paragraph::new(lines.split_off(scroll)).block(block), area);
    scroll
}
