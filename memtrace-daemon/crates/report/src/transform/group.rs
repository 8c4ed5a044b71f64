//! `--group-by`: summing stacks by the line, function or module that allocated.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Stack};
use regex_lite::Regex;

use super::compact::dedup_usages;
use crate::{
    display::units::count,
    model::{frame::call_site, own::OwnCode},
};

/// What counts as one entry of a report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// A whole stack
    #[default]
    Stack,
    /// The innermost line of your own code
    Own,
    /// The innermost line of Python, or else the innermost outside the allocator and the C, C++ and Rust libraries
    Line,
    /// The latter's function
    Function,
    /// The latter's executable, library or Python file
    Module,
}

impl Group {
    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stack => "stack",
            Self::Own => "own",
            Self::Line => "line",
            Self::Function => "function",
            Self::Module => "module",
        }
    }

    /// What one of its entries is called.
    pub fn noun(self) -> &'static str {
        if self == Self::Own { "own line" } else { self.name() }
    }

    /// So many entries of a report, such as `3 lines`.
    pub fn count(self, entries: usize) -> String {
        count(entries as u64, self.noun(), &format!("{}s", self.noun()))
    }

    /// The index of the frame that a stack is charged to. `None` for an empty stack.
    pub fn site(self, stack: &Stack, frames: &[Frame], own: &OwnCode) -> Option<u32> {
        if self == Self::Own { own.line(&stack.frames) } else { call_site(stack, frames) }
    }

    /// The part of a [site](Self::site) that is the same for all the stacks of one group.
    pub fn key(self, frame: &Frame) -> Frame {
        let offset = frame.offset.filter(|_| frame.function.is_none());
        let build_id = offset.and_then(|_| frame.build_id.clone());
        match self {
            Self::Stack | Self::Own | Self::Line => {
                Frame { offset, build_id, inlined: false, ..frame.clone() }
            }
            Self::Function => Frame { offset, build_id, inlined: false, line: None, ..frame.clone() },
            Self::Module => {
                let path = frame.module.as_ref().or(frame.file.as_ref());
                let function = Some(path.map_or("[no module]".into(), String::clone));
                Frame { kind: frame.kind, function, ..Frame::default() }
            }
        }
    }

    /// Replaces each usage's stack with one whose only frame is its group's key, and sums the usages.
    pub(crate) fn apply(self, snapshot: &mut Snapshot, own: &[Regex]) {
        if self == Self::Stack {
            return;
        }
        let own = OwnCode::of(snapshot, own);
        let mut stack_of_site = HashMap::new();
        let mut stack_of_key = HashMap::new();
        let Snapshot { usages, stacks, frames, .. } = snapshot;
        for usage in usages {
            let site = self.site(&stacks[usage.stack as usize], frames, &own);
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
