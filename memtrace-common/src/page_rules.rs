//! The unwind rules of one page of a file's code, by range.
//!
//! A large library's constructors have hundreds of thousands of call sites that each run once. So the kernel has to know
//! a site's rule before it first meets the site.

use core::{hint::black_box, ops::Range};

use bytemuck::{Pod, Zeroable};

use crate::{PAGE_SIZE, arch::Rule, hash::frame_key};

/// The most ranges in a page. It is a power of two.
pub const MAX_RANGES: usize = 64;

/// The key under which the kernel keeps the page that holds `file_offset`.
#[inline(always)]
pub const fn page_key(file_key: u64, file_offset: u64) -> u64 {
    frame_key(file_key, file_offset / PAGE_SIZE as u64)
}

/// Ranges of offsets in the page, in order. They need not cover it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PageRules {
    /// Its [`page_key`]. It comes first, so that a reader who checks it last can tell if the page has been overwritten.
    pub key: u64,
    /// The start and end of each. Those that are unused start past the page.
    bounds: [[u16; 2]; MAX_RANGES],
    rules: [u64; MAX_RANGES],
}

impl PageRules {
    /// Takes the first [`MAX_RANGES`] of `ranges`, which must be in order and lie in one page.
    pub fn new(key: u64, ranges: impl IntoIterator<Item = (Range<u64>, Rule)>) -> Self {
        let mut page = Self { key, bounds: [[PAGE_SIZE as u16; 2]; MAX_RANGES], rules: [0; MAX_RANGES] };
        for (index, (range, rule)) in ranges.into_iter().take(MAX_RANGES).enumerate() {
            let start = range.start % PAGE_SIZE as u64;
            page.bounds[index] = [start as u16, (start + (range.end - range.start)) as u16];
            page.rules[index] = rule.to_bits();
        }
        page
    }

    /// The bits of the rule at an offset in the file, which must be in this page.
    #[inline(always)]
    pub fn find(&self, file_offset: u64) -> Option<u64> {
        let offset = file_offset % PAGE_SIZE as u64;
        // 6.1's verifier forgets the bound of a value that is spilled to the stack.
        let bounded = |index: usize| black_box(index) % MAX_RANGES;
        let mut index = 0;
        let mut step = MAX_RANGES / 2;
        while step != 0 {
            let start = u64::from(self.bounds[bounded(index + step)][0]);
            // With no branch, since the verifier would follow each way through the search.
            index += step & black_box(start.wrapping_sub(offset + 1) >> 32) as usize;
            step /= 2;
        }
        let [start, end] = self.bounds[bounded(index)].map(u64::from);
        (start..end).contains(&offset).then(|| self.rules[bounded(index)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::base;

    #[test]
    fn finds_the_range_of_each_offset_and_nothing_between_them() {
        const PAGE: u64 = 7 * PAGE_SIZE as u64;
        for (count, len) in [(0, 1), (1, 1), (5, 63), (63, 10), (64, 64)] {
            let last_first = (0..count).map(|index| PAGE + PAGE_SIZE as u64 - 64 * index);
            let ranges = last_first.rev().map(|end| (end - len..end, Rule::new(base::SP, 8 * end as i32)));
            let page = PageRules::new(0, ranges.clone());
            for offset in PAGE..PAGE + PAGE_SIZE as u64 {
                let expected = ranges.clone().find(|(range, _)| range.contains(&offset));
                assert_eq!(page.find(offset).map(Rule::from_bits), expected.map(|(_, rule)| rule));
            }
        }
    }
}
