//! Sampling of pages.
//!
//! One page of every window is traced, chosen by the window's address. Unlike a count of faults, that gives each
//! page one chance however often it faults, and is exact for a range that is touched throughout.

use crate::{
    PAGE_SIZE,
    hash::{SEED, mix},
};

/// How many pages a sampled one stands for.
pub const WINDOW_PAGES: u64 = 32;

/// The size of a window, in bytes.
pub const WINDOW: u64 = WINDOW_PAGES * PAGE_SIZE as u64;

/// The address of the sampled page in the window that holds `address`.
#[inline(always)]
pub const fn sampled_page(address: u64) -> u64 {
    let window = address / WINDOW;
    window * WINDOW + (mix(SEED, window) >> 32) % WINDOW_PAGES * PAGE_SIZE as u64
}

/// How many of the bytes below `address` are on sampled pages.
#[inline(always)]
pub fn sampled_bytes_below(address: u64) -> u64 {
    let page = PAGE_SIZE as u64;
    address / WINDOW * page + address.saturating_sub(sampled_page(address)).min(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_stride_is_in_step_with_the_samples() {
        for stride in [1, 2, 3, 16, 32, 64, 512, 1000] {
            let pages = (0..25_600).map(|page| 0x7f12_3400_0000 + page * stride * PAGE_SIZE as u64);
            let estimate = pages.filter(|&page| sampled_page(page) == page).count() as u64 * WINDOW_PAGES;
            assert!(estimate.abs_diff(25_600) < 2560, "{estimate} with a stride of {stride}");
        }
    }
}
