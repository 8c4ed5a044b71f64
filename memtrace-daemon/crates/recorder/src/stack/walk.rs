//! Walking the thread's own stack, as far as it differs from the last one.
//!
//! Each step of a walk waits for the one before. But a stack's outer frames seldom change between two calls of malloc, and
//! the words that the last walk read there can all be compared at once.

use core::ops::Range;

use memtrace_common::{
    MAX_FRAMES,
    arch::{Memory, Registers, Rule, base, step, unsigned},
    end,
};

use super::{
    fold,
    recent::Recent,
    rules::{self, Context},
};

/// A stack is only remembered whole, so this is more than the frames that the daemon is sent.
const MAX_DEPTH: usize = 1024;

/// Never what its [`Check`] expects, which is also too large for [`Recent`].
static NEVER: u64 = 0;

/// A word of the stack, and what it held.
#[derive(Clone, Copy)]
struct Check(*const u64, u64);

#[derive(Clone, Copy)]
struct Frame {
    pc: u64,
    sp: u64,
    bp: u64,
    /// A hash of it and its callers.
    id: u64,
    /// If this many checks hold, its callers are as they were.
    checks: u32,
    /// Whether that also depends on its frame pointer.
    needs_bp: bool,
}

/// A frame that this walk has stepped out of.
#[derive(Clone, Copy)]
struct Passed {
    pc: u64,
    sp: u64,
    bp: u64,
    rule: Rule,
}

/// It is large, so it is set up in place.
#[repr(C)]
pub struct Walker {
    stack: Range<u64>,
    layout: u64,
    depth: usize,
    /// How many outer frames have stayed as they were at [`Self::note_sent`].
    unchanged: usize,
    /// One of [`end`].
    end: u32,
    /// Whether any frame was passed by its frame pointer.
    guessed: bool,
    /// Where the last stack starts, if it was recognized and not walked.
    unwalked: Option<Registers>,
    context: Context,
    recent: Recent,
    /// Outermost first.
    frames: [Frame; MAX_DEPTH],
    checks: [Check; 2 * MAX_DEPTH],
    /// Innermost first.
    passed: [Passed; MAX_DEPTH],
}

struct Readable(Range<u64>);

impl Memory for Readable {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        // SAFETY: it lies in the part of the thread's stack that is in use.
        self.0.contains(&address).then(|| unsafe { (address as *const u64).read_unaligned() })
    }
}

impl Walker {
    /// # Safety
    ///
    /// `place` must be mapped memory, for the running thread alone. `stack` must be that thread's.
    #[inline(never)]
    pub unsafe fn set_up(place: *mut Self, stack: Range<u64>) {
        // SAFETY: the arrays are valid with any contents that they can have had.
        unsafe {
            (&raw mut (*place).context).write(Context::new_in());
            (*place).stack = stack;
            (*place).depth = 0;
            (*place).unchanged = 0;
            (&raw mut (*place).unwalked).write(None);
            (*place).recent.clear();
        }
    }

    /// Returns a hash of the stack. `None` if only the kernel can walk it safely: it is a coroutine's, an alternate signal
    /// stack, or leads to one.
    #[inline(always)]
    pub fn identify(&mut self, registers: Registers) -> Option<u64> {
        let layout = rules::layout();
        let known = self.recent.find(layout, &registers);
        self.unwalked = known.map(|_| registers);
        known.or_else(|| self.walk_and_keep(layout, registers))
    }

    #[inline(never)]
    fn walk_and_keep(&mut self, layout: u64, registers: Registers) -> Option<u64> {
        let innermost = self.walk(layout, registers)?;
        let id = fold(innermost.id, self.end().into());
        let checks = self.checks.get(..innermost.checks as usize)?;
        let words = checks.iter().rev().map(|&Check(address, word)| (address as u64, word));
        self.recent.add(layout, &registers, (id, innermost.needs_bp), words);
        Some(id)
    }

    /// Must come between [`Self::identify`] and the methods that describe its stack, in the same call of the allocator.
    pub fn find_frames(&mut self) -> Option<()> {
        self.unwalked.take().map_or(Some(()), |registers| self.walk(rules::layout(), registers).map(drop))
    }

    /// Returns the innermost frame.
    #[inline(always)]
    fn walk(&mut self, layout: u64, mut registers: Registers) -> Option<Frame> {
        self.stack.contains(&registers.sp).then_some(())?;
        let mut kept = if layout == self.layout { self.intact_frames() } else { 0 };
        // A function can have saved registers in the red zone when a signal interrupts it, but never below our caller.
        let mut memory = Readable(registers.sp..self.stack.end - 7);
        let mut count = 0;
        let end = loop {
            while kept > 0 && self.frames[(kept - 1) % MAX_DEPTH].sp < registers.sp {
                kept -= 1;
            }
            let Registers { pc, sp, bp, .. } = registers;
            let known = &self.frames[kept.wrapping_sub(1) % MAX_DEPTH];
            if kept > 0 && known.sp == sp && known.pc == pc && (!known.needs_bp || known.bp == bp) {
                break end::WHOLE;
            }
            let rule = rules::find(layout, pc, &mut self.context)?;
            self.passed[count % MAX_DEPTH] = Passed { pc, sp, bp, rule };
            count += 1;
            match step(&mut registers, rule, &mut memory) {
                end::WALKING if count < MAX_DEPTH => {}
                end::UNREADABLE => return None,
                end => {
                    kept = 0;
                    break end;
                }
            }
        };
        if kept + count > MAX_DEPTH {
            self.depth = 0;
            return None;
        }
        self.layout = layout;
        self.end = end;
        self.guessed = registers.guesses != 0;
        self.remember(kept, count);
        Some(self.frames[(self.depth - 1) % MAX_DEPTH])
    }

    /// How many of the last walk's outer frames still have the same callers.
    #[inline(always)]
    fn intact_frames(&self) -> usize {
        let frames = &self.frames[..self.depth.min(MAX_DEPTH)];
        let Some(innermost) = frames.last() else { return 0 };
        let checks = &self.checks[..(innermost.checks as usize).min(2 * MAX_DEPTH)];
        // SAFETY: a part of the thread's own stack that was once in use stays mapped.
        let differs = |Check(address, word): &Check| unsigned(unsafe { address.read_volatile() }) != *word;
        let Some(held) = checks.iter().position(differs) else { return frames.len() };
        frames.iter().rposition(|frame| frame.checks as usize <= held).map_or(0, |index| index + 1)
    }

    /// Puts the `count` frames that were passed after the `kept` ones.
    #[inline(always)]
    fn remember(&mut self, kept: usize, count: usize) {
        let first = Frame { pc: 0, sp: 0, bp: 0, id: self.layout, checks: 0, needs_bp: false };
        let mut caller = if kept == 0 { first } else { self.frames[(kept - 1) % MAX_DEPTH] };
        for (index, &Passed { pc, sp, bp, rule }) in self.passed[..count].iter().rev().enumerate() {
            let mut checks = caller.checks;
            let mut add = |address: u64, word| {
                self.checks[checks as usize % (2 * MAX_DEPTH)] = Check(address as *const u64, word);
                checks += 1;
            };
            match rule.base {
                base::OUTERMOST => {}
                base::SP | base::BP
                    if kept + index > 0 && caller.sp.is_multiple_of(8) && rule.return_slot() != 0 =>
                {
                    add(caller.sp - 8 * rule.return_slot(), caller.pc.wrapping_add(1));
                    if caller.needs_bp && rule.bp_slot != 0 {
                        add(caller.sp - 8 * u64::from(rule.bp_slot), caller.bp);
                    }
                }
                // It depends on more than that, so it and its callees are walked each time.
                _ => add(&raw const NEVER as u64, u64::MAX),
            }
            let needs_bp = rule.base == base::BP || (caller.needs_bp && rule.bp_slot == 0);
            caller = Frame { pc, sp, bp, id: fold(caller.id, pc), checks, needs_bp };
            self.frames[(kept + index) % MAX_DEPTH] = caller;
        }
        self.depth = kept + count;
        self.unchanged = self.unchanged.min(kept);
    }

    /// The last walk's frames, as many as a stack holds: how many outer ones were in the stack that was last sent, and the
    /// addresses of the others, innermost first.
    pub fn change(&self) -> (usize, impl ExactSizeIterator<Item = u64>) {
        let frames = &self.frames[..self.depth.min(MAX_DEPTH)];
        let kept = if frames.len() > MAX_FRAMES { 0 } else { self.unchanged.min(frames.len()) };
        (kept, frames[kept..].iter().rev().take(MAX_FRAMES).map(|frame| frame.pc))
    }

    /// Notes that the daemon has been sent that change.
    pub fn note_sent(&mut self) {
        self.unchanged = if self.depth > MAX_FRAMES { 0 } else { self.depth };
    }

    /// Why the last walk's frames end, as one of [`end`].
    #[inline(always)]
    pub fn end(&self) -> u32 {
        if self.depth > MAX_FRAMES { end::TOO_DEEP } else { self.end }
    }

    pub fn guessed(&self) -> bool {
        self.guessed
    }
}
