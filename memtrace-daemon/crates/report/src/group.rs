//! Charging each stack to one line, function or module.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Snapshot, Stack, frame::Kind};

use super::{fold::join_usages, frames::base_name};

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

const RUNTIME_LIBRARIES: &[&str] = &[
    "libc.so",
    "libstdc++.so",
    "libc++.so",
    "ld-linux",
    "ld-musl",
    "libjemalloc",
    "libtcmalloc",
    "libmimalloc",
];

/// Whether the frame only allocates for its caller, as `strdup` and `std::vector` do.
pub fn is_runtime(frame: &Frame) -> bool {
    let starts = |text: Option<&str>, prefixes: &[&str]| {
        text.is_some_and(|text| prefixes.iter().any(|prefix| text.starts_with(prefix)))
    };
    starts(frame.module.as_deref().map(base_name), RUNTIME_LIBRARIES)
        || starts(frame.file.as_deref(), &["/usr/include/c++/", "/rustc/"])
        || starts(frame.function.as_deref(), &["operator new", "std::", "alloc::", "__rust_", "__rdl_"])
}

/// The index of the frame that a stack is charged to.
pub fn site(stack: &Stack, frames: &[Frame]) -> Option<u32> {
    let first =
        |wanted: fn(&Frame) -> bool| stack.frames.iter().find(|&&index| wanted(&frames[index as usize]));
    first(|frame| frame.kind() == Kind::Python)
        .or_else(|| first(|frame| !is_runtime(frame)))
        .or(stack.frames.first())
        .copied()
}

impl Group {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stack => "stack",
            Self::Line => "line",
            Self::Function => "function",
            Self::Module => "module",
        }
    }

    /// The frame without what tells it from the others of its group.
    pub fn reduce(self, frame: &Frame) -> Frame {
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

    /// Gives every usage a stack of one frame.
    pub fn apply(self, snapshot: &mut Snapshot) {
        if self == Self::Stack {
            return;
        }
        let mut of_site = HashMap::new();
        let mut of_group = HashMap::new();
        let Snapshot { usages, stacks, frames, .. } = snapshot;
        for usage in usages {
            let site = site(&stacks[usage.stack as usize], frames);
            usage.stack = *of_site.entry(site).or_insert_with(|| {
                let group = site.map(|index| self.reduce(&frames[index as usize]));
                *of_group.entry(group.clone()).or_insert_with(|| {
                    let only = group.is_some().then_some(frames.len() as u32);
                    frames.extend(group);
                    stacks.push(Stack { frames: only.into_iter().collect(), ..Stack::default() });
                    stacks.len() as u32 - 1
                })
            });
        }
        join_usages(snapshot);
    }
}
