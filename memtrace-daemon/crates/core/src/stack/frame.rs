//! A native frame, packed into one word.

use crate::FileId;

/// Where a frame's code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// At this offset in a file.
    File(FileId, u64),
    /// At this address, in no file.
    Anonymous(u64),
}

/// A [`Place`] in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame(pub(super) u64);

impl Frame {
    const TAG_SHIFT: u32 = 62;
    const OFFSET_BITS: u32 = Self::TAG_SHIFT - FileId::BITS;

    /// Packs a place.
    pub fn new(place: Place) -> Self {
        Self(match place {
            Place::File(file, offset) => {
                (u64::from(file.0) << Self::OFFSET_BITS) | (offset % (1 << Self::OFFSET_BITS))
            }
            Place::Anonymous(address) => (1 << Self::TAG_SHIFT) | (address % (1 << Self::TAG_SHIFT)),
        })
    }

    /// `None` for code that is in no file.
    pub fn file(self) -> Option<FileId> {
        if let Place::File(file, _) = self.place() { Some(file) } else { None }
    }

    /// Its offset in its file, or else its address.
    pub fn offset(self) -> u64 {
        let (Place::File(_, offset) | Place::Anonymous(offset)) = self.place();
        offset
    }

    /// Unpacks it.
    pub fn place(self) -> Place {
        match self.0 >> Self::TAG_SHIFT {
            0 => Place::File(FileId((self.0 >> Self::OFFSET_BITS) as u32), self.0 % (1 << Self::OFFSET_BITS)),
            _ => Place::Anonymous(self.0 % (1 << Self::TAG_SHIFT)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_holds_the_largest_of_each_place() {
        let last_file = FileId((1 << FileId::BITS) - 1);
        for place in [
            Place::File(last_file, (64 << 30) - 1),
            Place::File(FileId(0), 0),
            Place::Anonymous((1 << 57) - 1),
        ] {
            assert_eq!(Frame::new(place).place(), place);
        }
    }
}
