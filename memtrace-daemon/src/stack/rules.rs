//! The unwind rules that have been worked out, and teaching them to the kernel.

use std::sync::{Arc, Weak};

use gimli::UnwindContext;
use hashbrown::HashMap;
use memtrace_common::{
    hash::frame_key,
    x86_64::{Rule, base},
};

use super::table::UnwindTable;
use crate::{
    clock,
    kernel::Maps,
    process::{FileId, MappedFile},
};

struct FileRules {
    file: Weak<MappedFile>,
    /// If not, the rules only say that nothing is known.
    was_read: bool,
    table: Option<UnwindTable>,
    /// The key under which the kernel looks for this file's rules. It changes if the file is touched.
    key: u64,
    /// By offset, with the time at which each was taught under that key.
    learned: HashMap<u64, (Rule, u64)>,
}

impl FileRules {
    fn of<'a>(files: &'a mut HashMap<FileId, Self>, file: &Arc<MappedFile>) -> &'a mut Self {
        files.entry(file.id).or_insert_with(|| {
            let contents = file.contents();
            let table = contents.as_deref().and_then(UnwindTable::read);
            if let (Some(build), Some(contents), Some(table)) = (file.python_build(), &contents, &table) {
                build.find_evaluator_parts(contents, table);
            }
            Self {
                file: Arc::downgrade(file),
                was_read: contents.is_some(),
                table,
                key: file.stamp.key(),
                learned: HashMap::new(),
            }
        })
    }
}

/// The kernel has looked for a rule and not found it.
#[derive(Clone, Copy)]
pub struct Miss {
    pub time: u64,
    pub file_key: u64,
}

pub struct Rules {
    maps: Arc<Maps>,
    files: HashMap<FileId, FileRules>,
    context: UnwindContext<usize>,
}

impl Rules {
    pub fn new(maps: Arc<Maps>) -> Self {
        Self { maps, files: HashMap::new(), context: UnwindContext::new() }
    }

    /// The rule at `offset` in `file`. The kernel is taught it the first time, and again if it has missed it since.
    pub fn learn(&mut self, file: &Arc<MappedFile>, offset: u64, miss: Option<Miss>) -> Rule {
        if self.files.get(&file.id).is_some_and(|rules| !rules.was_read) && file.contents().is_some() {
            self.forget(file.id);
        }
        let rules = FileRules::of(&mut self.files, file);
        if let Some(miss) = miss.filter(|miss| miss.file_key != rules.key) {
            rules.key = miss.file_key;
            rules.learned.clear();
        }
        let rule = match rules.learned.get(&offset) {
            Some(&(rule, taught)) if miss.is_none_or(|miss| miss.time < taught) => return rule,
            Some(&(rule, _)) => rule,
            None => match &rules.table {
                Some(table) => table.rule(offset, &mut self.context).unwrap_or(Rule::new(base::UNKNOWN, 0)),
                None if rules.was_read => Rule::new(base::FRAME_POINTER, 0),
                None => Rule::new(base::UNKNOWN, 0),
            },
        };
        let rule =
            Rule { runs_python: file.python_build().is_some_and(|it| it.is_evaluator(offset)), ..rule };
        self.maps.add_rule(frame_key(rules.key, offset), rule);
        rules.learned.insert(offset, (rule, clock::now()));
        rule
    }

    /// Whether the instruction at `offset` in `file` belongs to a Python evaluator.
    pub fn is_evaluator(&mut self, file: &Arc<MappedFile>, offset: u64) -> bool {
        file.python_build().is_some_and(|build| {
            // The kernel may have rules from before the file was last closed, so we may not have read its table.
            if !build.has_evaluator_parts() {
                FileRules::of(&mut self.files, file);
            }
            build.is_evaluator(offset)
        })
    }

    /// Drops a file's table. The kernel keeps its rules, unless the next process may have better luck with the file.
    pub fn forget(&mut self, file: FileId) {
        if let Some(rules) = self.files.remove(&file).filter(|rules| !rules.was_read) {
            rules.learned.keys().for_each(|&offset| self.maps.remove_rule(frame_key(rules.key, offset)));
        }
    }

    /// Drops the tables of files that are no longer kept.
    pub fn sweep(&mut self) {
        self.files.retain(|_, rules| rules.file.strong_count() > 0);
    }
}
