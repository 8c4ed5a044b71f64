//! Reading a thread's stack through a copy of up to one page.

use aya_ebpf::helpers::bpf_probe_read_user_str_bytes;
use memtrace_common::{
    PAGE_SIZE,
    arch::Memory,
    record::{Header, StackPage, kind},
};

use crate::{
    kernel::opaque,
    ring::{Priority, Ring, Wake},
    user::read_user,
};

/// A copy of part of one page of the stack. Reading a page costs little more than reading a word.
#[repr(C)]
pub struct Window {
    /// How many addresses, from `start` on, have a whole word in the window.
    words: u64,
    /// This field and the next two are laid out as a [`StackPage`] and its bytes.
    header: Header,
    /// The address of the first byte.
    start: u64,
    bytes: [u8; PAGE_SIZE + 8],
}

impl Window {
    /// The length of the string at `address`, or a page less one if it is longer. This overwrites the window.
    #[inline(always)]
    pub fn string_len(&mut self, address: u64) -> u64 {
        // SAFETY: the helper checks the address.
        let string =
            unsafe { bpf_probe_read_user_str_bytes(address as *const u8, &mut self.bytes[..PAGE_SIZE]) };
        string.map_or(0, |string| string.len() as u64)
    }

    /// Sends up to a page of the stack, as part of the walk with this header. This overwrites the window. False
    /// if the ring has no room.
    #[inline(always)]
    pub fn send(&mut self, walk: &Header, address: u64, len: u64) -> bool {
        self.words = 0;
        self.header = Header { kind: kind::STACK_PAGE, ..*walk };
        self.start = address;
        // A page that can't be read lies in a large buffer that was never touched; frames can follow it.
        if !read_user(address, &mut self.bytes[..opaque(len).min(PAGE_SIZE as u64) as usize]) {
            return true;
        }
        Ring::with_room(len, Priority::Allocation, Wake::WhenFilling).is_some_and(|ring| {
            ring.send(&self.header, size_of::<StackPage>() as u64 + opaque(len).min(PAGE_SIZE as u64))
        })
    }

    /// Resets the window for a walk that starts at `address`. If the last walk ended at a `top` less than a page above,
    /// this one probably ends there too, so everything up to `top` is loaded in one read.
    #[inline(always)]
    pub fn load_up_to(&mut self, address: u64, top: u64) {
        let more = top.wrapping_sub(address).wrapping_sub(8);
        self.start = address;
        self.words = 0;
        if more < PAGE_SIZE as u64
            && read_user(address, &mut self.bytes[..opaque(more) as usize % PAGE_SIZE + 8])
        {
            self.words = more + 1;
        }
    }

    #[inline(always)]
    pub fn start(&self) -> u64 {
        self.start
    }

    /// How many offsets from [`Self::start`] have a whole word.
    #[inline(always)]
    pub fn words(&self) -> u64 {
        self.words
    }

    #[inline(always)]
    pub fn at(&self, offset: u64) -> u64 {
        // SAFETY: the buffer has a word to spare after a page. Both processors allow a misaligned load, and an aligned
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
