//! Looking up the unwind rules that the daemon has worked out.
//!
//! They are kept by file and offset, so a rule that was found for one process serves every other, across fork, exec
//! and dlopen. Finding an address's file is slow, so two caches by address stand in front.

use core::ptr::read_volatile;

use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use memtrace_common::{
    arch::{Rule, base},
    hash::{SEED, frame_key, mix, moved_code_key},
    maps::FileStamp,
    page_rules::{PageRules, page_key},
};

use crate::{
    arch::page_shift,
    kernel::{NOT_MAPPED, field, file_behind, find_vma, opaque, overlaps_program, stamp_file, untyped},
    mman::PROT_EXEC,
    thread::Thread,
};

/// Most of the rules in each page of code, by [`page_key`]. Only the daemon writes this and the next.
#[map]
static PAGE_RULES: LruHashMap<u64, PageRules> = LruHashMap::with_max_entries(8192, 0);

/// The rules of single instructions, by [`frame_key`].
#[map]
static RULES: LruHashMap<u64, u64> = LruHashMap::with_max_entries(65_536, 0);

const CACHE_SETS: u32 = 32_768;

/// A two-way set-associative cache of rules, by space and address.
#[map]
static RULE_CACHE: Array<[CachedRule; 2]> = Array::with_max_entries(CACHE_SETS, 0);

const HOT_BITS: u32 = 11;

pub type HotRules = [CachedRule; 1 << HOT_BITS];

/// A small direct-mapped cache in front of [`RULE_CACHE`], which is spread over so many pages that each lookup in it
/// misses the TLB.
#[map]
static HOT_RULES: Array<HotRules> = Array::with_max_entries(1, 0);

/// CPUs share the cache with no lock. `check` is the key xor the other two words, so a torn entry is a miss.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CachedRule {
    check: u64,
    pub rule: u64,
    /// See [`frame_key`].
    pub frame: u64,
}

impl CachedRule {
    #[inline(always)]
    fn copy_of(shared: &Self) -> Self {
        // SAFETY: they are references. Each word must be read exactly once.
        unsafe {
            Self {
                check: read_volatile(&shared.check),
                rule: read_volatile(&shared.rule),
                frame: read_volatile(&shared.frame),
            }
        }
    }

    #[inline(always)]
    fn key(&self) -> u64 {
        self.check ^ self.rule ^ self.frame
    }
}

#[inline(always)]
pub fn hot_rules() -> Option<&'static mut HotRules> {
    // SAFETY: it points into the map.
    HOT_RULES.get_ptr_mut(0).map(|rules| unsafe { &mut *rules })
}

/// The caches' key. It is computed for every frame and `space` is a hash already, so it is a single multiplication.
#[inline(always)]
fn key_of(space: u64, pc: u64) -> u64 {
    (space ^ pc).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[inline(always)]
pub fn find_hot(hot: &HotRules, space: u64, pc: u64) -> Option<CachedRule> {
    let key = key_of(space, pc);
    Some(CachedRule::copy_of(&hot[(key >> (64 - HOT_BITS)) as usize])).filter(|found| found.key() == key)
}

/// Looks in both caches and then in what the daemon has taught, and fills the caches on the way back.
#[inline(always)]
pub fn find(hot: &mut HotRules, thread: &mut Thread, pc: u64) -> Option<CachedRule> {
    find_hot(hot, thread.space, pc).or_else(|| {
        let key = key_of(thread.space, pc);
        let found = find_cold_rule(thread, pc, key)?;
        hot[(key >> (64 - HOT_BITS)) as usize] = found;
        Some(found)
    })
}

#[inline(always)]
fn find_cold_rule(thread: &mut Thread, pc: u64, key: u64) -> Option<CachedRule> {
    // SAFETY: it points into the map.
    let set = unsafe { &mut *RULE_CACHE.get_ptr_mut((key >> 36) as u32 % CACHE_SETS)? };
    let first = CachedRule::copy_of(&set[0]);
    if first.key() == key {
        return Some(first);
    }
    let second = CachedRule::copy_of(&set[1]);
    if second.key() == key {
        return Some(second);
    }
    let (rule, frame) = find_rule_by_file(thread, pc)?;
    // The daemon takes back what it has said of a file that it could not read. So such an entry must never be a hit.
    let may_change = thread.stack.walk.file_key != 0 && rule == Rule::new(base::UNKNOWN, 0).to_bits();
    let found = CachedRule { check: key ^ rule ^ frame ^ u64::from(may_change), rule, frame };
    set[1] = CachedRule::copy_of(&set[0]);
    set[0] = found;
    Some(found)
}

/// The rule at `pc`, and its frame's key.
#[inline(always)]
fn find_rule_by_file(thread: &mut Thread, pc: u64) -> Option<(u64, u64)> {
    thread.stack.walk.file_key = 0;
    let last = &mut thread.location;
    if last.file_key == 0 || last.space != thread.space || pc.wrapping_sub(last.start) >= last.len {
        last.space = thread.space;
        last.file_key = 0;
        last.is_code = 0;
        let status = find_vma(pc, read_code_location, &mut &mut *thread);
        if status != 0 && status != NOT_MAPPED {
            return None;
        }
    }
    let location = &mut thread.location;
    if location.file_key == 0 {
        let base = if location.is_code == 0 { base::UNKNOWN } else { base::FRAME_POINTER };
        return Some((Rule::new(base, 0).to_bits(), mix(SEED, pc)));
    }
    thread.stack.walk.file_key = location.file_key;
    let offset = pc.wrapping_sub(location.start).wrapping_add(location.file_offset);
    let frame = frame_key(location.file_key, offset);
    let in_page = find_in_page(page_key(location.file_key, offset), offset);
    // SAFETY: the value is copied at once.
    let Some(rule) = in_page.or_else(|| unsafe { RULES.get(frame) }.copied()) else {
        // The file's key changes if it is touched, and the daemon teaches under the newest.
        location.file_key = 0;
        return None;
    };
    Some((rule, frame))
}

#[inline(always)]
fn find_in_page(key: u64, offset: u64) -> Option<u64> {
    // SAFETY: the entry's memory stays the map's. It can be used for another page meanwhile, which its key then shows.
    unsafe {
        let page = PAGE_RULES.get(key)?;
        let rule = opaque(page.find(offset)?);
        (read_volatile(&page.key) == key).then_some(rule)
    }
}

#[inline(never)]
extern "C" fn read_code_location(_task: u64, vma: u64, thread: &mut &mut Thread) -> i64 {
    let vma = untyped(vma);
    let image = thread.stack.walk.header.image;
    let location = &mut thread.location;
    let end = field!(vma, vma_end);
    location.start = field!(vma, vma_start);
    location.len = end - location.start;
    let file = file_behind(vma, location.start, end);
    location.file_offset = 0;
    location.is_code = field!(vma, vma_flags) & PROT_EXEC;
    if file != 0 && location.is_code != 0 {
        location.file_offset = field!(vma, vma_page_offset) << page_shift();
        stamp_file(file, &mut location.stamp);
        location.file_key = location.stamp.key();
    } else if location.start == field!(field!(vma, vma_mm), mm_vdso) {
        location.file_key = FileStamp::VDSO.key();
    } else if location.is_code != 0 && overlaps_program(location.start, end) {
        location.file_offset = location.start;
        location.file_key = moved_code_key(image);
    }
    0
}
