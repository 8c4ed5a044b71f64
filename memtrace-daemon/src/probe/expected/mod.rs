//! Guessing which allocators a command will load, so that they can be probed before it does.
//!
//! A library that this misses is still found once it is mapped, a moment late, and leaves a gap.

mod environment;
mod launch;
mod linking;
mod survey;

use std::{ffi::OsString, fs, path::PathBuf};

use self::launch::Launch;
pub use self::survey::Survey;
use crate::{
    elf,
    linux::{
        file::open_regular,
        pool::{self, Group, Item, Subject},
        process,
    },
};

/// How many of a command's words may name the real program, as after `env` or `nice`.
const MAX_WORDS: usize = 8;

/// Each makes every fork slower, and takes one of the tree's places for probes, whether or not it is loaded.
const MAX_FROM_ENVIRONMENT: usize = 16;

#[derive(Default)]
pub struct ExpectedFiles {
    /// The programs and all their libraries, if the heap is traced.
    pub at_start: Vec<PathBuf>,
    /// The programs, and those of their libraries that hold allocators.
    pub linked: Vec<PathBuf>,
    /// The libraries that hold allocators, and that they may load later.
    pub environment: Vec<PathBuf>,
}

fn add(files: &mut Vec<PathBuf>, more: impl IntoIterator<Item = PathBuf>) {
    for file in more {
        files.extend(fs::canonicalize(file).ok().filter(|file| !files.contains(file)));
    }
}

/// What the process `pid` will load, if it runs these `words`. Nothing if the search stalls.
pub fn files(pid: u32, words: Vec<OsString>, with_heap: bool, survey: Survey) -> ExpectedFiles {
    if words.is_empty() {
        return ExpectedFiles::default();
    }
    let subject = Subject { group: Group::Search(process::user(pid)), item: Item::of_paths(&words) };
    pool::call(subject, move || search(pid, &words, with_heap, &survey)).unwrap_or_default()
}

fn search(pid: u32, words: &[OsString], with_heap: bool, survey: &Survey) -> ExpectedFiles {
    let launch = Launch { pid, words };
    let path = launch.paths("PATH");
    let named = words.iter().take(MAX_WORDS).filter_map(|word| launch.locate(word.as_ref(), &path).next());
    let mut programs = Vec::new();
    for file in named {
        let is_program = open_regular(&file).and_then(|it| elf::with(&it, |elf| Some(elf::is_program(elf))));
        match launch.interpreter_of(&file) {
            Some(interpreter) => programs.push(interpreter),
            None if is_program == Some(true) => programs.push(file),
            None => {}
        }
    }
    let mut expected = ExpectedFiles::default();
    let search = survey.begin(with_heap);
    let mut run_paths = Vec::new();
    for program in &programs {
        let libraries = linking::libraries(&launch, program, &mut run_paths);
        if with_heap {
            add(&mut expected.at_start, [program].into_iter().chain(&libraries).cloned());
        }
        add(&mut expected.linked, [program.clone()]);
        add(&mut expected.linked, libraries.into_iter().filter(|it| search.has_allocator(it)));
    }
    let mut found = Vec::new();
    add(&mut found, environment::libraries(&launch, &programs, &run_paths, &search));
    expected.environment =
        found.into_iter().filter(|it| !expected.linked.contains(it)).take(MAX_FROM_ENVIRONMENT).collect();
    expected
}
