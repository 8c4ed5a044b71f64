//! Walking the running thread's stack with the rules that the daemon has taught us.
//!
//! Rules are kept by file and offset, so what one process teaches serves every other, across fork, exec and
//! dlopen. Finding an address's file is slow, so a cache by address stands in front.

use core::ptr::read_volatile;

use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use memtrace_common::{
    MAX_FRAMES,
    hash::{SEED, frame_key, mix},
    maps::{FileStamp, Process},
    record::{COPIED_STACK, Walk, end, kind},
    x86_64::{Hijacks, Registers, Rule, base, step},
};

use crate::{
    copy,
    kernel::{
        CONTINUE, NOT_MAPPED, STOP, current_task, field, find_vma, opaque, repeat, stamp_file, untyped,
    },
    mapping::PROT_EXEC,
    python,
    ring::{Ring, Share, Wake, header},
    sent::Sent,
    thread::Thread,
};

/// Unwind rules by [`frame_key`]. Only the daemon writes it.
#[map]
static RULES: LruHashMap<u64, u64> = LruHashMap::with_max_entries(131_072, 0);

const CACHE_SETS: u32 = 32_768;

/// Rules by space and address, two to a set.
#[map]
static RULE_CACHE: Array<[CachedRule; 2]> = Array::with_max_entries(CACHE_SETS, 0);

const HOT_SLOTS: u32 = 2048;

/// The same for the rules that were last used. The large cache is spread over so many pages that each visit
/// misses the TLB.
#[map]
static HOT_RULES: Array<CachedRule> = Array::with_max_entries(HOT_SLOTS, 0);

/// CPUs share the cache with no lock. `check` is the key xor the other two words, so a torn entry is a miss.
#[repr(C)]
#[derive(Clone, Copy)]
struct CachedRule {
    check: u64,
    rule: u64,
    frame: u64,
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

/// Walks the stack from `thread.stack.walk.registers`, makes sure that the daemon has or can work out its
/// frames, and returns what a record should call it. `None` if the ring has no room.
#[inline(never)]
pub fn capture(thread: &mut Thread, process: &Process, tid: u32) -> Option<u64> {
    thread.space = mix(SEED, process.space);
    thread.window.invalidate();
    let walk = &mut thread.stack.walk;
    (walk.id, walk.depth, walk.end, walk.python_end, walk.in_python) =
        (SEED, 0, end::WALKING, end::WALKING, 0);
    (walk.header.image, walk.header.tid) = (process.books, tid);
    find_hijacks(&mut walk.hijacks);
    // Another tracer may have a return probe on the function whose `ret` we are at.
    let Registers { pc, sp, .. } = walk.registers;
    walk.registers.pc = walk.hijacks.undo(sp.wrapping_sub(8), pc.wrapping_add(1)).wrapping_sub(1);
    repeat(MAX_FRAMES as u32, visit_frame, &mut &mut *thread);

    // Looking for a thread that runs no Python would mean searching all of the interpreter's.
    thread.python.clear();
    if thread.stack.walk.in_python != 0 || thread.stack.walk.end != end::WHOLE {
        python::walk(thread, process);
    }

    let walk = &mut thread.stack.walk;
    if walk.end == end::WALKING {
        walk.end = end::TOO_DEEP;
    } else if walk.end == end::RULE_MISSING {
        walk.header = header(kind::STACK_COPY, 0, process.books, tid);
        if copy::send_pages(thread) && send(thread, Wake::Now) {
            return Some(COPIED_STACK);
        }
    }

    let walk = &mut thread.stack.walk;
    let id = mix(walk.id, u64::from(walk.end) << 32 | u64::from(walk.python_end)) | 1;
    let sent = Sent::find(id, process.books)?;
    if !sent.is_marked() {
        (walk.id, walk.header) = (id, header(kind::STACK, 0, process.books, tid));
        send(thread, Wake::WhenFilling).then(|| sent.mark())?;
    }
    Some(id)
}

#[inline(never)]
fn send(thread: &mut Thread, wake: Wake) -> bool {
    let stack = &thread.stack;
    let len = size_of::<Walk>() as u64 + 8 * opaque(stack.walk.depth.into()).min(MAX_FRAMES as u64);
    thread.python.send(&stack.walk.header)
        && Ring::with_room(len, Share::Allocation, wake).is_some_and(|ring| ring.send(stack, len))
}

/// The address that return probes put on the running process's stacks.
#[inline(always)]
pub fn trampoline() -> u64 {
    field!(field!(field!(current_task(), task_mm), mm_xol_area), xol_address)
}

#[inline(always)]
fn find_hijacks(hijacks: &mut Hijacks) {
    let mut pending = field!(field!(current_task(), task_uprobes), uprobes_returns);
    hijacks.trampoline = if pending == 0 { 0 } else { trampoline() };
    for slot in &mut hijacks.slots {
        if pending == 0 {
            slot[0] = 0;
        } else {
            *slot = [field!(pending, return_stack), field!(pending, return_address)];
            pending = field!(pending, return_next);
        }
    }
}

#[inline(always)]
fn visit_frame(_: u64, thread: &mut &mut Thread) -> i64 {
    let thread = &mut **thread;
    let pc = thread.stack.walk.registers.pc;
    let depth = thread.stack.walk.depth;
    thread.stack.addresses[depth as usize % MAX_FRAMES] = pc;
    thread.stack.walk.depth = depth + 1;

    let Some(found) = find_rule(thread, pc) else {
        // The file is not known, so this stack's id must not be mistaken for one from another layout.
        let walk = &mut thread.stack.walk;
        (walk.id, walk.end) = (mix(mix(walk.id, thread.space), pc), end::RULE_MISSING);
        return STOP;
    };
    let walk = &mut thread.stack.walk;
    walk.id = mix(walk.id, found.frame);
    let rule = Rule::from_bits(found.rule);
    walk.in_python |= u32::from(rule.runs_python);
    walk.end = step(&mut walk.registers, rule, &walk.hijacks, &mut thread.window);
    if walk.end == end::WALKING { CONTINUE } else { STOP }
}

#[inline(always)]
fn find_rule(thread: &mut Thread, pc: u64) -> Option<CachedRule> {
    let key = mix(thread.space, pc);
    // SAFETY: it points into the map.
    let hot = unsafe { &mut *HOT_RULES.get_ptr_mut((key >> 32) as u32 % HOT_SLOTS)? };
    let mut found = CachedRule::copy_of(hot);
    if found.key() != key {
        found = find_cold_rule(thread, pc, key)?;
        *hot = found;
    }
    Some(found)
}

#[inline(always)]
fn find_cold_rule(thread: &mut Thread, pc: u64, key: u64) -> Option<CachedRule> {
    // SAFETY: it points into the map.
    let set = unsafe { &mut *RULE_CACHE.get_ptr_mut(key as u32 % CACHE_SETS)? };
    let first = CachedRule::copy_of(&set[0]);
    if first.key() == key {
        return Some(first);
    }
    let second = CachedRule::copy_of(&set[1]);
    if second.key() == key {
        return Some(second);
    }
    let (rule, frame) = find_rule_by_file(thread, pc)?;
    let found = CachedRule { check: key ^ rule ^ frame, rule, frame };
    set[1] = CachedRule::copy_of(&set[0]);
    set[0] = found;
    Some(found)
}

/// The rule at `pc`, and its frame's key.
#[inline(always)]
fn find_rule_by_file(thread: &mut Thread, pc: u64) -> Option<(u64, u64)> {
    thread.stack.walk.file_key = 0;
    thread.place.is_code = 0;
    let status = find_vma(pc, note_place, &mut &mut *thread);
    if status != 0 && status != NOT_MAPPED {
        return None;
    }
    let file_key = thread.stack.walk.file_key;
    if file_key == 0 {
        let base = if thread.place.is_code == 0 { base::UNKNOWN } else { base::FRAME_POINTER };
        return Some((Rule::new(base, 0).to_bits(), mix(SEED, pc)));
    }
    let frame = frame_key(file_key, thread.place.file_offset);
    // SAFETY: the value is copied at once.
    Some((*unsafe { RULES.get(frame) }?, frame))
}

#[inline(never)]
extern "C" fn note_place(_task: u64, vma: u64, thread: &mut &mut Thread) -> i64 {
    let (vma, walk, place) = (untyped(vma), &mut thread.stack.walk, &mut thread.place);
    let (start, file) = (field!(vma, vma_start), field!(vma, vma_file));
    place.file_offset = walk.registers.pc - start;
    place.is_code = field!(vma, vma_flags) & PROT_EXEC;
    if file != 0 && place.is_code != 0 {
        place.file_offset += field!(vma, vma_page_offset) << 12;
        stamp_file(file, &mut place.stamp);
        walk.file_key = place.stamp.key();
    } else if start == field!(field!(vma, vma_mm), mm_vdso) {
        walk.file_key = FileStamp::VDSO.key();
    }
    0
}
