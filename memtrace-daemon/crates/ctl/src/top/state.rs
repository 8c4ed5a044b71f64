//! What the user has chosen, how keys change that, and the rows that follow from it.

use std::{cmp::Reverse, collections::BTreeSet, ops::ControlFlow};

use memtrace_proto::{Domain, Process, Usage, process};
use memtrace_report::{
    Group, Selection, View,
    domain::{DomainKey, domain_keys},
    frame,
    process::{is_fork_before_exec, traced_span},
    text::{TreeRow, process_tree},
    timeline::TimeSpan,
};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use regex_lite::{Regex, RegexBuilder};

use super::{
    analysis::Analysis,
    rows::{Row, RowKey, sum_by_group},
};

/// In the order in which `g` goes through them.
const GROUPS: [Group; 5] = [Group::Own, Group::Line, Group::Function, Group::Module, Group::Stack];
/// How many rows PgUp and PgDn move.
const PAGE: isize = 15;

/// What the lower pane shows, and what keys mean.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Rows,
    /// The stacks of the chosen row, scrolled to this line.
    Stacks(usize),
    /// Keys go to the filter.
    Typing,
    Help,
}

/// Whether new snapshots arrive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Feed {
    /// The snapshot is from files, and is the only one.
    Saved,
    Live,
    Paused,
}

pub struct State {
    pub analysis: Analysis,
    pub feed: Feed,
    /// Why the latest attempt to get a snapshot failed.
    pub error: Option<String>,
    pub mode: Mode,

    // What the user has chosen.
    pub view: View,
    pub group: Group,
    pub by_growth: bool,
    /// Whether ended processes are shown beside running ones.
    with_ended: bool,
    pub filter: String,
    /// The id of the chosen process; `None` for all.
    pub process: Option<u64>,
    /// A name and a device; `None` for the first domain.
    domain: Option<(String, Option<String>)>,
    /// The row under the cursor. `None` until the user moves, so that the cursor stays at the top.
    chosen: Option<RowKey>,
    max_rows: usize,

    // What `rebuild` makes of that.
    pub tree: Vec<TreeRow>,
    /// For each process, whether it is in the tree.
    listed: Vec<bool>,
    /// How many processes are not in the tree because they have ended.
    pub hidden: usize,
    pub rows: Vec<Row>,
}

/// The item `step` places after `current`, going round.
fn cycle<T: Clone + PartialEq>(items: &[T], current: &T, step: isize) -> Option<T> {
    let at = items.iter().position(|it| it == current).unwrap_or(0) as isize;
    items.get((at + step).checked_rem_euclid(items.len() as isize)? as usize).cloned()
}

impl State {
    pub fn new(analysis: Analysis, selection: &Selection, feed: Feed) -> Self {
        let mut state = Self {
            analysis,
            feed,
            error: None,
            mode: Mode::Rows,
            view: selection.view(),
            group: selection.group_by,
            by_growth: false,
            with_ended: feed == Feed::Saved,
            filter: String::new(),
            process: None,
            domain: None,
            chosen: None,
            max_rows: selection.top.unwrap_or(usize::MAX),
            tree: Vec::new(),
            listed: Vec::new(),
            hidden: 0,
            rows: Vec::new(),
        };
        state.rebuild();
        state
    }

    /// After an error, the last snapshot stays on the screen.
    pub fn update(&mut self, analysis: anyhow::Result<Analysis>) {
        self.error = analysis.as_ref().err().map(|error| format!("{error:#}"));
        if let Ok(analysis) = analysis {
            self.analysis = analysis;
            self.rebuild();
        }
    }

    /// The chosen domain, or the first if no process has that any longer.
    pub fn domain(&self) -> DomainKey<'_> {
        let all = domain_keys(&self.analysis.snapshot.processes);
        let chosen = self.domain.as_ref().map(|(name, device)| DomainKey { name, device: device.as_deref() });
        chosen
            .filter(|it| all.contains(it))
            .or(all.first().copied())
            .unwrap_or(DomainKey { name: "heap", device: None })
    }

    /// Whether the rows are about the process with this index.
    fn covers(&self, index: usize) -> bool {
        self.listed[index] && self.process.is_none_or(|id| id == self.analysis.snapshot.processes[index].id)
    }

    /// The chosen process, or all that are listed.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.analysis
            .snapshot
            .processes
            .iter()
            .enumerate()
            .filter(|(index, _)| self.covers(*index))
            .map(|(_, it)| it)
    }

    /// The chosen domain of each of those processes.
    pub fn domains(&self) -> Vec<&Domain> {
        let key = self.domain();
        self.processes().flat_map(|it| &it.domains).filter(|it| DomainKey::of(it) == key).collect()
    }

    /// The time in which any of those processes was traced.
    pub fn time_span(&self) -> TimeSpan {
        let spans = self.processes().map(|it| traced_span(&self.analysis.snapshot, it));
        spans.reduce(TimeSpan::union).unwrap_or_default()
    }

    /// The processes that the usages with these indexes belong to, each once.
    pub fn processes_of(&self, usages: &[usize]) -> Vec<&Process> {
        let snapshot = &self.analysis.snapshot;
        let indexes: BTreeSet<_> = usages.iter().map(|&at| snapshot.usages[at].process).collect();
        indexes.into_iter().map(|at| &snapshot.processes[at as usize]).collect()
    }

    /// The index of the chosen row.
    pub fn cursor(&self) -> usize {
        self.rows.iter().position(|row| Some(&row.key) == self.chosen.as_ref()).unwrap_or(0)
    }

    /// The filter as a regular expression. While it is not a valid one, as when half typed, it counts as plain text.
    fn pattern(&self) -> Option<Regex> {
        let build = |pattern: &str| RegexBuilder::new(pattern).case_insensitive(true).build().ok();
        Some(&self.filter)
            .filter(|it| !it.is_empty())
            .and_then(|it| build(it).or_else(|| build(&regex_lite::escape(it))))
    }

    fn rebuild(&mut self) {
        self.rebuild_tree();
        self.rebuild_rows();
    }

    fn rebuild_tree(&mut self) {
        let all = &self.analysis.snapshot.processes;
        let is_running = |process: &Process| process.state() == process::State::Running;
        let with_ended = self.with_ended || !all.iter().any(is_running);
        let is_eligible = |process: &Process| all.len() == 1 || !is_fork_before_exec(process);
        let is_listed = |it: &Process| {
            is_eligible(it) && (with_ended || is_running(it) || it.oom_killed || Some(it.id) == self.process)
        };
        self.listed = all.iter().map(is_listed).collect();
        self.tree = process_tree(all, usize::MAX, |_| 0, is_listed);
        self.hidden = all.iter().filter(|it| is_eligible(it)).count() - self.tree.len();
        self.process = self.process.filter(|&id| self.tree.iter().any(|row| all[row.index].id == id));
    }

    fn rebuild_rows(&mut self) {
        let snapshot = &self.analysis.snapshot;
        let domain = self.domain();
        let frame_matches: Option<Vec<_>> = self
            .pattern()
            .map(|pattern| snapshot.frames.iter().map(|it| frame::matches(it, &pattern)).collect());
        let wanted = |usage: &Usage| {
            let frames = &snapshot.stacks[usage.stack as usize].frames;
            DomainKey::of_usage(snapshot, usage) == domain
                && self.covers(usage.process as usize)
                && frame_matches.as_ref().is_none_or(|matches| frames.iter().any(|&it| matches[it as usize]))
        };
        let mut rows = sum_by_group(&self.analysis, self.group, self.view, wanted);
        let rate = |row: &Row| row.growth.bytes_per_minute;
        rows.retain(|row| row.amount.bytes > 0 || rate(row) != 0.0 || Some(&row.key) == self.chosen.as_ref());
        rows.sort_by_key(|row| Reverse((self.by_growth.then(|| rate(row) as i64), row.amount.bytes)));
        rows.truncate(self.max_rows);
        self.rows = rows;
    }

    fn move_cursor(&mut self, step: isize) {
        let at = self.cursor().saturating_add_signed(step).min(self.rows.len().saturating_sub(1));
        self.chosen = self.rows.get(at).map(|row| row.key.clone());
    }

    fn change_process(&mut self, step: isize) {
        let ids = self.tree.iter().map(|row| Some(self.analysis.snapshot.processes[row.index].id));
        self.process = cycle(&Vec::from_iter([None].into_iter().chain(ids)), &self.process, step).flatten();
    }

    fn change_domain(&mut self, step: isize) {
        let domain = cycle(&domain_keys(&self.analysis.snapshot.processes), &self.domain(), step);
        self.domain = domain.map(|key| (key.name.into(), key.device.map(Into::into)));
    }

    /// Breaks if the key ends the program.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        use KeyCode::*;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == Char('c') { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        }
        let step = match key.code {
            Up | Char('k') => Some(-1),
            Down | Char('j') => Some(1),
            PageUp => Some(-PAGE),
            PageDown => Some(PAGE),
            Home => Some(isize::MIN),
            End => Some(isize::MAX),
            _ => None,
        };
        match (self.mode, key.code, step) {
            (Mode::Typing, Enter, _) => self.mode = Mode::Rows,
            (Mode::Typing, code, _) => self.change(|it| match code {
                Char(character) => it.filter.push(character),
                Backspace => drop(it.filter.pop()),
                Esc => {
                    it.filter.clear();
                    it.mode = Mode::Rows;
                }
                _ => {}
            }),
            (_, Char('q'), _) => return ControlFlow::Break(()),
            (Mode::Help, ..) | (Mode::Stacks(_), Esc | Enter | Backspace, _) => self.mode = Mode::Rows,
            (Mode::Stacks(line), _, Some(step)) => self.mode = Mode::Stacks(line.saturating_add_signed(step)),
            (_, _, Some(step)) => self.move_cursor(step),
            (_, Enter, _) if !self.rows.is_empty() => {
                self.move_cursor(0);
                self.mode = Mode::Stacks(0);
            }
            (_, Char('?' | 'h'), _) => self.mode = Mode::Help,
            (_, Char('/'), _) => self.mode = Mode::Typing,
            (_, Char(' '), _) => {
                self.feed = match self.feed {
                    Feed::Saved => Feed::Saved,
                    Feed::Live => Feed::Paused,
                    Feed::Paused => Feed::Live,
                }
            }
            (_, Esc, _) => self.change(|it| it.filter.clear()),
            (_, Right | Tab | Char('p'), _) => self.change(|it| it.change_process(1)),
            (_, Left | BackTab | Char('P'), _) => self.change(|it| it.change_process(-1)),
            (_, Char('a'), _) => self.change(|it| it.process = None),
            (_, Char('e'), _) => self.change(|it| it.with_ended = !it.with_ended),
            (_, Char('d'), _) => self.change(|it| it.change_domain(1)),
            (_, Char('D'), _) => self.change(|it| it.change_domain(-1)),
            (_, Char('v'), _) => {
                self.change(|it| it.view = cycle(&View::ALL, &it.view, 1).unwrap_or_default())
            }
            (_, Char('g'), _) => {
                self.change(|it| it.group = cycle(&GROUPS, &it.group, 1).unwrap_or_default())
            }
            (_, Char('s'), _) => self.change(|it| it.by_growth = !it.by_growth),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    /// Makes a change that gives other rows, and puts the cursor on the first of them.
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.chosen = None;
        if let Mode::Stacks(_) = self.mode {
            self.mode = Mode::Rows;
        }
        self.rebuild();
    }
}
