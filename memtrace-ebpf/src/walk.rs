//! Walking the running thread's stack with the unwind rules that the daemon has provided.

use memtrace_common::{
    MAX_FRAMES,
    arch::{Hijacks, Rule, base, step},
    hash::{SEED, mix},
    maps::Process,
    record::{COPIED_STACK, NO_STACK, Walk, end, kind},
};

use crate::{
    arch::step_inside,
    copy,
    kernel::{CONTINUE, STOP, checked_once, current_task, field, opaque, repeat, trampoline},
    python,
    ring::{Priority, Ring, Wake, header, wake_now, wake_soon},
    rules::{self, HotRules},
    sent::SentSlot,
    thread::{Probe, Thread},
};

/// How many frames one round of the loop can pass on the fast path, since each round costs a call.
const FAST_STEPS: usize = 8;

/// The least time, in nanoseconds, between two wake-ups for new call sites. A wake-up costs more than the stack's
/// copy, and a large library's constructors have hundreds of thousands of call sites that each run once.
const WAKE_INTERVAL: u64 = 500_000;

/// Walks the stack from `thread.stack.walk.registers`, makes sure that the daemon has or can work out its
/// frames, and returns the id that a record refers to it by. `None` if the ring has no room.
#[inline(always)]
pub fn capture(thread: &mut Thread, process: &Process, tid: u32, probe: Probe) -> Option<u64> {
    thread.stack.walk.header.tid = tid;
    thread.probe = probe;
    Some(take_stack(thread, process)).filter(|&id| id != NO_STACK)
}

checked_once!(take_stack = walk_and_send(thread: Thread, process: Process));
checked_once!(pass_known_frames = fast_steps(thread: Thread));
checked_once!(pass_frame = visit_frame(thread: Thread));
checked_once!(copy_stack = send_copy(thread: Thread));

#[inline(always)]
fn walk_and_send(thread: &mut Thread, process: &Process) -> u64 {
    let tid = thread.stack.walk.header.tid;
    thread.space = mix(SEED, process.space);
    let walk = &mut thread.stack.walk;
    walk.id = SEED;
    walk.depth = 0;
    walk.end = end::WALKING;
    walk.python_end = end::WALKING;
    walk.in_python = 0;
    walk.header.image = process.books;
    let start = walk.registers.sp;
    thread.window.load_up_to(start, thread.stack_top);
    repeat(MAX_FRAMES as u32, visit_frames, &mut &mut *thread);
    thread.stack_top = thread.stack.walk.registers.sp;

    // Skip the Python walk if there is surely no evaluator on the stack, or it would search every thread state in vain.
    thread.python.clear();
    python::walk(thread, process, thread.stack.walk.in_python != 0 || thread.stack.walk.end != end::WHOLE);

    let walk = &mut thread.stack.walk;
    if walk.end == end::WALKING {
        walk.end = end::TOO_DEEP;
    } else if walk.end == end::RULE_MISSING {
        walk.header = header(kind::STACK_COPY, 0, process.books, tid);
        if copy_stack(thread) != 0 {
            return COPIED_STACK;
        }
    }

    let walk = &mut thread.stack.walk;
    let id = mix(walk.id, u64::from(walk.end) << 32 | u64::from(walk.python_end)) | 1;
    let Some(sent) = SentSlot::find(id, process.books) else { return NO_STACK };
    if !sent.is_marked() {
        walk.id = id;
        walk.header = header(kind::STACK, 0, process.books, tid);
        if !send(thread) {
            return NO_STACK;
        }
        sent.mark();
    }
    id
}

#[inline(always)]
fn send_copy(thread: &mut Thread) -> bool {
    find_hijacks(&mut thread.stack.walk.hijacks);
    let time = thread.stack.walk.header.time;
    if !copy::send_pages(thread) {
        return false;
    }
    // If this address has lacked a rule before, it may be in a loop whose copies would soon fill the ring, so the
    // daemon is woken at once.
    let site = 1 << (mix(SEED, thread.stack.walk.registers.pc) >> 58);
    let wakes = thread.missed & site != 0 || time.wrapping_sub(thread.woke_daemon) >= WAKE_INTERVAL;
    if wakes {
        thread.woke_daemon = time;
        thread.missed = 0;
    }
    thread.missed |= site;
    let sent = send(thread);
    match thread.probe {
        _ if !wakes => {}
        Probe::Heap | Probe::Uprobe => wake_now(),
        Probe::Tracepoint => wake_soon(),
    }
    sent
}

#[inline(never)]
fn send(thread: &mut Thread) -> bool {
    let stack = &thread.stack;
    let len = size_of::<Walk>() as u64 + 8 * opaque(stack.walk.depth.into()).min(MAX_FRAMES as u64);
    thread.python.send(&stack.walk.header)
        && Ring::with_room(len, Priority::Allocation, Wake::WhenFilling)
            .is_some_and(|ring| ring.send(stack, len))
}

/// Lists the return addresses that the thread's pending return probes have replaced.
#[inline(never)]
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

/// Adds a frame's key, which is a hash already, to the id of a stack.
#[inline(always)]
fn fold(id: u64, frame: u64) -> u64 {
    (id.rotate_left(23) ^ frame).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[inline(always)]
fn visit_frames(_: u64, thread: &mut &mut Thread) -> i64 {
    if pass_known_frames(thread) != 0 { CONTINUE } else { pass_frame(thread) as i64 }
}

#[inline(always)]
fn fast_steps(thread: &mut Thread) -> bool {
    rules::hot_rules().is_some_and(|hot| (0..FAST_STEPS).all(|_| fast_step(thread, hot).is_some()))
}

/// The fast path, which calls no helper: passes a frame whose rule is in the hot cache and based on the stack or frame pointer, and
/// whose words are in the window.
#[inline(always)]
fn fast_step(thread: &mut Thread, hot: &HotRules) -> Option<()> {
    let walk = &mut thread.stack.walk;
    let pc = walk.registers.pc;
    let depth = walk.depth as usize;
    let found = rules::find_hot(hot, thread.space, pc)?;
    let rule = Rule::from_bits(found.rule);
    if depth >= MAX_FRAMES - 1 || !matches!(rule.base, base::SP | base::BP) {
        return None;
    }
    step_inside(&thread.window, &mut walk.registers, rule)?;
    thread.stack.addresses[opaque(depth as u64) as usize % MAX_FRAMES] = pc;
    walk.id = fold(walk.id, found.frame);
    walk.depth = depth as u32 + 1;
    walk.in_python |= (found.rule >> 56) as u32;
    Some(())
}

/// The slow path: passes one frame of any kind.
#[inline(always)]
fn visit_frame(thread: &mut Thread) -> i64 {
    let Some(hot) = rules::hot_rules() else { return STOP };
    let walk = &mut thread.stack.walk;
    if Hijacks::may_affect(&walk.registers) {
        find_hijacks(&mut walk.hijacks);
        walk.hijacks.undo(&mut walk.registers);
    }
    let pc = walk.registers.pc;
    let depth = walk.depth;
    thread.stack.addresses[depth as usize % MAX_FRAMES] = pc;
    thread.stack.walk.depth = depth + 1;

    let Some(found) = rules::find(hot, thread, pc) else {
        // The file is not known, so this stack's id must not be mistaken for one from another layout.
        let walk = &mut thread.stack.walk;
        walk.id = mix(mix(walk.id, thread.space), pc);
        walk.end = end::RULE_MISSING;
        return STOP;
    };
    let walk = &mut thread.stack.walk;
    walk.id = fold(walk.id, found.frame);
    let rule = Rule::from_bits(found.rule);
    walk.in_python |= u32::from(rule.runs_python);
    walk.end = step(&mut walk.registers, rule, &mut thread.window);
    if walk.end == end::WALKING && (walk.depth as usize) < MAX_FRAMES { CONTINUE } else { STOP }
}
