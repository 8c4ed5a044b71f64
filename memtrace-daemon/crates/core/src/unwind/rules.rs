//! The unwind rules that have been worked out, and which of them the kernel has been taught.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use memtrace_common::{
    arch::{Rule, base},
    hash::frame_key,
};

use crate::{
    FileId, SECOND,
    effect::{Effects, MapUpdate},
    file::{MappedFile, rule_pages},
    question::{Question, TableRead, UnwindTable},
};

/// What one entry of [`FileRules::learned`] takes.
const RULE_WEIGHT: usize = 32;

/// With a rule that it lacks, the kernel is taught those of this many bytes of code around it.
const STRETCH: u64 = 128 << 10;

/// How soon a miss has a stretch taught again. The kernel may have pushed it out, or the address was not in its ranges.
const STRETCH_INTERVAL: u64 = SECOND;

enum Table {
    /// It has not been read yet, or was dropped to save memory.
    NotLoaded,
    Loaded(Box<dyn UnwindTable>),
    /// The file has none, so its code is taken to keep frame pointers.
    Absent,
    /// The file could not be read, so its rules only say that nothing is known.
    Unreadable,
}

struct FileRules {
    file: Weak<MappedFile>,
    table: Table,
    /// When the table was last needed.
    last_used: u64,
    /// The key under which the kernel looks for this file's rules. It changes if the file is touched.
    key: u64,
    /// By offset, with the time at which each was taught under that key.
    learned: HashMap<u64, (Rule, u64)>,
    /// By offset over [`STRETCH`]: when each was taught under that key.
    stretches: HashMap<u64, u64>,
}

impl FileRules {
    fn weight(&self) -> usize {
        let table = if let Table::Loaded(table) = &self.table { table.weight() } else { 0 };
        table + (self.learned.len() + self.stretches.len()) * RULE_WEIGHT
    }

    /// Teaches the kernel the stretch that holds `offset`, unless that was last done at `unless_since` or later.
    fn teach_stretch(
        &mut self,
        file: &MappedFile,
        offset: u64,
        unless_since: u64,
        now: u64,
        effects: &mut Effects,
    ) {
        let Table::Loaded(table) = &mut self.table else { return };
        if self.stretches.get(&(offset / STRETCH)).is_some_and(|&taught| taught >= unless_since) {
            return;
        }
        self.stretches.insert(offset / STRETCH, now);
        let start = offset - offset % STRETCH;
        let ranges = table.rules_in(start..start.saturating_add(STRETCH));
        for page in rule_pages(self.key, |offset| file.is_evaluator(offset), ranges) {
            effects.update(MapUpdate::TeachPage(page.into()));
        }
    }
}

/// The kernel has looked for a rule and not found it.
#[derive(Clone, Copy)]
pub struct Miss {
    pub time: u64,
    pub file_key: u64,
}

#[derive(Default)]
pub struct Rules(HashMap<FileId, FileRules>);

impl Rules {
    fn of(&mut self, file: &Arc<MappedFile>) -> &mut FileRules {
        self.0.entry(file.id).or_insert_with(|| FileRules {
            file: Arc::downgrade(file),
            table: Table::NotLoaded,
            last_used: 0,
            key: file.stamp.key(),
            learned: HashMap::new(),
            stretches: HashMap::new(),
        })
    }

    /// The rule at `offset` in `file`. The kernel is taught it and its neighbours the first time, and again if it has
    /// missed it since.
    pub fn learn(
        &mut self,
        file: &Arc<MappedFile>,
        offset: u64,
        miss: Option<Miss>,
        now: u64,
        effects: &mut Effects,
    ) -> Result<Rule, Question> {
        let rules = self.of(file);
        if let Some(miss) = miss.filter(|miss| miss.file_key != rules.key) {
            rules.key = miss.file_key;
            rules.learned.clear();
            rules.stretches.clear();
        }
        let unknown = Rule::new(base::UNKNOWN, 0);
        let rule = match (rules.learned.get(&offset), &mut rules.table) {
            (Some(&(rule, taught)), _) if miss.is_none_or(|miss| miss.time < taught) => return Ok(rule),
            (Some(&(rule, _)), _) => rule,
            (None, Table::NotLoaded) => return Err(Question::Table(file.clone())),
            (None, Table::Loaded(table)) => {
                rules.last_used = now;
                table.rule(offset).unwrap_or(unknown)
            }
            (None, Table::Absent) => Rule::new(base::FRAME_POINTER, 0),
            (None, Table::Unreadable) => unknown,
        };
        let rule = Rule { runs_python: file.is_evaluator(offset), ..rule };
        effects.update(MapUpdate::TeachRule { key: frame_key(rules.key, offset), rule });
        rules.learned.insert(offset, (rule, now));
        let unless_since = miss.map_or(0, |miss| miss.time.saturating_sub(STRETCH_INTERVAL));
        rules.teach_stretch(file, offset, unless_since, now, effects);
        Ok(rule)
    }

    /// Whether the instruction at `offset` in `file` belongs to a Python evaluator.
    pub fn is_evaluator(&mut self, file: &Arc<MappedFile>, offset: u64) -> Result<bool, Question> {
        // The kernel may have rules from before the file was last closed, so we may not have read its table.
        if file.lacks_evaluator_parts() && matches!(self.of(file).table, Table::NotLoaded) {
            return Err(Question::Table(file.clone()));
        }
        Ok(file.is_evaluator(offset))
    }

    /// Takes the answer to [`Question::Table`].
    pub fn set_table(
        &mut self,
        file: &Arc<MappedFile>,
        read: Option<TableRead>,
        now: u64,
        effects: &mut Effects,
    ) {
        let Some(TableRead { table, evaluator }) = read else {
            let rules = self.of(file);
            if matches!(rules.table, Table::NotLoaded) {
                rules.table = Table::Unreadable;
            }
            return;
        };
        self.retry(file.id, effects);
        evaluator.into_iter().for_each(|parts| file.set_evaluator(parts));
        let rules = self.of(file);
        rules.table = table.map_or(Table::Absent, Table::Loaded);
        rules.last_used = now;
    }

    /// If a file could not be read, takes back what the kernel was taught of it, so that it is tried again.
    pub fn retry(&mut self, file: FileId, effects: &mut Effects) {
        if self.0.get(&file).is_some_and(|rules| matches!(rules.table, Table::Unreadable))
            && let Some(FileRules { key, learned, .. }) = self.0.remove(&file)
        {
            learned
                .keys()
                .for_each(|&offset| effects.update(MapUpdate::ForgetRule { key: frame_key(key, offset) }));
        }
    }

    /// Drops a file's table. The kernel keeps the rules that came from it.
    pub fn forget(&mut self, file: FileId, effects: &mut Effects) {
        self.retry(file, effects);
        self.0.remove(&file);
    }

    /// Drops the tables that have not been needed since `time`. They are read again when they are.
    pub fn unload_idle(&mut self, time: u64) {
        for rules in
            self.0.values_mut().filter(|it| it.last_used < time && matches!(it.table, Table::Loaded(_)))
        {
            rules.table = Table::NotLoaded;
        }
    }

    /// Drops the rules of files that are no longer kept, and tries again those that are open and could not be read.
    pub fn sweep(&mut self, is_open: impl Fn(FileId) -> bool, effects: &mut Effects) {
        self.0.retain(|_, rules| rules.file.strong_count() > 0);
        for file in Vec::from_iter(self.0.keys().copied().filter(|&file| is_open(file))) {
            self.retry(file, effects);
        }
    }

    /// About how much memory they take.
    pub fn weight(&self) -> usize {
        self.0.values().map(FileRules::weight).sum()
    }
}
