//! Packing a snapshot as it is made, so that no long list of it is ever whole in memory.

use std::mem::take;

use prost::Message;

use super::{
    PIECE_SIZE, Packed,
    messages::{Details, Frames, piece::Content},
    piece::Compressed,
    stacks::StackWriter,
    usages::UsageWriter,
};
use crate::{Detail, Frame, Info, Process, Snapshot, Stack, Usage};

/// The messages that wait for their piece to fill.
#[derive(Default)]
struct Batch<T> {
    items: Vec<T>,
    size: usize,
}

impl<T: Message + Default> Batch<T> {
    /// Returns them all if they now fill a piece.
    fn add(&mut self, item: T) -> Option<Vec<T>> {
        // The field's tag and the item's length take about four bytes more.
        self.size += item.encoded_len() + 4;
        self.items.push(item);
        (self.size >= PIECE_SIZE).then(|| take(self).items)
    }
}

/// Takes the entries of a snapshot's lists, each list in its order, and makes a [`Packed`] of them.
#[derive(Default)]
pub struct Packer {
    pieces: Vec<Compressed>,
    frames: Batch<Frame>,
    stacks: StackWriter,
    usages: UsageWriter,
    details: Batch<Detail>,
    frame_count: u32,
    stack_count: u32,
}

impl Packer {
    /// The index that the next frame will have.
    pub fn frame_count(&self) -> u32 {
        self.frame_count
    }

    /// Returns its index.
    pub fn add_frame(&mut self, frame: Frame) -> u32 {
        if let Some(frames) = self.frames.add(frame) {
            self.close(Content::Frames(Frames { frames }));
        }
        self.frame_count += 1;
        self.frame_count - 1
    }

    /// Returns its index. It takes least room after one with the same outer frames.
    pub fn add_stack(&mut self, stack: &Stack) -> u32 {
        self.stacks.add(stack);
        if self.stacks.is_full() {
            let full = take(&mut self.stacks).piece;
            self.close(Content::Stacks(full));
        }
        self.stack_count += 1;
        self.stack_count - 1
    }

    /// Adds the next usage.
    pub fn add_usage(&mut self, usage: &Usage) {
        self.usages.add(usage);
        if self.usages.is_full() {
            let full = take(&mut self.usages).piece;
            self.close(Content::Usages(full));
        }
    }

    /// Adds the next detail.
    pub fn add_detail(&mut self, detail: Detail) {
        if let Some(details) = self.details.add(detail) {
            self.close(Content::Details(Details { details }));
        }
    }

    fn close(&mut self, content: Content) {
        self.pieces.push(Compressed::new(content));
    }

    /// Adds the rest of the snapshot.
    pub fn finish(self, info: Option<Info>, processes: Vec<Process>) -> Packed {
        let Self { mut pieces, frames, stacks, usages, details, .. } = self;
        let rest = [
            (!frames.items.is_empty()).then_some(Content::Frames(Frames { frames: frames.items })),
            (!stacks.piece.up.is_empty()).then_some(Content::Stacks(stacks.piece)),
            (!usages.piece.stack_steps.is_empty()).then_some(Content::Usages(usages.piece)),
            (!details.items.is_empty()).then_some(Content::Details(Details { details: details.items })),
        ];
        pieces.extend(rest.into_iter().flatten().map(Compressed::new));
        pieces.sort_by_key(|piece| piece.section);
        Packed { info, processes, pieces }
    }
}

impl From<Snapshot> for Packed {
    fn from(snapshot: Snapshot) -> Self {
        let mut packer = Packer::default();
        snapshot.frames.into_iter().for_each(|frame| _ = packer.add_frame(frame));
        snapshot.stacks.into_iter().for_each(|stack| _ = packer.add_stack(&stack));
        snapshot.usages.into_iter().for_each(|usage| packer.add_usage(&usage));
        snapshot.details.into_iter().for_each(|detail| packer.add_detail(detail));
        packer.finish(snapshot.info, snapshot.processes)
    }
}
