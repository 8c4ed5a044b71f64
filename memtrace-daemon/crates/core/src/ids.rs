//! The ids of images, trees and files.

/// Names one run of one program. Unlike a pid it is never reused, and an exec changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageId(pub u64);

/// Names a followed process together with all that descends from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TreeId(pub u64);

/// Names a file for as long as anything refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FileId(pub u32);

impl FileId {
    /// Ids are this wide, so that a frame fits in a word.
    pub(crate) const BITS: u32 = 26;
}
