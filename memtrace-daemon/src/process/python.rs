//! What there is to say about a Python process: what kind of worker it is, and where its objects live.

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
        let options = command
            .iter()
            .skip(1)
            .take_while(|word| word.starts_with('-') && !matches!(&***word, "-c" | "-m"));
        let mut flags = options
            .filter(|word| !word.starts_with("--") && !word.starts_with("-X") && !word.starts_with("-W"));
        match setting {
            _ if flags.any(|flags| flags.contains(['E', 'I'])) => Self::Pymalloc,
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
                 To see them, run the program with PYTHONMALLOC=malloc",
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

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The first function of the program's own that multiprocessing has called. A forked worker's stack goes on into
/// its parent's frames, so the innermost start is the one that counts.
fn worker_function(frames: &[PythonFrame]) -> Option<&Function> {
    let starts = |frame: &PythonFrame| {
        frame.function.name == "_bootstrap" && frame.function.file.ends_with(PROCESS_MODULE)
    };
    let start = frames.iter().position(starts)?;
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
pub fn label(identity: &Identity, accounts: &[Account<StackRef>]) -> Option<String> {
    let program = base_name(identity.command.first()?);
    let works = accounts
        .iter()
        .filter_map(|it| Some((worker_function(&it.stack.python)?, it.counters.allocated.bytes)));
    if let Some((function, _)) = works.max_by_key(|&(_, bytes)| bytes) {
        return Some(format!("{program} worker: {} ({})", function.name, base_name(&function.file)));
    }
    let imports = |module: &str| {
        identity.command.iter().any(|word| word.contains(&format!("from multiprocessing.{module} import")))
    };
    let role = match () {
        () if imports("resource_tracker") => "resource tracker",
        () if imports("forkserver") && !identity.forked => "fork server",
        () if imports("forkserver") || imports("spawn") => "worker",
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
        assert_eq!(["python -I job.py", "python -u -sE -c pass"].map(chosen), [ObjectAllocator::Pymalloc; 2]);
    }
}
