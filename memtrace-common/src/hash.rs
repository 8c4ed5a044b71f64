//! The 64-bit hash that names files, frames and stacks on both sides of the kernel boundary.

/// Folds `value` into `state`. For a fixed `state`, different values give different results.
///
/// `state` must be [`SEED`] or an earlier result: two plain numbers would be xored, and can cancel.
#[inline(always)]
pub const fn mix(state: u64, value: u64) -> u64 {
    let x = (state ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    x ^ (x >> 29)
}

/// The state to start from.
pub const SEED: u64 = 0x6d65_6d74_7261_6365;

/// Names one instruction of one file, in whichever process and at whichever address it is mapped.
#[inline(always)]
pub const fn frame_key(file_key: u64, file_offset: u64) -> u64 {
    mix(file_key, file_offset)
}

/// Stands for a file's key where an image has moved its program's code to anonymous memory. Addresses stand for offsets.
#[inline(always)]
pub const fn moved_code_key(image: u64) -> u64 {
    mix(mix(SEED, image), SEED) | 1
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_order_of_values_matters() {
        assert_ne!(mix(mix(SEED, 1), 2), mix(mix(SEED, 2), 1));
    }

    #[test]
    fn neighbouring_frames_of_neighbouring_files_do_not_collide() {
        let keys: HashSet<u64> = (0..300)
            .flat_map(|file| (0..300).map(move |offset| frame_key(mix(SEED, file), offset)))
            .collect();
        assert_eq!(keys.len(), 300 * 300);
    }
}
