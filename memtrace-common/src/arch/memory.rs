//! Reading the stack that is walked.

/// A thread's stack, as far as it can be read.
pub trait Memory {
    /// The eight bytes at `address`.
    fn word(&mut self, address: u64) -> Option<u64>;
}

/// A frame pointer that is further above the stack pointer than this is not taken for one.
const MAX_FRAME: u64 = 1 << 17;

/// Whether `bp` could point into the frame that ends at `sp`.
#[inline(always)]
pub fn is_in_frame(bp: u64, sp: u64) -> bool {
    bp.wrapping_sub(sp) < MAX_FRAME
}

#[cfg(test)]
impl Memory for &[(u64, u64)] {
    fn word(&mut self, address: u64) -> Option<u64> {
        self.iter().find(|(at, _)| *at == address).map(|(_, value)| *value)
    }
}
