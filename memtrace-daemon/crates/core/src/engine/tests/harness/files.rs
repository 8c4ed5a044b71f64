//! The made-up programs and libraries.

use std::{ops::Range, path::Path, sync::Arc};

use bytemuck::Zeroable;
use memtrace_common::{
    arch::{Rule, base},
    maps::FileStamp,
    python::Interpreter,
    site::{ProbeSite, Site},
};

use crate::{
    file::{Allocators, FileInfo, Part, Python, PythonBuild, Segment, Segments},
    question::{FoundFile, FoundMapping, TableRead, UnwindTable},
};

/// A file of [`FILE_SIZE`] bytes, all code, which every process maps at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File {
    pub path: &'static str,
    inode: u32,
}

pub const APP: File = File { path: "/bin/app", inode: 1 };
/// Has malloc.
pub const LIBC: File = File { path: "/lib/libc.so", inode: 2 };
pub const PLUGIN: File = File { path: "/lib/plugin.so", inode: 3 };
/// Has malloc too.
pub const JEMALLOC: File = File { path: "/lib/libjemalloc.so", inode: 4 };
/// Has cudaMalloc.
pub const CUDART: File = File { path: "/lib/libcudart.so", inode: 5 };
/// PyTorch's caching allocator.
pub const C10_CUDA: File = File { path: "/lib/libc10_cuda.so", inode: 6 };
/// CPython 3.9, with its evaluator at [`EVALUATOR`].
pub const PYTHON: File = File { path: "/bin/python3", inode: 7 };
/// Has no unwind table.
pub const STRIPPED: File = File { path: "/lib/stripped.so", inode: 8 };
pub const APP_32_BIT: File = File { path: "/bin/app32", inode: 9 };
pub const RECORDER: File = File { path: "/run/libmemtrace_recorder.so", inode: 10 };

const ALL: [File; 10] =
    [APP, LIBC, PLUGIN, JEMALLOC, CUDART, C10_CUDA, PYTHON, STRIPPED, APP_32_BIT, RECORDER];

pub const FILE_SIZE: u64 = 1 << 20;
pub const EVALUATOR: Range<u64> = 0x4000..0x5000;
pub const TABLE_WEIGHT: usize = 1 << 20;

/// The outermost frame of a thread.
pub const START: u64 = APP.at(0x10);
/// An offset for which no unwind table has a rule.
pub const NO_RULE: u64 = 0x8_0000;

/// Two stacks, innermost frame first.
pub const PARSE: &[u64] = &[APP.at(0x1000), START];
pub const RENDER: &[u64] = &[APP.at(0x2000), START];

impl File {
    pub fn named(path: &Path) -> Self {
        ALL.into_iter().find(|file| path == Path::new(file.path)).expect("no test has such a file")
    }

    pub fn holding(address: u64) -> Option<Self> {
        ALL.into_iter().find(|file| (file.at(0)..file.at(FILE_SIZE)).contains(&address))
    }

    /// The address of an offset in it.
    pub const fn at(self, offset: u64) -> u64 {
        ((self.inode as u64) << 32) + offset
    }

    pub fn stamp(self) -> FileStamp {
        FileStamp { size: FILE_SIZE, inode: self.inode, ..FileStamp::default() }
    }

    pub fn info(self) -> Arc<FileInfo> {
        let interpreter = Interpreter { evaluator: EVALUATOR.start, ..Interpreter::zeroed() };
        let build = PythonBuild {
            interpreter,
            minor: 9,
            free_threaded: false,
            evaluator: EVALUATOR,
            handlers: Vec::new(),
        };
        Arc::new(FileInfo {
            serial: self.inode.into(),
            stamp: self.stamp(),
            inode: self.inode.into(),
            is_32_bit: self == APP_32_BIT,
            segments: Segments(vec![Segment { offset: 0, len: FILE_SIZE, address: 0, executable: true }]),
            python: if self == PYTHON { Python::Build(build.into()) } else { Python::No },
            ..FileInfo::default()
        })
    }

    pub fn allocators(self, part: Part) -> Allocators {
        let has_one = match part {
            Part::Heap => [LIBC, JEMALLOC].contains(&self),
            Part::Devices => [CUDART, C10_CUDA].contains(&self),
        };
        let site = has_one.then(|| ProbeSite { file_offset: 0x200, site: Site::zeroed() });
        Allocators { sites: site.into_iter().collect(), is_glibc: self == LIBC, ..Allocators::default() }
    }

    pub fn table(self) -> TableRead {
        TableRead {
            table: (self != STRIPPED).then(|| Box::new(Table) as _),
            evaluator: (self == PYTHON).then(|| crate::file::Evaluator::new(vec![EVALUATOR])),
        }
    }

    pub fn found(self) -> FoundFile {
        FoundFile { path: self.path.into(), info: Some(self.info()) }
    }

    /// Its line in `/proc/PID/maps`.
    pub fn found_mapping(self) -> FoundMapping {
        FoundMapping { addresses: self.at(0)..self.at(FILE_SIZE), offset: 0, file: Some(self.found()) }
    }
}

/// Every frame takes two words, of which the upper is the return address.
struct Table;

impl UnwindTable for Table {
    fn rule(&mut self, offset: u64) -> Option<Rule> {
        match offset {
            ..0x100 => Some(Rule::new(base::OUTERMOST, 0)),
            0x100..NO_RULE => Some(Rule::new(base::SP, 16)),
            _ => None,
        }
    }

    fn rules_in(&mut self, offsets: Range<u64>) -> Vec<(Range<u64>, Rule)> {
        let clipped =
            [0..0x100, 0x100..NO_RULE].map(|it| it.start.max(offsets.start)..it.end.min(offsets.end));
        let ranges = clipped.into_iter().filter(|range| !range.is_empty());
        ranges.filter_map(|range| Some((range.clone(), self.rule(range.start)?))).collect()
    }

    fn weight(&self) -> usize {
        TABLE_WEIGHT
    }
}
