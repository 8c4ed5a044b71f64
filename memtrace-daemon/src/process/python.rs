//! What there is to say about a Python process: what kind of worker it is, and where its objects live.

use memtrace_report::base_name;

use crate::{
    ledger::Account,
    stack::{Function, PythonFrame, StackRef},
};

use super::Identity;

const PROCESS_MODULE: &str = "multiprocessing/process.py";

/// Where an interpreter gets the memory for its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectAllocator {
    Pymalloc,
    Malloc,
    Mimalloc,
    FreeThreaded,
}

impl ObjectAllocator {
    /// `setting` is the value of `PYTHONMALLOC`.
    pub fn chosen_by(setting: &[u8], command: &[String]) -> Self {
        let mut words = command.iter().skip(1);
        let mut isolated = false;
        while let Some(flags) = words.next().and_then(|word| word.strip_prefix('-')) {
            // These take a value: the rest of the word, or else the next word.
            let (plain, rest) = flags.split_at(flags.find(['c', 'm', 'W', 'X', '-']).unwrap_or(flags.len()));
            isolated |= plain.contains(['E', 'I']);
            if rest.starts_with(['c', 'm']) {
                break;
            } else if matches!(rest, "W" | "X" | "-check-hash-based-pycs") {
                words.next();
            }
        }
        match setting {
            _ if isolated => Self::Pymalloc,
            b"malloc" | b"malloc_debug" => Self::Malloc,
            b"mimalloc" | b"mimalloc_debug" => Self::Mimalloc,
            _ => Self::Pymalloc,
        }
    }

    /// The kind and text of what the user should know.
    pub fn note(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Malloc => None,
            Self::Pymalloc => Some((
                "pymalloc",
                "Python keeps objects of up to 512 bytes in pymalloc's arenas, which the heap doesn't include. \
                 The resident domain has their pages. To see each one, run the program with PYTHONMALLOC=malloc",
            )),
            Self::Mimalloc => Some((
                "mimalloc",
                "Python keeps its objects in mimalloc's arenas, which the heap doesn't include. \
                 To see them, run the program with PYTHONMALLOC=malloc",
            )),
            Self::FreeThreaded => Some((
                "mimalloc",
                "free-threaded Python keeps its objects in mimalloc's arenas, which the heap doesn't include. \
                 To see them, use a build with the GIL, and PYTHONMALLOC=malloc",
            )),
        }
    }
}

fn starts_worker(frame: &PythonFrame) -> bool {
    frame.function.name == "_bootstrap" && frame.function.file.ends_with(PROCESS_MODULE)
}

/// The first function of the program's own that multiprocessing has called. A forked worker's stack goes on into
/// its parent's frames, so the innermost start is the one that counts.
fn worker_function(frames: &[PythonFrame]) -> Option<&Function> {
    let start = frames.iter().position(starts_worker)?;
    let library = frames[start].function.file.strip_suffix(PROCESS_MODULE)?;
    let is_plumbing = |function: &Function| {
        function.name == "<module>"
            || function.file.starts_with("<frozen ")
            || function.file.contains("/multiprocessing/")
            || function.file.strip_prefix(library).is_some_and(|rest| !rest.starts_with("site-packages/"))
    };
    frames[..start].iter().rev().map(|frame| &*frame.function).find(|function| !is_plumbing(function))
}

/// A name for one of multiprocessing's processes, whose command lines all look alike.
pub fn label<'a>(
    identity: &Identity,
    accounts: impl Iterator<Item = &'a Account<StackRef>> + Clone,
) -> Option<String> {
    let program = base_name(identity.command.first()?);
    // Just after its fork, a worker's worker is still in its parent's function.
    let works = accounts.clone().filter_map(|it| {
        let starts = it.stack.python.iter().filter(|frame| starts_worker(frame)).count();
        Some((worker_function(&it.stack.python)?, (starts, it.counters.allocated.bytes)))
    });
    if let Some((function, _)) = works.max_by_key(|&(_, rank)| rank) {
        return Some(format!("{program} worker: {} ({})", function.name, base_name(&function.file)));
    }
    let imports = |module: &str| {
        identity.command.iter().any(|word| word.contains(&format!("from multiprocessing.{module} import")))
    };
    let role = match () {
        () if imports("resource_tracker") => "resource tracker",
        () if imports("forkserver") && !identity.forked => "fork server",
        () if imports("forkserver") || imports("spawn") => "worker",
        () if accounts.clone().flat_map(|it| &it.stack.python).any(starts_worker) => "worker",
        () => return None,
    };
    Some(format!("{program} {role}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn isolated_mode_ignores_the_setting() {
        let chosen = |command: &str| {
            ObjectAllocator::chosen_by(b"malloc", &command.split(' ').map(String::from).collect::<Vec<_>>())
        };
        for command in ["python -u job.py -I", "python -m pip -E", "python -Werror::ImportWarning job.py"] {
            assert_eq!(chosen(command), ObjectAllocator::Malloc, "{command}");
        }
        assert_eq!(
            ["python -I job.py", "python -u -sE -c pass", "python -X utf8 -I job.py"].map(chosen),
            [ObjectAllocator::Pymalloc; 3]
        );
    }
}
