//! Stacks as a walk through their tree, and back.

use super::{PIECE_SIZE, messages::Stacks};
use crate::Stack;

/// A piece is closed once its stacks have this many frames as flat lists, so that one is never much to expand.
const MAX_FLAT_FRAMES: usize = 4 << 20;

/// What a flat stack takes besides its frames and its text.
const STACK_WEIGHT: u64 = 112;

const MISMATCH: &str = "its stacks don't form a tree";

/// Fills one piece.
#[derive(Default)]
pub struct StackWriter {
    pub piece: Stacks,
    /// The last stack's frames, innermost first.
    last: Vec<u32>,
    flat_frames: usize,
}

impl StackWriter {
    pub fn add(&mut self, Stack { frames, truncation, python_whole, by_frame_pointers }: &Stack) {
        let shared = frames.iter().rev().zip(self.last.iter().rev()).take_while(|(a, b)| a == b).count();
        let own = &frames[..frames.len() - shared];
        let piece = &mut self.piece;
        piece.up.push((self.last.len() - shared) as u32);
        piece.down.push(own.len() as u32);
        piece.frames.extend(own.iter().rev());
        let is_alike = |it: &Stack| {
            (&it.truncation, it.python_whole, it.by_frame_pointers)
                == (truncation, *python_whole, *by_frame_pointers)
        };
        let shape = piece.shapes.iter().position(is_alike).unwrap_or_else(|| {
            piece.shapes.push(Stack {
                frames: Vec::new(),
                truncation: truncation.clone(),
                python_whole: *python_whole,
                by_frame_pointers: *by_frame_pointers,
            });
            piece.shapes.len() - 1
        });
        piece.shape.push(shape as u32);
        self.last.clone_from(frames);
        self.flat_frames += frames.len();
    }

    pub fn is_full(&self) -> bool {
        let piece = &self.piece;
        3 * (piece.up.len() + piece.frames.len()) >= PIECE_SIZE
            || self.flat_frames >= MAX_FLAT_FRAMES
            || piece.shapes.len() >= super::MAX_VARIANTS
    }
}

impl Stacks {
    /// About how much memory they take as flat stacks. It fails unless [`Self::for_each`] can follow them.
    pub fn weight(&self) -> Result<u64, &'static str> {
        let ways_down: u64 = self.down.iter().copied().map(u64::from).sum();
        if [self.down.len(), self.shape.len()] != [self.up.len(); 2] || ways_down != self.frames.len() as u64
        {
            return Err(MISMATCH);
        }
        let mut weight = 0;
        let mut depth = 0_u64;
        for ((&up, &down), &shape) in self.up.iter().zip(&self.down).zip(&self.shape) {
            depth = depth.checked_sub(up.into()).ok_or(MISMATCH)? + u64::from(down);
            let shape = self.shapes.get(shape as usize).ok_or(MISMATCH)?;
            weight += STACK_WEIGHT + 4 * depth + shape.truncation.len() as u64;
        }
        Ok(weight)
    }

    /// Shows each as a flat stack.
    pub fn for_each(&self, mut visit: impl FnMut(&Stack)) {
        let mut stack = Stack::default();
        let mut rest = &self.frames[..];
        for ((&up, &down), &shape) in self.up.iter().zip(&self.down).zip(&self.shape) {
            let own = rest.split_off(..down as usize).unwrap_or_default();
            stack.frames.splice(..up as usize, own.iter().rev().copied());
            let shape = &self.shapes[shape as usize];
            stack.truncation.clone_from(&shape.truncation);
            stack.python_whole = shape.python_whole;
            stack.by_frame_pointers = shape.by_frame_pointers;
            visit(&stack);
        }
    }
}
