//! Making whole stacks of the changes that a recorder sends.

use bytemuck::{Pod, Zeroable};
use memtrace_common::{
    MAX_FRAMES,
    record::{Header, PythonFrame, Walk, end, kind},
    recorder::{FrameCounts, StackChange},
};

/// The stack that one ring has last defined.
#[derive(Default)]
pub struct LastStack {
    native: Frames<1>,
    python: Frames<{ size_of::<PythonFrame>() / 8 }>,
}

impl LastStack {
    /// Passes on the records of the change at the start of `words`, and returns the words after it. `None` if no recorder
    /// would have written it. Of `header`, only the kind is not used.
    pub fn change<'w>(
        &mut self,
        words: &'w [u64],
        header: Header,
        record: &mut impl FnMut(&[u8]),
    ) -> Option<&'w [u64]> {
        let (change, words) = words.split_at_checked(size_of::<StackChange>() / 8)?;
        let change: &StackChange = bytemuck::from_bytes(bytemuck::cast_slice(change));
        // Rules are kept for all processes, so it can't be allowed to report one as missing.
        matches!(change.end.into(), end::WHOLE | end::TOO_DEEP | end::NO_UNWIND_INFO).then_some(())?;
        let words = self.native.change(change.native, words)?;
        let words = self.python.change(change.python, words)?;
        if self.python.count > 0 {
            record(self.python.after(&Header { kind: kind::PYTHON_STACK, ..header }));
        }
        let mut walk = Walk {
            header: Header { kind: kind::STACK, ..header },
            id: change.id,
            depth: self.native.count as u32,
            end: change.end.into(),
            python_end: change.python_end.into(),
            ..Walk::zeroed()
        };
        walk.registers.guesses = change.guessed.into();
        record(self.native.after(&walk));
        Some(words)
    }
}

/// Frames of `WORDS` words each, innermost first. They lie at the end of a buffer, so the outer ones never move.
#[derive(Default)]
struct Frames<const WORDS: usize> {
    buffer: Vec<u64>,
    count: usize,
}

impl<const WORDS: usize> Frames<WORDS> {
    /// With room for the start of a record.
    const BUFFER_WORDS: usize = size_of::<Walk>() / 8 + MAX_FRAMES * WORDS;

    /// Takes the new frames from `words`, and returns the rest.
    fn change<'w>(&mut self, counts: FrameCounts, words: &'w [u64]) -> Option<&'w [u64]> {
        let [kept, new] = [counts.kept, counts.new].map(usize::from);
        (kept <= self.count && kept + new <= MAX_FRAMES).then_some(())?;
        let (frames, rest) = words.split_at_checked(new * WORDS)?;
        self.count = kept + new;
        self.with_room(0)[..frames.len()].copy_from_slice(frames);
        Some(rest)
    }

    /// A record of `start` and the frames.
    fn after(&mut self, start: &impl Pod) -> &[u8] {
        let start = bytemuck::bytes_of(start);
        let record: &mut [u8] = bytemuck::cast_slice_mut(self.with_room(start.len() / 8));
        record[..start.len()].copy_from_slice(start);
        record
    }

    /// The frames, and so many words before them.
    fn with_room(&mut self, words: usize) -> &mut [u64] {
        self.buffer.resize(Self::BUFFER_WORDS, 0);
        &mut self.buffer[Self::BUFFER_WORDS - self.count * WORDS - words..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words of the frames in each record, given the frames that are kept and the words of the new ones.
    fn change(last: &mut LastStack, native: (u16, &[u64]), python: (u16, &[u64])) -> Option<Vec<Vec<u64>>> {
        let change = StackChange {
            native: FrameCounts { kept: native.0, new: native.1.len() as u16 },
            python: FrameCounts { kept: python.0, new: python.1.len() as u16 / 2 },
            end: end::WHOLE as u16,
            ..StackChange::default()
        };
        let words = [&bytemuck::cast::<_, [u64; 3]>(change), native.1, python.1, &[99]].concat();
        let mut found = Vec::new();
        let rest = last.change(&words, Header::zeroed(), &mut |record| {
            let header: &Header = bytemuck::from_bytes(&record[..size_of::<Header>()]);
            let start = if header.kind == kind::STACK { size_of::<Walk>() } else { size_of::<Header>() };
            found.push(bytemuck::cast_slice(&record[start..]).to_vec());
        })?;
        assert_eq!(rest, [99]);
        Some(found)
    }

    #[test]
    fn new_frames_go_inside_those_that_are_kept() {
        let last = &mut LastStack::default();
        assert_eq!(change(last, (0, &[3, 2, 1]), (0, &[7, 8])).unwrap(), [vec![7, 8], vec![3, 2, 1]]);
        assert_eq!(change(last, (2, &[5, 4]), (1, &[])).unwrap(), [vec![7, 8], vec![5, 4, 2, 1]]);
        assert_eq!(change(last, (1, &[]), (0, &[])).unwrap(), [[1]]);
    }

    #[test]
    fn a_change_can_keep_only_what_there_is_and_add_only_what_fits() {
        let last = &mut LastStack::default();
        assert_eq!(change(last, (0, &[1; MAX_FRAMES]), (0, &[])).unwrap(), [[1; MAX_FRAMES]]);
        assert_eq!(change(last, (MAX_FRAMES as u16, &[2]), (0, &[])), None);
        assert_eq!(change(last, (1, &[]), (1, &[])), None);
    }
}
