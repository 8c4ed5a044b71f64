//! Where a Python interpreter keeps its objects.

/// Where an interpreter gets the memory for its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectAllocator {
    /// CPython's own allocator, which cuts small objects from arenas that it maps.
    Pymalloc,
    /// The heap, as `PYTHONMALLOC=malloc` has it.
    Malloc,
    /// CPython's copy of mimalloc, as `PYTHONMALLOC=mimalloc` has it.
    Mimalloc,
    /// The same in a free-threaded build, which has no other choice.
    FreeThreaded,
}

impl ObjectAllocator {
    /// `setting` is the value of `PYTHONMALLOC`.
    pub(crate) fn chosen_by(setting: &[u8], command: &[String]) -> Self {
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
