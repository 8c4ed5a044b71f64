//! A snapshot in the compressed pieces of its file.
//!
//! A million stacks take a gigabyte as a [`Snapshot`], and a hundredth of that as a [`Packed`].

mod packer;
mod piece;
mod stacks;
mod usages;

mod messages {
    tonic::include_proto!("memtrace.file.v2");
}

use std::{borrow::Cow, iter};

use prost::Message;

pub use self::packer::Packer;
pub(crate) use self::piece::Compressed;
use self::{
    messages::{Head, piece::Content},
    piece::Section,
};
use crate::{Detail, Frame, Info, Process, Snapshot, Stack, Usage, pieces::PIECE_SIZE, validate::Bounds};

/// A piece is closed once it has this many kinds of usage or shapes of stack, since each entry's is searched for.
const MAX_VARIANTS: usize = 256;

const CHECKED: &str = "it was made or checked here";

/// A snapshot whose long lists are compressed. They can be read from start to end, or be [unpacked](Self::unpack).
///
/// One that was read has passed the checks of [`Snapshot::validate`].
#[derive(Clone, Debug, Default)]
pub struct Packed {
    /// As in [`Snapshot::info`].
    pub info: Option<Info>,
    /// As in [`Snapshot::processes`].
    pub processes: Vec<Process>,
    /// The other lists, in the order of their sections.
    pieces: Vec<Compressed>,
}

impl Packed {
    /// A snapshot with only its header and its processes.
    pub fn head(&self) -> Snapshot {
        Snapshot { info: self.info.clone(), processes: self.processes.clone(), ..Snapshot::default() }
    }

    /// The whole snapshot, with flat stacks.
    pub fn unpack(&self) -> Snapshot {
        let mut snapshot = self.head();
        self.pieces.iter().for_each(|piece| piece.content().append_to(&mut snapshot).expect(CHECKED));
        snapshot
    }

    /// The same in pieces as from [`Snapshot::into_pieces`], of which only a few are unpacked at a time.
    pub fn into_pieces(self) -> impl Iterator<Item = Snapshot> + Send {
        let head = Snapshot { info: self.info, processes: self.processes, ..Snapshot::default() };
        let mut head = Some(head);
        let mut rest = self.pieces.into_iter();
        // Short lists share a part, so that a small snapshot is one message.
        let parts = iter::from_fn(move || {
            let mut part = head.take().or_else(|| (rest.len() > 0).then(Snapshot::default))?;
            while part.encoded_len() < PIECE_SIZE
                && let Some(piece) = rest.next()
            {
                piece.content().append_to(&mut part).expect(CHECKED);
            }
            Some(part)
        });
        parts.flat_map(Snapshot::into_pieces)
    }

    /// About how much memory its lists take while [`Self::into_pieces`] goes through them, besides the processes.
    pub fn streaming_size(&self) -> u64 {
        let largest = self.pieces.iter().map(|piece| piece.weight).max().unwrap_or(0);
        self.pieces.iter().map(|piece| piece.bytes.len() as u64).sum::<u64>() + largest
    }

    /// About how much memory its lists take once they are unpacked.
    pub fn unpacked_size(&self) -> u64 {
        self.pieces.iter().fold(0, |sum, piece| piece.weight.saturating_add(sum))
    }

    fn contents(&self, section: Section) -> impl Iterator<Item = Content> {
        self.pieces.iter().filter(move |piece| piece.section == section).map(Compressed::content)
    }

    /// Its frames, in order.
    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        let of = |content| if let Content::Frames(it) = content { it.frames } else { Vec::new() };
        self.contents(Section::Frames).flat_map(of)
    }

    /// Its details, in order.
    pub fn details(&self) -> impl Iterator<Item = Detail> {
        let of = |content| if let Content::Details(it) = content { it.details } else { Vec::new() };
        self.contents(Section::Details).flat_map(of)
    }

    /// Shows each stack with its index, in order.
    pub fn for_each_stack(&self, mut visit: impl FnMut(u32, &Stack)) {
        let mut index = 0;
        for content in self.contents(Section::Stacks) {
            let Content::Stacks(stacks) = content else { continue };
            stacks.for_each(|stack| {
                visit(index, stack);
                index += 1;
            });
        }
    }

    /// Shows each usage, in order.
    pub fn for_each_usage(&self, mut visit: impl FnMut(&Usage)) {
        for content in self.contents(Section::Usages) {
            let Content::Usages(usages) = content else { continue };
            usages.for_each(&mut visit).expect(CHECKED);
        }
    }

    /// The pieces of its file.
    pub(crate) fn file_pieces(&self) -> impl Iterator<Item = Cow<'_, [u8]>> {
        let head = self
            .head()
            .into_pieces()
            .map(|it| Content::Head(Head { info: it.info, processes: it.processes }));
        let head = head.map(|content| Compressed::new(content).bytes.into());
        head.chain(self.pieces.iter().map(|piece| piece.bytes.as_slice().into()))
    }

    /// Adds the next piece of a file. `bounds` are those of the pieces so far.
    pub(crate) fn add_piece(&mut self, bytes: Vec<u8>, bounds: &mut Bounds) -> Result<(), &'static str> {
        let (piece, content) = Compressed::read(bytes)?;
        if self.pieces.last().is_some_and(|last| last.section > piece.section) {
            return Err("its pieces are out of order");
        }
        match content {
            Content::Head(head) => {
                bounds.add_processes(&head.processes)?;
                self.info = self.info.take().or(head.info);
                self.processes.extend(head.processes);
                return Ok(());
            }
            Content::Frames(it) => bounds.frames += it.frames.len(),
            Content::Stacks(it) => {
                bounds.check_frames(&it.frames)?;
                bounds.stacks += it.up.len();
            }
            Content::Usages(it) => {
                let mut checked = Ok(());
                it.for_each(|usage| checked = checked.and_then(|()| bounds.check_usage(usage)))?;
                checked?;
            }
            Content::Details(it) => it.details.iter().try_for_each(|detail| bounds.check_detail(detail))?,
        }
        self.pieces.push(piece);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Counters, Sample, Timeline, sample::sample};

    /// Enough of each list for several pieces.
    fn large() -> Snapshot {
        let random = |n: u64| (n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 7).wrapping_mul(n | 1);
        let stack = |n: u64| Stack {
            frames: (0..random(n) % 40).map(|at| (random(n >> at.min(20)) % 300) as u32).collect(),
            truncation: ["", "too deep"][usize::from(n.is_multiple_of(7))].into(),
            python_whole: n.is_multiple_of(3),
            by_frame_pointers: n.is_multiple_of(5),
        };
        let usage = |n: u64| {
            let list = |seed| Vec::from_iter((0..n % 4).map(|at| random(n + seed + at) >> (n % 64)));
            let timeline =
                Timeline { interval_ns: n, start_ns: list(1), max_bytes: list(9), end_bytes: list(20) };
            Usage {
                process: (n % 2) as u32,
                domain: 0,
                stack: (random(n) % 40_000) as u32,
                counters: (!n.is_multiple_of(9)).then(|| Counters {
                    peak_bytes: random(n),
                    failed_count: n,
                    ..Counters::default()
                }),
                timeline: (!n.is_multiple_of(11)).then_some(timeline),
                kind: ["", "file", "shared"][n as usize % 3].into(),
                live_age_ns: (!n.is_multiple_of(5)).then(|| random(n) << 7),
                samples: Vec::from_iter((0..n % 3).map(|at| Sample {
                    moment: at as u32 * 7,
                    counters: Some(Counters { live_bytes: random(n + at) << 7, ..Counters::default() }),
                })),
            }
        };
        Snapshot {
            frames: (0..300)
                .map(|n| Frame { function: Some(format!("{n:8000}")), ..Frame::default() })
                .collect(),
            stacks: (0..40_000).map(stack).collect(),
            usages: (0..40_000).map(usage).collect(),
            details: (0..100_000).map(|n| Detail { address: random(n), ..Detail::default() }).collect(),
            ..sample()
        }
    }

    #[test]
    fn a_small_snapshot_is_streamed_as_one_message() {
        assert_eq!(Vec::from_iter(Packed::from(sample()).into_pieces()), [sample()]);
    }

    #[test]
    fn every_way_to_read_it_gives_what_was_packed() {
        let whole = large();
        let packed = Packed::from(whole.clone());
        for section in [Section::Frames, Section::Stacks, Section::Usages, Section::Details] {
            assert!(packed.contents(section).count() > 1, "{section:?}");
        }
        assert!(packed.unpack() == whole);

        let mut visited = Snapshot {
            frames: packed.frames().collect(),
            details: packed.details().collect(),
            ..packed.head()
        };
        packed.for_each_stack(|index, stack| visited.stacks.insert(index as usize, stack.clone()));
        packed.for_each_usage(|usage| visited.usages.push(usage.clone()));
        assert!(visited == whole);

        let mut bytes = Vec::new();
        crate::file::write_packed(&packed, &mut bytes).unwrap();
        let mut streamed = Snapshot::default();
        for piece in crate::file::decode_packed(&bytes).unwrap().into_pieces() {
            assert!(piece.encoded_len() < PIECE_SIZE + 9000);
            streamed.append(piece);
        }
        assert!(streamed == whole);
    }
}
