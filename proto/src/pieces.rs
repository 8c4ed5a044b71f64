//! Cutting a snapshot into pieces that fit a gRPC message, and joining them again.

use std::{iter, vec};

use prost::Message;

use crate::Snapshot;

/// A piece is closed once it has this many bytes: a quarter of what a client accepts by default.
pub(crate) const PIECE_SIZE: usize = 1 << 20;

/// Moves items from `rest` to `piece` until that is full. `size` has the bytes of the piece so far.
fn fill<T: Message>(piece: &mut Vec<T>, rest: &mut vec::IntoIter<T>, size: &mut usize) {
    while *size < PIECE_SIZE
        && let Some(item) = rest.next()
    {
        // The field's tag and the item's length take about four bytes more.
        *size += item.encoded_len() + 4;
        piece.push(item);
    }
}

impl Snapshot {
    /// Cuts the snapshot into pieces of about 1 MiB.
    pub fn into_pieces(self) -> impl Iterator<Item = Self> + Send {
        let mut info = self.info;
        let mut processes = self.processes.into_iter();
        let mut frames = self.frames.into_iter();
        let mut stacks = self.stacks.into_iter();
        let mut usages = self.usages.into_iter();
        let mut details = self.details.into_iter();
        let mut file = self.file.into_iter();
        iter::from_fn(move || {
            let mut piece = Self { info: info.take(), ..Self::default() };
            let mut size = 0;
            fill(&mut piece.processes, &mut processes, &mut size);
            fill(&mut piece.frames, &mut frames, &mut size);
            fill(&mut piece.stacks, &mut stacks, &mut size);
            fill(&mut piece.usages, &mut usages, &mut size);
            fill(&mut piece.details, &mut details, &mut size);
            fill(&mut piece.file, &mut file, &mut size);
            (size > 0 || piece.info.is_some()).then_some(piece)
        })
    }

    /// Adds the next piece. Its indexes are left as they are, since they refer to the whole snapshot.
    pub fn append(&mut self, mut piece: Self) {
        self.info = self.info.take().or(piece.info);
        self.processes.append(&mut piece.processes);
        self.frames.append(&mut piece.frames);
        self.stacks.append(&mut piece.stacks);
        self.usages.append(&mut piece.usages);
        self.details.append(&mut piece.details);
        self.file.append(&mut piece.file);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Frame, Info, Stack, Usage};

    #[test]
    fn small_pieces_join_into_the_whole_both_ways() {
        let whole = Snapshot {
            info: Some(Info { lost_events: 3, ..Info::default() }),
            frames: (0..900)
                .map(|n| Frame { function: Some(format!("{n:8000}")), ..Frame::default() })
                .collect(),
            stacks: (0..9000).map(|n| Stack { frames: vec![n; 100], ..Stack::default() }).collect(),
            usages: vec![Usage::default(); 10],
            ..Snapshot::default()
        };
        let mut appended = Snapshot::default();
        let mut merged = Snapshot::default();
        for piece in whole.clone().into_pieces() {
            assert!(piece.encoded_len() < PIECE_SIZE + 9000);
            merged.merge(&*piece.encode_to_vec()).unwrap();
            appended.append(piece);
        }
        assert!(appended == whole && merged == whole);
    }
}
