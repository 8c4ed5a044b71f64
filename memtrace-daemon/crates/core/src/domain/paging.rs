//! What system calls and page faults mean for the domains `mapped` and `resident`.

use std::ops::Range;

use hashbrown::HashMap;
use memtrace_common::{
    PAGE_SIZE,
    record::{Paging, action, backing},
};
use rangemap::RangeSet;

use super::Rss;
use crate::{
    ledger::{At, Backing, Books, HeapPage, Lifted, MergePlan, Occupancy, Pages, Ranges},
    stack::StackRef,
};

/// An mremap that has begun.
struct Move {
    from: Range<u64>,
    backing: Option<Backing>,
    /// Its pages, once they are out of the table: when they are known to move, or when another thread could be given
    /// their addresses. Taking them out is slow, and most calls resize in place.
    pages: Option<Lifted>,
}

/// The books of an image's mapped ranges and resident pages.
#[derive(Default)]
pub struct AddressSpace {
    pub mapped: Ranges<StackRef>,
    pub resident: Pages<StackRef>,
    /// By thread.
    moves: HashMap<u32, Move>,
    /// Where the heap's blocks have been. Unlike the calls that an allocator makes, this tells its pages from
    /// others after an attach or a fork too.
    arenas: RangeSet<u64>,
    /// The arenas that were last found.
    recent: [Range<u64>; 4],
}

fn backing_of(record: &Paging) -> Backing {
    match record.backing {
        backing::SHARED => Backing::Shared,
        backing::FILE => Backing::File,
        backing::COPIED => Backing::Copied,
        _ => Backing::Anonymous,
    }
}

impl AddressSpace {
    /// `stack` is that of the record, if it has one.
    pub fn apply(&mut self, at: At, record: &Paging, stack: Option<&StackRef>) {
        let time = at.time;
        let backing = backing_of(record);
        let range = record.address..record.address.saturating_add(record.len);
        for (_, moving) in self.moves.iter_mut().filter(|(thread, _)| **thread != at.thread) {
            moving.pages.get_or_insert_with(|| self.resident.lift(moving.from.clone()));
        }
        match (record.action, stack) {
            (action::MAP | action::MAP_POPULATED, Some(stack)) => {
                self.clear(time, u64::MAX, range.clone());
                self.mapped.map(time, stack, backing, range.clone());
                if record.action == action::MAP_POPULATED {
                    self.populate(time, stack, backing, range, record);
                }
            }
            (action::UNMAP, _) => {
                let whole = self.mapped.at(range.start).filter(|_| range.is_empty()).map(|(whole, _)| whole);
                let known = self.clear(time, record.began, whole.unwrap_or(range));
                self.mapped.accounts.unknown_frees += u64::from(!known);
            }
            (action::DISCARD, _) => self.release(time, record.began, range),
            (action::TOUCH, Some(stack)) => match self.mapped.at(range.start) {
                // Only a page fault can tell an anonymous page from a file's, so the mapping's backing decides.
                Some((_, Backing::File)) if backing == Backing::Anonymous => {}
                Some((_, Backing::Shared)) => self.populate(time, stack, Backing::Shared, range, record),
                _ => self.populate(time, stack, backing, range, record),
            },
            (action::BEGIN_MOVE, _) => {
                self.abandon_move(at);
                let backing = self.mapped.at(range.start).map(|(_, backing)| backing);
                self.moves.insert(at.thread, Move { backing, pages: None, from: range });
            }
            (action::MOVE | action::MOVE_PAGES, Some(stack)) => {
                let moved = self.moves.remove(&at.thread);
                let known = moved.as_ref().and_then(|moved| moved.backing);
                match moved {
                    Some(moved) => self.finish_move(time, record, moved, range.clone()),
                    None => _ = self.clear(time, record.began, range.clone()),
                }
                self.mapped.map(time, stack, known.unwrap_or(backing), range);
            }
            (action::FAIL, Some(stack)) => {
                self.abandon_move(at);
                self.mapped.accounts.fail(stack, Some(backing));
            }
            _ => {}
        }
    }

    fn finish_move(&mut self, time: u64, record: &Paging, Move { from, pages, .. }: Move, to: Range<u64>) {
        if pages.is_none() && from.start == to.start {
            let kept = from.end.min(to.end);
            let end = from.end.max(to.end);
            self.release(time, record.began, kept..end);
            self.unmap(time, record.began, from.start..end);
            return;
        }
        let pages = pages.unwrap_or_else(|| self.resident.lift(from.clone()));
        self.clear(time, record.began, to.clone());
        if record.action == action::MOVE {
            self.clear(time, record.began, from);
        }
        self.resident.put(time, pages, to);
    }

    /// mmap keeps quiet if it can't make all the pages that it was asked for, so no more are taken than there are.
    fn populate(
        &mut self,
        time: u64,
        stack: &StackRef,
        backing: Backing,
        range: Range<u64>,
        record: &Paging,
    ) {
        let most = Rss::from_pages(record.resident).map_or(1 << 40, |rss| rss.total() + (64 << 20));
        self.resident.touch(
            time,
            stack,
            backing,
            range.start..range.end.min(range.start.saturating_add(most)),
        );
    }

    fn release(&mut self, time: u64, began: u64, range: Range<u64>) {
        self.resident.release(time, began, range, |address| self.arenas.contains(&address));
    }

    /// Says whether any of the range was known to be mapped.
    fn clear(&mut self, time: u64, began: u64, range: Range<u64>) -> bool {
        self.release(time, began, range.clone());
        self.unmap(time, began, range)
    }

    /// The same, but its pages stay.
    fn unmap(&mut self, time: u64, began: u64, range: Range<u64>) -> bool {
        if !range.is_empty() && self.arenas.overlaps(&range) {
            self.arenas.remove(range.clone());
            self.recent = Default::default();
        }
        self.mapped.unmap(time, began, range)
    }

    /// Puts back the pages of a move that has failed, or whose end was lost.
    pub fn abandon_move(&mut self, at: At) {
        if let Some(Move { from, pages: Some(pages), .. }) = self.moves.remove(&at.thread) {
            self.resident.put(at.time, pages, from);
        }
    }

    /// Notes a block of the heap. A small one claims the `reach` bytes around it, which must be a power of two.
    #[inline]
    pub fn note_block(&mut self, address: u64, size: u64, reach: u64) {
        let end = address.saturating_add(size.max(1));
        if !self.recent.iter().any(|arena| arena.start <= address && end <= arena.end) {
            self.add_arena(address..end, if size < reach { reach } else { PAGE_SIZE as u64 });
        }
    }

    fn add_arena(&mut self, block: Range<u64>, unit: u64) {
        let find =
            |arenas: &RangeSet<u64>| arenas.get(&block.start).filter(|it| block.end <= it.end).cloned();
        let arena = find(&self.arenas).or_else(|| {
            self.arenas.insert(block.start & !(unit - 1)..block.end.checked_next_multiple_of(unit)?);
            find(&self.arenas)
        });
        self.recent.rotate_right(1);
        self.recent[0] = arena.unwrap_or_default();
    }

    /// The resident bytes in the heap's arenas.
    pub fn allocator_pages(&self) -> u64 {
        self.arenas.iter().map(|arena| self.resident.private_in(arena.clone())).sum()
    }

    /// How `heap` lies on its pages. It has every block that was allocated from `since` on.
    pub fn occupancy(
        &self,
        heap: &Books<StackRef>,
        since: u64,
        is_glibc: impl Fn(u64) -> bool,
    ) -> Occupancy<StackRef> {
        let pages = (0..).zip(self.arenas.iter()).flat_map(|(arena, range)| {
            let samples = self.resident.samples_in(range.clone(), since);
            samples.map(move |(address, is_known)| HeapPage { address, arena, is_known })
        });
        let ends = Vec::from_iter(self.arenas.iter().map(|range| range.end));
        Occupancy::of(heap, &Vec::from_iter(pages), &ends, is_glibc)
    }

    /// See [`Pages::outside_at_peak`].
    pub fn outside_heap(&self) -> HashMap<&StackRef, u64> {
        self.resident.outside_at_peak(|address| self.arenas.contains(&address))
    }

    pub fn merge(&mut self, plan: &mut impl MergePlan<StackRef>) {
        self.mapped.merge(plan);
        self.resident.merge(plan, self.moves.values_mut().filter_map(|moving| moving.pages.as_mut()));
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.mapped.weight() + self.resident.weight() + self.arenas.len() * 32
    }
}
