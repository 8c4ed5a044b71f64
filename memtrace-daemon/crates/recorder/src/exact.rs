//! Recording every call of a thread, with its stack, in its ring.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use memtrace_common::recorder::{FrameCounts, StackChange, entry, state};

use crate::{
    arch::Caller,
    connection::Link,
    python,
    ring::{Ring, first_word},
    stack,
    stamp::Stamper,
    thread::Thread,
};

/// The length of an allocation's entry.
const OUTCOME_WORDS: u64 = 4;

/// A thread's ring, and the room for its walks.
#[repr(C)]
pub struct Recorder {
    link: Link,
    ring: Ring,
    stamper: Stamper,
    /// Names the Python frames of the stack that was last sent.
    sent_python: Option<u64>,
    native: stack::Walker,
    python: python::Walker,
}

/// Names the stack that a [`Recorder`] has last taken.
#[derive(Clone, Copy)]
pub struct StackId(u64);

impl Recorder {
    /// The running thread's, if it has one. The thread must be marked for as long as it uses it.
    #[inline(always)]
    pub fn existing(link: Link, thread: &Thread) -> Option<&'static mut Self> {
        let index = thread.ring(link.connection.serial.load(Relaxed))?;
        if thread.was_interrupted.get() {
            return Self::set_up(link, thread, index);
        }
        // SAFETY: it was set up when the thread took the ring, and the mark keeps out a second borrow.
        Some(unsafe { (*link.tables::<Self>().scratch.get(index)?.get()).assume_init_mut() })
    }

    /// The same, but it gets one if there is a ring to spare.
    #[inline(always)]
    pub fn of(link: Link, thread: &Thread) -> Option<&'static mut Self> {
        Self::existing(link, thread).or_else(|| Self::take(link, thread))
    }

    #[cold]
    fn take(link: Link, thread: &Thread) -> Option<&'static mut Self> {
        // If a longjmp leaves this, the next call sets it up.
        let index = thread.take_ring(&link.connection.serial, &link.tables::<Self>().taken)?;
        Self::set_up(link, thread, index)
    }

    #[cold]
    fn set_up(link: Link, thread: &Thread, index: usize) -> Option<&'static mut Self> {
        link.shared().rings_used.fetch_max(index as u32 + 1, Release);
        let place = link.tables::<Self>().scratch.get(index)?.get().cast::<Self>();
        thread.was_interrupted.set(false);
        // SAFETY: it is this thread's, and every field that isn't valid as it is gets written.
        unsafe {
            (&raw mut (*place).link).write(link);
            (&raw mut (*place).ring).write(Ring::new(link, index));
            (&raw mut (*place).stamper).write(Stamper::new(link, &link.tables::<Self>().alone.0, index));
            (&raw mut (*place).sent_python).write(None);
            stack::Walker::set_up(&raw mut (*place).native, thread.stack());
            (*place).python.clear();
            Some(&mut *place)
        }
    }

    /// Whether a call can be recorded. If not, it is counted as lost.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        let has_room = self.ring.reserve(2 + OUTCOME_WORDS);
        if !has_room {
            self.ring.count_loss();
        }
        has_room
    }

    /// `None` if the call has to be left to the probes.
    #[inline(never)]
    pub fn take_stack(&mut self, caller: Caller, known_state: u32) -> Option<StackId> {
        let mut hash = self.native.identify(caller.registers())?;
        if known_state & state::PYTHON == 0 {
            self.python.clear();
        } else {
            let shared = self.link.shared();
            hash = stack::fold(hash, self.python.identify(&shared.interpreter, shared.anchor)?);
        }
        Some(StackId(hash | 1))
    }

    /// Records that a block is about to be released. [`Self::has_room`] must have said yes.
    #[inline(always)]
    pub fn release(&mut self, kind: u64, block: u64) {
        self.ring.put([first_word(kind, self.stamper.next()), block]);
        self.ring.commit();
    }

    /// Records what a call has returned. The same goes for its room.
    #[inline(always)]
    pub fn outcome(&mut self, kind: u64, block: u64, size: u64, stack: StackId) {
        let (slot, tag) = self.sent_slot(stack.0);
        if slot.load(Acquire) != tag {
            if self.define(stack).is_none() {
                return self.ring.count_loss();
            }
            slot.store(tag, Release);
        }
        self.ring.put([first_word(kind, self.stamper.next()), block, size, stack.0]);
        self.ring.commit();
    }

    /// Where it is noted that the daemon has been sent an id, and with what. It must be in a ring before that, since other
    /// threads then use the id at once.
    #[inline(always)]
    fn sent_slot(&self, id: u64) -> (&'static AtomicU64, u64) {
        let sent = &self.link.tables::<Self>().sent;
        (&sent[(id >> 32) as usize % sent.len()], self.tag(id))
    }

    /// It changes when the daemon wants everything sent again.
    #[inline(always)]
    fn tag(&self, id: u64) -> u64 {
        id ^ self.link.bulletin().epoch.0.load(Relaxed)
    }

    /// Sends the stack that was last taken, and leaves room for its call. `None` if there is none.
    #[cold]
    #[inline(never)]
    fn define(&mut self, stack: StackId) -> Option<()> {
        self.native.find_frames()?;
        let python_tag = Some(self.tag(self.python.hash()));
        let python_kept = if python_tag == self.sent_python {
            self.python.frames().len()
        } else {
            self.send_codes().map(|()| 0)?
        };
        let python = self.python.frames().get(python_kept..)?;
        let (native_kept, addresses) = self.native.change();
        let change = StackChange {
            id: stack.0,
            native: FrameCounts { kept: native_kept as u16, new: addresses.len() as u16 },
            python: FrameCounts { kept: python_kept as u16, new: python.len() as u16 },
            end: self.native.end() as u16,
            python_end: self.python.end() as u16,
            guessed: self.native.guessed().into(),
        };
        let words = 1 + (size_of_val(&change) + size_of_val(python)) / 8 + addresses.len();
        self.ring.reserve(words as u64 + OUTCOME_WORDS).then_some(())?;

        self.ring.put([first_word(entry::STACK, self.stamper.exact())]);
        self.ring.put_bytes(bytemuck::bytes_of(&change));
        self.ring.put_all(addresses);
        self.ring.put_bytes(bytemuck::cast_slice(python));
        self.ring.commit();
        self.native.note_sent();
        self.sent_python = python_tag;
        Some(())
    }

    /// Sends those code objects of the last stack that the daemon lacks. `None` if there is no room.
    fn send_codes(&mut self) -> Option<()> {
        for (index, frame) in self.python.frames().iter().enumerate() {
            let (slot, tag) = self.sent_slot(frame.code);
            if slot.load(Acquire) != tag {
                let time = self.stamper.exact();
                self.python.send_code(&mut self.ring, time, &self.link.shared().interpreter, index)?;
                slot.store(tag, Release);
            }
        }
        Some(())
    }
}
