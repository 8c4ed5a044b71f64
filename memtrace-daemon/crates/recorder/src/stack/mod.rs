//! Taking the running thread's native stack.

mod recent;
mod rules;
mod walk;

pub use self::{rules::note_unload, walk::Walker};

/// Adds a word to a hash.
#[inline(always)]
pub fn fold(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash.rotate_left(23) ^ word) * 0xd6e8_feb8_6659_fd93;
    (product >> 64) as u64 ^ product as u64
}
