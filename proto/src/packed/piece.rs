//! Compressing one piece, and bounding what a compressed one can turn into.
//!
//! Compression and the tree both let a few bytes stand for a great deal of memory. So a reader refuses a piece that is
//! too short for what it holds, and a writer pads one that would be. These limits and weights are part of the format:
//! none may become stricter.

use prost::Message;

use super::messages::{Piece, piece::Content};
use crate::Snapshot;

/// A piece may be decompressed to this size, or to its own length.
const MAX_DECOMPRESSED: usize = 2 << 20;

/// It may take this many times its length as messages.
const MAX_EXPANSION: u64 = 250;

/// What messages take besides their encoded bytes.
const PROCESS_WEIGHT: u64 = 1024;
const DOMAIN_WEIGHT: u64 = 1024;
const FRAME_WEIGHT: u64 = 256;
const DETAIL_WEIGHT: u64 = 128;

/// A process has many lists, in which two bytes can stand for a gap with two strings.
const HEAD_EXPANSION: u64 = 32;

/// Higher levels take several times as long, and save about a tenth.
const LEVEL: i32 = 3;

/// Starts a frame that zstd passes over. Its length follows.
const SKIPPABLE_FRAME: u32 = 0x184d_2a50;

/// Which of a snapshot's lists a piece is from, in the order in which they come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Head,
    Frames,
    Stacks,
    Usages,
    Details,
}

impl Content {
    pub fn section(&self) -> Section {
        match self {
            Self::Head(_) => Section::Head,
            Self::Frames(_) => Section::Frames,
            Self::Stacks(_) => Section::Stacks,
            Self::Usages(_) => Section::Usages,
            Self::Details(_) => Section::Details,
        }
    }

    /// About how much memory it takes as a part of a [`Snapshot`], if it has `size` bytes when it is encoded.
    fn weight(&self, size: usize) -> Result<u64, &'static str> {
        let size = size as u64;
        Ok(match self {
            Self::Head(head) => {
                let folded = head.info.iter().map(|info| info.folded_domains.len());
                let domains: usize = head.processes.iter().map(|it| it.domains.len()).chain(folded).sum();
                HEAD_EXPANSION * size
                    + PROCESS_WEIGHT * head.processes.len() as u64
                    + DOMAIN_WEIGHT * domains as u64
            }
            Self::Frames(it) => size + FRAME_WEIGHT * it.frames.len() as u64,
            Self::Stacks(it) => size + it.weight()?,
            Self::Usages(it) => size + it.weight(),
            Self::Details(it) => size + DETAIL_WEIGHT * it.details.len() as u64,
        })
    }

    /// Adds it to the lists of a snapshot.
    pub fn append_to(self, snapshot: &mut Snapshot) -> Result<(), &'static str> {
        match self {
            Self::Head(it) => {
                snapshot.append(Snapshot { info: it.info, processes: it.processes, ..Snapshot::default() })
            }
            Self::Frames(it) => snapshot.frames.extend(it.frames),
            Self::Stacks(it) => it.for_each(|stack| snapshot.stacks.push(stack.clone())),
            Self::Usages(it) => it.for_each(|usage| snapshot.usages.push(usage.clone()))?,
            Self::Details(it) => snapshot.details.extend(it.details),
        }
        Ok(())
    }
}

/// A piece as a file has it.
#[derive(Clone, Debug)]
pub struct Compressed {
    pub bytes: Vec<u8>,
    pub section: Section,
    /// About how much memory it takes as a part of a [`Snapshot`].
    pub weight: u64,
}

impl Compressed {
    pub fn new(content: Content) -> Self {
        let section = content.section();
        let mut encoded = Vec::new();
        content.encode(&mut encoded);
        let weight = content.weight(encoded.len()).expect("a writer's stacks form a tree");
        let mut bytes = zstd::bulk::compress(&encoded, LEVEL).expect("zstd only fails for lack of memory");
        let for_size = if encoded.len() > MAX_DECOMPRESSED { encoded.len() } else { 0 };
        let least = for_size.max(weight.div_ceil(MAX_EXPANSION) as usize);
        if let Some(padding @ 1..) = least.checked_sub(bytes.len()) {
            bytes.extend([SKIPPABLE_FRAME, padding as u32].into_iter().flat_map(u32::to_le_bytes));
            bytes.resize(bytes.len() + padding, 0);
        }
        // zstd has reserved room for the worst case.
        Self { bytes: bytes.as_slice().into(), section, weight }
    }

    /// Checks a piece that came from outside.
    pub fn read(bytes: Vec<u8>) -> Result<(Self, Content), &'static str> {
        let (content, size) = decode(&bytes)?;
        let weight = content.weight(size)?;
        if weight > MAX_EXPANSION * bytes.len() as u64 {
            return Err("a piece is too short for what it holds");
        }
        Ok((Self { bytes, section: content.section(), weight }, content))
    }

    pub fn content(&self) -> Content {
        decode(&self.bytes).expect("it was made or checked here").0
    }
}

/// Also returns its size once it is decompressed.
fn decode(bytes: &[u8]) -> Result<(Content, usize), &'static str> {
    let encoded = zstd::bulk::decompress(bytes, MAX_DECOMPRESSED.max(bytes.len()))
        .map_err(|_| "a piece can't be decompressed")?;
    let content = Piece::decode(&*encoded).ok().and_then(|piece| piece.content);
    Ok((content.ok_or("a piece can't be decoded")?, encoded.len()))
}

#[cfg(test)]
mod tests {
    use super::{
        super::messages::{Frames, Head, Stacks, Usages},
        *,
    };
    use crate::{Frame, Process, Stack};

    fn unpadded(content: &Content) -> Vec<u8> {
        zstd::bulk::compress(&Piece { content: Some(content.clone()) }.encode_to_vec(), 19).unwrap()
    }

    /// `count` stacks with the same `depth` frames.
    fn stacks(count: usize, depth: usize) -> Stacks {
        let mut down = vec![0; count];
        down[0] = depth as u32;
        let shapes = vec![Stack::default()];
        Stacks { up: vec![0; count], down, shape: vec![0; count], frames: vec![0; depth], shapes }
    }

    #[test]
    fn what_compresses_too_well_is_refused_unless_it_is_padded() {
        let long_name = Frame { function: Some("x".repeat(3 << 20)), ..Frame::default() };
        let kinds = vec!["x".repeat(1000)];
        for content in [
            Content::Head(Head { info: None, processes: vec![Process::default(); 10_000] }),
            Content::Frames(Frames { frames: vec![Frame::default(); 10_000] }),
            Content::Frames(Frames { frames: vec![long_name] }),
            Content::Stacks(stacks(1000, 1000)),
            Content::Usages(Usages {
                stack_steps: vec![0; 1000],
                figures: vec![0; 4000],
                kinds,
                ..Usages::default()
            }),
        ] {
            assert!(Compressed::read(unpadded(&content)).is_err());
            assert!(Compressed::read(Compressed::new(content.clone()).bytes).unwrap().1 == content);
        }
    }

    #[test]
    fn a_walk_that_leaves_the_tree_is_refused() {
        let faults: [fn(&mut Stacks); 4] =
            [|it| it.up[1] = 3, |it| it.down[1] = 1, |it| it.shape[1] = 1, |it| it.shape.clear()];
        assert!(Compressed::read(unpadded(&Content::Stacks(stacks(2, 2)))).is_ok());
        for fault in faults {
            let mut stacks = stacks(2, 2);
            fault(&mut stacks);
            assert!(Compressed::read(unpadded(&Content::Stacks(stacks))).is_err());
        }
    }
}
