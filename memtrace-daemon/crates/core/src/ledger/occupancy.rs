//! How a heap's live blocks lie on its resident pages: what is untouched, what is free, and which blocks pin that.
//!
//! Only the sampled pages are looked at, so it takes one pass over the blocks and no sort.

use std::{cmp::Reverse, hash::Hash, ops::Range};

use hashbrown::HashMap;
use memtrace_common::{
    PAGE_SIZE,
    paging::{WINDOW, WINDOW_PAGES, sampled_bytes_below},
};

use super::{Amount, Books, accounts::Charge};

const PAGE: u64 = PAGE_SIZE as u64;
const MAX_PINS: usize = 100;

/// glibc may give a block of this size a mapping of its own.
const MAPPED_BLOCK: u64 = 128 << 10;

/// A sampled page that is resident, where the heap has had blocks.
#[derive(Clone, Copy)]
pub struct HeapPage {
    pub address: u64,
    /// Pages with the same number are in one unbroken range of the heap.
    pub arena: u32,
    /// Whether every block on it is in the books. One from before an attach or a fork can hold others.
    pub is_known: bool,
}

/// A stack whose live blocks keep free memory from going back to the kernel.
#[derive(Clone)]
pub struct Pin<S> {
    /// Where the blocks were allocated.
    pub stack: S,
    /// The free bytes.
    pub pinned: u64,
    /// All the stack's live blocks.
    pub live: Amount,
}

/// Estimates, in bytes.
#[derive(Clone)]
pub struct Occupancy<S> {
    /// The live heap.
    pub live: u64,
    /// Of the live blocks, on no page that is known to be resident.
    pub untouched: u64,
    /// In no block of the books, on pages that can hold other blocks.
    pub doubtful: u64,
    /// Free and resident, and kept so by live blocks.
    pub pinned: u64,
    /// The stacks that pin the most, largest first.
    pub pins: Vec<Pin<S>>,
}

#[derive(Clone, Copy)]
struct Neighbour {
    address: u64,
    is_small: bool,
    charge: Charge,
}

/// What lies on one page.
#[derive(Clone, Copy, Default)]
struct Contents {
    /// The bytes that were asked for.
    live: u64,
    /// The same with headers and padding.
    taken: u64,
    /// The lowest block that starts on the page, or above it and below the next.
    lowest: Option<Neighbour>,
}

/// What a block takes in glibc's malloc. Small blocks take no more in the others.
fn chunk(block: &Range<u64>) -> Range<u64> {
    let size = block.end - block.start;
    let start = block.start.saturating_sub(8);
    let end = start.saturating_add((size + 8).next_multiple_of(16).max(32));
    start..if size < MAPPED_BLOCK { end } else { end | (PAGE - 1) }
}

fn bytes_on(page: u64, range: &Range<u64>) -> u64 {
    range.end.min(page.saturating_add(PAGE)).saturating_sub(range.start.max(page))
}

/// The contents of each page, and how many live bytes lie on sampled pages, resident or not.
fn lay_out(pages: &[HeapPage], blocks: impl Iterator<Item = (Range<u64>, Charge)>) -> (Vec<Contents>, u64) {
    let first_in_window: HashMap<_, _> =
        pages.iter().enumerate().rev().map(|(index, page)| (page.address / WINDOW, index)).collect();
    let mut contents = vec![Contents::default(); pages.len()];
    let mut sampled = 0u64;
    blocks.for_each(|(block, charge)| {
        sampled = sampled.saturating_add(sampled_bytes_below(block.end) - sampled_bytes_below(block.start));
        let chunk = chunk(&block);
        let window = chunk.start / WINDOW;
        let search = || pages.partition_point(|page| page.address / WINDOW < window);
        let first = first_in_window.get(&window).copied().unwrap_or_else(search);
        let mut below = first.checked_sub(1);
        for (index, page) in (first..).zip(&pages[first..]).take_while(|(_, page)| page.address < chunk.end) {
            contents[index].live += bytes_on(page.address, &block);
            contents[index].taken += bytes_on(page.address, &chunk);
            below = if page.address <= block.start { Some(index) } else { below };
        }
        if let Some(lowest) = below.map(|index| &mut contents[index].lowest)
            && lowest.is_none_or(|it| block.start < it.address)
        {
            *lowest = Some(Neighbour {
                address: block.start,
                is_small: block.end - block.start < PAGE / 2,
                charge,
            });
        }
    });
    (contents, sampled)
}

impl<S: Clone + Eq + Hash> Occupancy<S> {
    /// `pages` are in order of address, and `arena_ends` has the end of each of their arenas.
    ///
    /// glibc shrinks an arena only from its top, so where `is_glibc` holds, free memory is pinned by the next block above
    /// it. The other allocators can give back any empty page, so a block only pins the rest of its own.
    pub(crate) fn of(
        heap: &Books<S>,
        pages: &[HeapPage],
        arena_ends: &[u64],
        is_glibc: impl Fn(u64) -> bool,
    ) -> Self {
        let (contents, sampled) = lay_out(pages, heap.whole_blocks());
        let mut doubtful = 0;
        let mut by_stack = HashMap::new();
        let mut above = None;
        for (page, contents) in pages.iter().zip(&contents).rev() {
            above = contents.lowest.or(above).filter(|it| it.address < arena_ends[page.arena as usize]);
            if !page.is_known {
                doubtful += PAGE.saturating_sub(contents.live) * WINDOW_PAGES;
                continue;
            }
            let free = PAGE.saturating_sub(contents.taken);
            // Size classes can leave a fifth of a full page unused, and most of a large block's last one.
            let is_sparse =
                |it: &Neighbour| free > PAGE / 2 && it.is_small && it.address - page.address < PAGE;
            if let Some(pin) = above.filter(|it| free > 0 && (is_sparse(it) || is_glibc(page.address)))
                && let Some(stack) = heap.accounts.stack_of(pin.charge)
            {
                by_stack.entry(stack).or_insert((0, pin)).0 += free * WINDOW_PAGES;
            }
        }
        let mut pins = Vec::from_iter(by_stack);
        pins.sort_unstable_by_key(|(_, (pinned, pin))| (Reverse(*pinned), pin.address));
        let resident: u64 = contents.iter().map(|it| it.live).sum();
        let describe = |&(stack, (pinned, pin)): &(&S, (u64, Neighbour))| Pin {
            stack: stack.clone(),
            pinned,
            live: heap.accounts.live_of(pin.charge),
        };
        Self {
            live: heap.accounts.total().live.bytes,
            untouched: sampled.saturating_sub(resident).saturating_mul(WINDOW_PAGES),
            doubtful,
            pinned: pins.iter().map(|(_, (pinned, _))| pinned).sum(),
            pins: pins.iter().take(MAX_PINS).map(describe).collect(),
        }
    }
}
