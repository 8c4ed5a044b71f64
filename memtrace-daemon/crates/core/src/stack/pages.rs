//! The parts of a stack that the kernel has copied out.

use memtrace_common::{MAX_STACK_COPY, PAGE_SIZE, arch::Memory};

#[derive(Default)]
pub struct CopiedPages {
    /// The address and the contents of each stretch with no hole in it.
    stretches: Vec<(u64, Vec<u8>)>,
    /// How many bytes those are.
    size: usize,
    /// The last address that was asked for and not there.
    pub missing: Option<u64>,
}

impl CopiedPages {
    pub fn add(&mut self, address: u64, bytes: &[u8]) {
        // An empty page counts too, so that their number is bounded.
        self.size += bytes.len().max(PAGE_SIZE / 4);
        if self.size > 2 * MAX_STACK_COPY {
            return;
        }
        match self.stretches.last_mut() {
            Some((start, earlier)) if address.wrapping_sub(*start) == earlier.len() as u64 => {
                earlier.extend_from_slice(bytes)
            }
            _ => self.stretches.push((address, bytes.into())),
        }
    }
}

impl Memory for CopiedPages {
    fn word(&mut self, address: u64) -> Option<u64> {
        let word = self.stretches.iter().find_map(|(start, bytes)| {
            bytes.get(address.checked_sub(*start)? as usize..)?.first_chunk().copied()
        });
        if word.is_none() {
            self.missing = Some(address);
        }
        word.map(u64::from_ne_bytes)
    }
}
