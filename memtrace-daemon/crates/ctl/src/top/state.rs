//! What the user has chosen, and the rows that follow from it.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Frame, Process, process::State as Fate};
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use regex_lite::{Regex, RegexBuilder};

use super::books::Books;
use memtrace_report::{
    Group, Selection, View,
    group::site,
    select::{DomainKey, domain_key, domain_keys, domain_of, is_match},
    tree,
};

pub const VIEWS: [View; 4] = [View::Live, View::Peak, View::Allocated, View::Temporary];
const GROUPS: [Group; 4] = [Group::Line, Group::Function, Group::Module, Group::Stack];
const PAGE: isize = 15;

/// What tells a row from the others in every snapshot.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Key {
    pub frame: Option<Frame>,
    pub kind: String,
    stack: u64,
}

/// A line, function, module or stack.
#[derive(Default)]
pub struct Row {
    pub key: Key,
    pub bytes: u64,
    pub count: u64,
    pub growth: f64,
    pub steady: bool,
    /// Indexes into the snapshot's.
    pub usages: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Rows,
    /// The stacks of the chosen row, from this line on.
    Stacks(usize),
    Typing,
    Help,
}

pub struct State {
    pub books: Books,
    pub is_live: bool,
    pub paused: bool,
    /// Why the books are not being renewed.
    pub trouble: Option<String>,
    pub mode: Mode,
    pub view: View,
    pub group: Group,
    pub by_growth: bool,
    /// Whether ended processes are shown beside running ones.
    with_ended: bool,
    pub filter: String,
    /// The id of the chosen process; `None` for all.
    pub process: Option<u64>,
    domain: Option<(String, Option<String>)>,
    /// `None` until the user moves, so that the cursor stays at the top.
    chosen: Option<Key>,
    limit: usize,
    pub tree: Vec<tree::Row>,
    /// For each process, whether it is in the tree.
    listed: Vec<bool>,
    /// How many are not, because they have ended.
    pub hidden: usize,
    pub rows: Vec<Row>,
}

/// The item `step` places after `current`, going round.
fn next<T: Clone + PartialEq>(items: &[T], current: &T, step: isize) -> Option<T> {
    let at = items.iter().position(|it| it == current).unwrap_or(0) as isize;
    items.get((at + step).checked_rem_euclid(items.len() as isize)? as usize).cloned()
}

impl State {
    pub fn new(books: Books, selection: &Selection, is_live: bool) -> Self {
        let mut state = Self {
            books,
            is_live,
            paused: false,
            trouble: None,
            mode: Mode::Rows,
            view: selection.view,
            group: selection.group_by,
            by_growth: false,
            with_ended: !is_live,
            filter: String::new(),
            process: None,
            domain: None,
            chosen: None,
            limit: selection.top.unwrap_or(usize::MAX),
            tree: Vec::new(),
            listed: Vec::new(),
            hidden: 0,
            rows: Vec::new(),
        };
        state.arrange();
        state
    }

    pub fn renew(&mut self, books: anyhow::Result<Books>) {
        self.trouble = books.as_ref().err().map(|error| format!("{error:#}"));
        if let Ok(books) = books {
            self.books = books;
            self.arrange();
        }
    }

    pub fn domain(&self) -> DomainKey<'_> {
        let all = domain_keys(&self.books.snapshot.processes);
        let chosen = self.domain.as_ref().map(|(name, device)| (&**name, device.as_deref()));
        chosen.filter(|it| all.contains(it)).or(all.first().copied()).unwrap_or(("heap", None))
    }

    /// Whether the rows are about the process with this index.
    fn covers(&self, index: usize) -> bool {
        self.listed[index] && self.process.is_none_or(|id| id == self.books.snapshot.processes[index].id)
    }

    /// The chosen process, or all that are listed.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.books
            .snapshot
            .processes
            .iter()
            .enumerate()
            .filter(|(index, _)| self.covers(*index))
            .map(|(_, it)| it)
    }

    pub fn cursor(&self) -> usize {
        self.rows.iter().position(|row| Some(&row.key) == self.chosen.as_ref()).unwrap_or(0)
    }

    /// What is typed counts as plain text while it is not a regular expression.
    fn pattern(&self) -> Option<Regex> {
        let build = |pattern: &str| RegexBuilder::new(pattern).case_insensitive(true).build().ok();
        Some(&self.filter)
            .filter(|it| !it.is_empty())
            .and_then(|it| build(it).or_else(|| build(&regex_lite::escape(it))))
    }

    fn arrange(&mut self) {
        let Books { snapshot, stack_keys, growth, steady, .. } = &self.books;
        let all = &snapshot.processes;
        let is_running = |process: &Process| process.state() == Fate::Running;
        let with_ended = self.with_ended || !all.iter().any(is_running);
        let matters = |process: &Process| all.len() == 1 || !tree::is_prelude(process);
        let is_listed = |it: &Process| {
            matters(it) && (with_ended || is_running(it) || it.oom_killed || Some(it.id) == self.process)
        };
        self.listed = all.iter().map(is_listed).collect();
        self.tree = tree::rows(all, usize::MAX, |_| 0, is_listed);
        self.hidden = all.iter().filter(|it| matters(it)).count() - self.tree.len();
        self.process = self.process.filter(|&id| self.tree.iter().any(|row| all[row.index].id == id));

        let hits = self
            .pattern()
            .map(|pattern| Vec::from_iter(snapshot.frames.iter().map(|it| is_match(&pattern, it))));
        let domain = self.domain();
        let mut rows = Vec::<Row>::new();
        let mut place_of_site = HashMap::new();
        let mut place_of_key = HashMap::new();
        for (index, usage) in snapshot.usages.iter().enumerate() {
            let stack = &snapshot.stacks[usage.stack as usize];
            if domain_key(domain_of(snapshot, usage)) != domain
                || !self.covers(usage.process as usize)
                || hits.as_ref().is_some_and(|hits| !stack.frames.iter().any(|&frame| hits[frame as usize]))
            {
                continue;
            }
            let site = site(stack, &snapshot.frames);
            let stack = if self.group == Group::Stack { stack_keys[usage.stack as usize] } else { 0 };
            let place = *place_of_site.entry((site, stack, &usage.kind)).or_insert_with(|| {
                let frame = site.map(|at| self.group.reduce(&snapshot.frames[at as usize]));
                let key = Key { frame, kind: usage.kind.clone(), stack };
                *place_of_key.entry(key.clone()).or_insert_with(|| {
                    rows.push(Row { key, ..Row::default() });
                    rows.len() - 1
                })
            });
            let row = &mut rows[place];
            let (bytes, count) = self.view.of(usage.counters);
            (row.bytes, row.count) = (row.bytes.saturating_add(bytes), row.count.saturating_add(count));
            row.growth += growth[index];
            row.steady |= steady[index];
            row.usages.push(index);
        }
        rows.retain(|row| row.bytes > 0 || row.growth != 0.0 || Some(&row.key) == self.chosen.as_ref());
        rows.sort_by_key(|row| Reverse((if self.by_growth { row.growth as i64 } else { 0 }, row.bytes)));
        rows.truncate(self.limit);
        self.rows = rows;
    }

    fn choose(&mut self, step: isize) {
        let at = self.cursor().saturating_add_signed(step).min(self.rows.len().saturating_sub(1));
        self.chosen = self.rows.get(at).map(|row| row.key.clone());
    }

    fn change_process(&mut self, step: isize) {
        let ids = self.tree.iter().map(|row| Some(self.books.snapshot.processes[row.index].id));
        self.process = next(&Vec::from_iter([None].into_iter().chain(ids)), &self.process, step).flatten();
    }

    fn change_domain(&mut self, step: isize) {
        let domain = next(&domain_keys(&self.books.snapshot.processes), &self.domain(), step);
        self.domain = domain.map(|(name, device)| (name.into(), device.map(Into::into)));
    }

    /// Returns false if the key ends the program.
    pub fn press(&mut self, key: KeyEvent) -> bool {
        use KeyCode::*;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return key.code != Char('c');
        }
        let step = match key.code {
            Up | Char('k') => Some(-1),
            Down | Char('j') => Some(1),
            PageUp => Some(-PAGE),
            PageDown => Some(PAGE),
            Home => Some(-(1 << 30)),
            End => Some(1 << 30),
            _ => None,
        };
        match (self.mode, key.code, step) {
            (Mode::Typing, Enter, _) => self.mode = Mode::Rows,
            (Mode::Typing, code, _) => self.change(|it| match code {
                Char(character) => it.filter.push(character),
                Backspace => drop(it.filter.pop()),
                Esc => (it.filter, it.mode) = (String::new(), Mode::Rows),
                _ => {}
            }),
            (_, Char('q'), _) => return false,
            (Mode::Help, ..) | (Mode::Stacks(_), Esc | Enter | Backspace, _) => self.mode = Mode::Rows,
            (Mode::Stacks(line), _, Some(step)) => self.mode = Mode::Stacks(line.saturating_add_signed(step)),
            (_, _, Some(step)) => self.choose(step),
            (_, Enter, _) if !self.rows.is_empty() => {
                self.choose(0);
                self.mode = Mode::Stacks(0);
            }
            (_, Char('?' | 'h'), _) => self.mode = Mode::Help,
            (_, Char('/'), _) => self.mode = Mode::Typing,
            (_, Char(' '), _) => self.paused = self.is_live && !self.paused,
            (_, Esc, _) => self.change(|it| it.filter.clear()),
            (_, Right | Tab | Char('p'), _) => self.change(|it| it.change_process(1)),
            (_, Left | BackTab | Char('P'), _) => self.change(|it| it.change_process(-1)),
            (_, Char('a'), _) => self.change(|it| it.process = None),
            (_, Char('e'), _) => self.change(|it| it.with_ended = !it.with_ended),
            (_, Char('d'), _) => self.change(|it| it.change_domain(1)),
            (_, Char('D'), _) => self.change(|it| it.change_domain(-1)),
            (_, Char('v'), _) => self.change(|it| it.view = next(&VIEWS, &it.view, 1).unwrap_or_default()),
            (_, Char('g'), _) => self.change(|it| it.group = next(&GROUPS, &it.group, 1).unwrap_or_default()),
            (_, Char('s'), _) => self.change(|it| it.by_growth = !it.by_growth),
            _ => {}
        }
        true
    }

    /// Goes back to the top of the new rows.
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        change(self);
        self.chosen = None;
        if let Mode::Stacks(_) = self.mode {
            self.mode = Mode::Rows;
        }
        self.arrange();
    }
}
