//! `--group-by`: summing stacks by the line, function or module that allocated.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Stack};

use super::compact::dedup_usages;
use crate::{display::units::count, model::frame::call_site};

/// What counts as one entry of a report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// A whole stack
    #[default]
    Stack,
    /// The innermost line of Python, or else the innermost outside the allocator and the C, C++ and Rust libraries
    Line,
    /// That line's function
    Function,
    /// That line's executable, library or Python file
    Module,
}

impl Group {
    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stack => "stack",
            Self::Line => "line",
            Self::Function => "function",
            Self::Module => "module",
        }
    }

    /// So many entries of a report, such as `3 lines`.
    pub fn count(self, entries: usize) -> String {
        count(entries as u64, self.name(), &format!("{}s", self.name()))
    }

    /// The part of a [`call_site`] that is the same for all the stacks of one group.
    pub fn key(self, frame: &Frame) -> Frame {
        let offset = frame.offset.filter(|_| frame.function.is_none());
        match self {
            Self::Stack | Self::Line => Frame { offset, inlined: false, ..frame.clone() },
            Self::Function => Frame { offset, inlined: false, line: None, ..frame.clone() },
            Self::Module => {
                let path = frame.module.as_ref().or(frame.file.as_ref());
                let function = Some(path.map_or("[no module]".into(), String::clone));
                Frame { kind: frame.kind, function, ..Frame::default() }
            }
        }
    }

    /// Replaces each usage's stack with one whose only frame is its group's key, and sums the usages.
    pub(crate) fn apply(self, snapshot: &mut Snapshot) {
        if self == Self::Stack {
            return;
        }
        let mut stack_of_site = HashMap::new();
        let mut stack_of_key = HashMap::new();
        let Snapshot { usages, stacks, frames, .. } = snapshot;
        for usage in usages {
            let site = call_site(&stacks[usage.stack as usize], frames);
            usage.stack = *stack_of_site.entry(site).or_insert_with(|| {
                let key = site.map(|index| self.key(&frames[index as usize]));
                *stack_of_key.entry(key.clone()).or_insert_with(|| {
                    let only = key.is_some().then_some(frames.len() as u32);
                    frames.extend(key);
                    stacks.push(Stack { frames: only.into_iter().collect(), ..Stack::default() });
                    stacks.len() as u32 - 1
                })
            });
        }
        dedup_usages(snapshot);
    }
}
