//! Each thread's own working memory.
//!
//! A uprobe's program can be preempted, so scratch space that belonged to a CPU would need an owner, and a
//! fallback for when it is taken.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::{bpf_probe_read_user, bpf_probe_read_user_str_bytes},
    macros::map,
    maps::{Array, HashMap},
};
use memtrace_common::{
    MAX_FRAMES, PAGE_SIZE,
    calls::{Call, Calls},
    maps::{FileStamp, MAX_THREADS},
    record::{Header, StackPage, Walk, kind},
    site::domain,
    x86_64::{Memory, Registers, Rule, base},
};

use crate::{
    copy::Span,
    kernel::opaque,
    meter::Meter,
    python,
    ring::{Ring, Share, Wake},
};

#[map]
static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(MAX_THREADS, BPF_F_NO_PREALLOC);

/// An all-zero [`Thread`] to start from: one is too large for a program's stack.
#[map]
static BLANK_THREAD: Array<Thread> = Array::with_max_entries(1, 0);

#[repr(C)]
pub struct Thread {
    pub meter: Meter,
    /// The call that is being opened or closed.
    pub call: Call,
    pub calls: [Calls; domain::LAYERS],
    /// The present call's arguments, and zeros.
    pub arguments: [u64; 8],
    /// The hash of the process's `space`, during a walk.
    pub space: u64,
    /// What the present walk is for.
    pub probe: Probe,
    /// Where the last walk ended.
    pub stack_top: u64,
    /// When it last woke the daemon for a missing rule.
    pub woke_daemon: u64,
    /// A bit for each call site that it has missed since, by its hash.
    pub missed: u64,
    /// Where in which file the address that was last looked up lies.
    pub place: Place,
    pub span: Span,
    pub stack: StackRecord,
    pub window: Window,
    pub python: python::State,
}

#[repr(u64)]
#[derive(Clone, Copy)]
pub enum Probe {
    Uprobe,
    Tracepoint,
}

#[repr(C)]
pub struct Place {
    pub stamp: FileStamp,
    pub file_offset: u64,
    /// Not 0 if the mapping is executable.
    pub is_code: u64,
}

/// A walk and its frames, laid out as they are sent.
#[repr(C)]
pub struct StackRecord {
    pub walk: Walk,
    pub addresses: [u64; MAX_FRAMES],
}

/// A copy of part of one page of the stack. Reading a page costs little more than reading a word.
#[repr(C)]
pub struct Window {
    /// How many addresses, from `start` on, have a whole word in the window.
    words: u64,
    /// With the next two, this is a [`StackPage`] and its bytes.
    header: Header,
    /// The address of the first byte.
    start: u64,
    bytes: [u8; PAGE_SIZE + 8],
}

/// The state of the thread `tid`, which is the running one, if it has made a probed call.
#[inline(always)]
pub fn existing(tid: u32) -> Option<&'static mut Thread> {
    // SAFETY: only this thread's own programs use its entry, and they run one at a time.
    THREADS.get_ptr_mut(tid).map(|thread| unsafe { &mut *thread })
}

/// The same, made if need be. `None` if the map is full or the kernel has no memory.
#[inline(always)]
pub fn get_or_create(tid: u32) -> Option<&'static mut Thread> {
    existing(tid).or_else(|| {
        THREADS.insert(tid, BLANK_THREAD.get(0)?, BPF_NOEXIST.into()).ok()?;
        existing(tid)
    })
}

/// Frees a thread's state, and says whether it had any.
#[inline(always)]
pub fn forget(tid: u32) -> bool {
    THREADS.get_ptr(tid).is_some() && THREADS.remove(tid).is_ok()
}

/// One word of the running process's memory.
#[inline(always)]
pub fn user_word(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// Fills `bytes` from the running process's memory.
#[inline(always)]
pub fn read_user(address: u64, bytes: &mut [u8]) -> bool {
    // SAFETY: the helper checks the address.
    unsafe { aya_ebpf::helpers::bpf_probe_read_user_buf(address as *const u8, bytes) }.is_ok()
}

impl Thread {
    /// The open calls in the layer of `domain`.
    #[inline(always)]
    pub fn calls(calls: &mut [Calls; domain::LAYERS], domain: u8) -> &mut Calls {
        &mut calls[(opaque(domain::layer(domain) as u64) as usize).min(domain::LAYERS - 1)]
    }
}

impl Window {
    /// The length of the string at `address`, or a page less one if it is longer. This spoils the window.
    #[inline(always)]
    pub fn string_len(&mut self, address: u64) -> u64 {
        // SAFETY: the helper checks the address.
        let string =
            unsafe { bpf_probe_read_user_str_bytes(address as *const u8, &mut self.bytes[..PAGE_SIZE]) };
        string.map_or(0, |string| string.len() as u64)
    }

    /// Sends up to a page of the stack, as part of the walk with this header. This spoils the window. False if the
    /// ring has no room.
    #[inline(always)]
    pub fn send(&mut self, walk: &Header, address: u64, len: u64) -> bool {
        self.words = 0;
        self.header = Header { kind: kind::STACK_PAGE, ..*walk };
        self.start = address;
        // A page that can't be read lies in a large buffer that was never touched; frames can follow it.
        if !read_user(address, &mut self.bytes[..opaque(len).min(PAGE_SIZE as u64) as usize]) {
            return true;
        }
        Ring::with_room(len, Share::Allocation, Wake::WhenFilling).is_some_and(|ring| {
            ring.send(&self.header, size_of::<StackPage>() as u64 + opaque(len).min(PAGE_SIZE as u64))
        })
    }

    /// Must begin each walk. If the last one ended at a `top` that is near, one read of no more than that will do.
    #[inline(always)]
    pub fn load_up_to(&mut self, address: u64, top: u64) {
        let more = top.wrapping_sub(address).wrapping_sub(8);
        (self.start, self.words) = (address, 0);
        if more < PAGE_SIZE as u64
            && read_user(address, &mut self.bytes[..opaque(more) as usize % PAGE_SIZE + 8])
        {
            self.words = more + 1;
        }
    }

    /// What [`step`](memtrace_common::x86_64::step) does for a frame that is based on rsp or rbp, unless that needs
    /// words from outside the window or ends the walk. It has few branches, for the verifier's sake too.
    #[inline(always)]
    pub fn step_inside(&self, registers: &mut Registers, rule: Rule) -> Option<()> {
        // SAFETY: `bp` follows `sp`, as `base::BP` follows `base::SP`.
        let from =
            unsafe { *(&raw const registers.sp).add(usize::from(rule.base.wrapping_sub(base::SP) & 1)) };
        let frame = from.wrapping_add(i64::from(rule.offset) as u64);
        let last = frame.wrapping_sub(8).wrapping_sub(self.start);
        let bp_below = 8 * u64::from(rule.bp_slot);
        let bx_below = 8 * u64::from(rule.bx_slot);
        // A register that is not saved is read from just above the frame, and then not used.
        let saved = |below: u64, old: u64| {
            let keep = below.wrapping_sub(1) as i64 >> 63;
            self.at(last.wrapping_add(8).wrapping_sub(below)) & !keep as u64 | old & keep as u64
        };
        if last >= self.words || last + 8 < (bp_below | bx_below) || self.at(last) == 0 {
            return None;
        }
        (registers.pc, registers.sp) = (self.at(last) - 1, frame);
        (registers.bp, registers.bx) = (saved(bp_below, registers.bp), saved(bx_below, registers.bx));
        Some(())
    }

    #[inline(always)]
    fn at(&self, offset: u64) -> u64 {
        // SAFETY: the buffer has a word to spare after a page. x86-64 allows a misaligned load, and an aligned
        // one is a single instruction.
        unsafe { self.bytes.as_ptr().add(offset as usize % PAGE_SIZE).cast::<u64>().read() }
    }

    /// Loads from `address` to the end of its page: stacks are walked upwards.
    #[inline(never)]
    fn load(&mut self, address: u64) {
        let in_page = address % PAGE_SIZE as u64;
        // A misaligned word can straddle two pages.
        let len = opaque((PAGE_SIZE as u64 - in_page).max(8)).min(PAGE_SIZE as u64);
        self.start = address;
        self.words = if read_user(address, &mut self.bytes[..len as usize]) { len - 7 } else { 0 };
    }
}

impl Memory for Window {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        if address.wrapping_sub(self.start) >= self.words {
            self.load(address);
            if self.words == 0 {
                return None;
            }
        }
        Some(self.at(address.wrapping_sub(self.start)))
    }
}
