//! Summing what stacks hold by their own lines.

use std::{cmp::Reverse, collections::BTreeMap};

use memtrace_proto::Usage;

use crate::transform::digest::Digest;

/// One own line, and what its stacks hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holder {
    pub bytes: u64,
    /// The stack that holds the most.
    pub stack: u32,
    /// The user's frame that has called the line, if one accounts for most of the bytes.
    pub caller: Option<u32>,
}

/// The line that holds the most of these stacks' bytes. `None` if they have no bytes.
pub fn largest(digest: &Digest, shares: impl IntoIterator<Item = (u32, u64)>) -> Option<Holder> {
    let mut by_line = BTreeMap::<_, Vec<_>>::new();
    for (stack, bytes) in shares.into_iter().filter(|&(_, bytes)| bytes > 0) {
        by_line.entry(line_of(digest, stack)).or_default().push((stack, bytes));
    }
    let sum =
        |shares: &mut dyn Iterator<Item = &(u32, u64)>| shares.fold(0, |sum, it| it.1.saturating_add(sum));
    let shares = by_line.into_values().min_by_key(|shares| Reverse(sum(&mut shares.iter())))?;
    let bytes = sum(&mut shares.iter());
    let &(stack, _) = shares.iter().min_by_key(|(_, bytes)| Reverse(*bytes))?;
    let caller = caller_of(digest, stack);
    let through_caller = sum(&mut shares.iter().filter(|it| caller_of(digest, it.0) == caller));
    Some(Holder { bytes, stack, caller: caller.filter(|_| through_caller >= bytes / 5 * 4) })
}

/// The usages of one domain of one process.
pub fn usages_of(digest: &Digest, process: u32, domain: u32) -> impl Iterator<Item = &Usage> {
    digest.snapshot.usages.iter().filter(move |it| (it.process, it.domain) == (process, domain))
}

/// A function, a file, a line and, for code with no name, an offset.
pub type LineKey<'a> = (Option<&'a str>, Option<&'a str>, Option<u32>, Option<u64>);

/// What is the same for all stacks with one own line. Machine code has a frame for each call on that line.
pub fn line_of(digest: &Digest, stack: u32) -> Option<LineKey<'_>> {
    let line = digest.own.line(&digest.snapshot.stacks[stack as usize].frames)?;
    let frame = &digest.snapshot.frames[line as usize];
    let offset = frame.offset.filter(|_| frame.function.is_none());
    Some((frame.function.as_deref(), frame.file.as_deref(), frame.line, offset))
}

/// The next frame outside the stack's own line that is as much the user's.
fn caller_of(digest: &Digest, stack: u32) -> Option<u32> {
    let frames = &digest.snapshot.stacks[stack as usize].frames;
    let (&line, outer) = frames[digest.own.place(frames)?..].split_first()?;
    outer.iter().copied().find(|&it| it != line && digest.own.rank(it) == digest.own.rank(line))
}
