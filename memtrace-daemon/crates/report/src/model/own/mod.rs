//! Which frames are in the user's own code.

use hashbrown::{HashMap, HashSet};
use memtrace_proto::{Frame, Process, Snapshot};
use regex_lite::Regex;

use super::{
    frame::{self, base_name, is_python, is_runtime},
    installed::{installation, is_installed, is_interpreter, is_shared_library, python_package},
    symbol,
};

/// Packages that are named on a command line because they run the user's.
const LAUNCHERS: &[&str] = &[
    "accelerate",
    "celery",
    "daphne",
    "deepspeed",
    "django",
    "fastapi",
    "flask",
    "granian",
    "gunicorn",
    "hypercorn",
    "ipykernel_launcher",
    "pytest",
    "ray",
    "streamlit",
    "torch",
    "uvicorn",
];

/// What the C library's functions start with, for when it is linked in.
const LINKED_IN_LIBC: &[&str] = &["_start", "__libc_", "__GI_", "_IO_", "start_thread", "strdup", "__strdup"];

/// The packages of the JDK and of common frameworks, as perf maps name their methods.
const JAVA_LIBRARIES: &[&str] = &[
    "java.",
    "javax.",
    "jakarta.",
    "jdk.",
    "sun.",
    "com.sun.",
    "kotlin.",
    "scala.",
    "io.netty.",
    "org.apache.",
    "org.eclipse.",
    "org.springframework.",
];

/// Whose code a frame is in. A stack is charged to its innermost frame of the highest rank that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rank {
    /// It only allocates for its caller, or has no name: libc, `std::vector`, the Python interpreter.
    Runtime,
    /// An installed library's machine code.
    NativeLibrary,
    /// Python's standard library, or an installed package.
    PythonLibrary,
    /// The program that was run, though it is installed. It stands in where the user has no code of their own.
    Program,
    /// The user's own.
    Own,
}

/// The rank of each of a snapshot's frames.
pub struct OwnCode {
    ranks: Vec<Rank>,
}

impl OwnCode {
    /// With no `patterns`, the user's own code is guessed from paths and names.
    pub fn of(snapshot: &Snapshot, patterns: &[Regex]) -> Self {
        Self::new(&snapshot.frames, &snapshot.processes, patterns)
    }

    pub(crate) fn new(frames: &[Frame], processes: &[Process], patterns: &[Regex]) -> Self {
        let clues = Clues::new(frames, processes);
        let rank = |frame| match patterns {
            [] => clues.rank(frame),
            _ if patterns.iter().any(|it| frame::matches(frame, it)) => Rank::Own,
            _ => clues.rank(frame).min(library_rank(frame)),
        };
        Self { ranks: frames.iter().map(rank).collect() }
    }

    /// The same for a list of only these frames.
    pub(crate) fn of_frames(&self, frames: &[u32]) -> Self {
        Self { ranks: frames.iter().map(|&frame| self.rank(frame)).collect() }
    }

    /// The rank of the frame with this index.
    pub fn rank(&self, frame: u32) -> Rank {
        self.ranks[frame as usize]
    }

    /// Where in a stack's `frames` its own line is: the innermost frame of the highest rank. `None` if it has none.
    pub fn place(&self, frames: &[u32]) -> Option<usize> {
        (0..frames.len()).rev().max_by_key(|&at| self.rank(frames[at]))
    }

    /// The index of that frame.
    pub fn line(&self, frames: &[u32]) -> Option<u32> {
        self.place(frames).map(|at| frames[at])
    }
}

fn library_rank(frame: &Frame) -> Rank {
    if is_python(frame) { Rank::PythonLibrary } else { Rank::NativeLibrary }
}

/// What the whole snapshot tells about each frame.
#[derive(Default)]
struct Clues<'a> {
    /// The Python packages that command lines may name, as in `python -m app` or `uvicorn app.main:api`.
    named_packages: HashSet<String>,
    /// The folders of Pythons and JVMs.
    installations: HashSet<&'a str>,
    /// The modules in which the user's code has lines. Their other frames are of libraries that were linked in.
    with_lines: HashSet<&'a str>,
    /// For each Rust program, the crate that has `main`.
    main_crates: HashMap<&'a str, &'a str>,
}

impl<'a> Clues<'a> {
    fn new(frames: &'a [Frame], processes: &[Process]) -> Self {
        let words = processes.iter().flat_map(|process| process.command.iter().take(16));
        let names = words.filter_map(|word| base_name(word).split(['.', ':']).next());
        let names = names.filter(|name| !LAUNCHERS.contains(name)).map(|name| name.replace('-', "_"));
        let mut clues = Self { named_packages: names.collect(), ..Self::default() };
        for frame in frames {
            let path = frame.module.as_ref().or(frame.file.as_ref());
            clues.installations.extend(path.and_then(|path| installation(path)));
            let Some(module) = frame.module.as_deref() else { continue };
            if frame.line.is_some() && !is_runtime(frame) && !frame.file.as_deref().is_some_and(is_installed)
            {
                clues.with_lines.insert(module);
            }
            let name = frame.function.as_deref().and_then(|it| it.strip_suffix("::main"));
            if let Some(name) = name.filter(|name| !name.contains(':')) {
                clues.main_crates.insert(module, name);
            }
        }
        clues
    }

    fn rank(&self, frame: &Frame) -> Rank {
        let function = frame.function.as_deref().unwrap_or_default();
        match &frame.module {
            _ if frame.internal => Rank::Runtime,
            _ if is_python(frame) => self.python_rank(frame.file.as_deref().unwrap_or_default(), function),
            _ if is_runtime(frame) || LINKED_IN_LIBC.iter().any(|it| function.starts_with(it)) => {
                Rank::Runtime
            }
            Some(module) => match self.native_rank(frame, module, function) {
                rank if rank < Rank::Own && symbol::is_wrapper(function) => Rank::Runtime,
                rank => rank,
            },
            None => generated_rank(function),
        }
    }

    fn python_rank(&self, file: &str, function: &str) -> Rank {
        // pip writes a script such as bin/uvicorn for each command. It does nothing but call into the package.
        let is_entry_script =
            function == "<module>" && file.contains("bin/") && !base_name(file).contains('.');
        match python_package(file) {
            Some(package) if self.named_packages.contains(package) => Rank::Program,
            _ if is_entry_script || file.starts_with("<frozen ") || is_installed(file) => Rank::PythonLibrary,
            // `python -c`, but also what dataclasses and the like generate.
            _ if file.starts_with('<') => Rank::Program,
            _ => Rank::Own,
        }
    }

    fn native_rank(&self, frame: &Frame, module: &str, function: &str) -> Rank {
        let is_installed_module =
            is_installed(module) || self.installations.iter().any(|it| module.starts_with(it));
        let is_other_crate =
            self.main_crates.get(module).is_some_and(|it| !symbol::is_in_crate(function, it));
        match frame.file.as_deref() {
            _ if module.starts_with('[') || function.starts_with("runtime.") => Rank::Runtime,
            // A native method's name tells its Java class, where the frames around it have none.
            _ if is_installed_module && function.starts_with("Java_") => Rank::Program,
            _ if is_interpreter(module) || is_installed_module && is_shared_library(module) => {
                Rank::NativeLibrary
            }
            Some(file) if is_installed(file) => Rank::NativeLibrary,
            _ if is_installed_module => Rank::Program,
            None if is_other_crate || self.with_lines.contains(module) => Rank::Program,
            _ => Rank::Own,
        }
    }
}

/// The rank of code that a JIT has made, by its name in a perf map. Its stubs have neither a file nor parameters.
fn generated_rank(name: &str) -> Rank {
    let is_library = match name.rsplit_once(' ') {
        Some((_, script)) if script.ends_with(|it: char| it.is_ascii_digit()) && script.contains(':') => {
            script.starts_with("node:") || is_installed(script.trim_start_matches("file://"))
        }
        Some(_) if name.ends_with(')') && name.contains('.') => {
            JAVA_LIBRARIES.iter().any(|package| symbol::without_return_type(name).starts_with(package))
        }
        _ => return Rank::Runtime,
    };
    if is_library { Rank::NativeLibrary } else { Rank::Own }
}

#[cfg(test)]
mod tests;
