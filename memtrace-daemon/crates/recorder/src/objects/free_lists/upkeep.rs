//! Emptying and closing the running thread's free lists, where the survey has found them.

use super::{
    Found,
    cpython::{TP_FREE, read, write},
    survey::{Keys, Table, our_malloc},
};

/// A count at which the list of floats takes no more, even once it has given out all that it has. A full collection
/// resets it.
const OVERFULL: i32 = 1000;
const MAX_FLOATS: i32 = 100;

/// From 3.14, the count of a list that is off.
const OFF: i64 = -1;

impl Found {
    /// Frees go through the whole chain of allocators. If another is in front of ours, it is in the middle of a call and may
    /// hold a lock, so nothing is freed.
    #[inline(always)]
    pub fn tend_in_allocator(&self) {
        // SAFETY: the place is in a static of the interpreter's.
        let may_free =
            self.places.first_allocator.is_some_and(|at| unsafe { read::<u64>(at) } == our_malloc());
        let thread = (self.python.current_thread)();
        // An extension that allocates without the GIL can get away with it, and must go on doing so.
        if self.python.minor >= 12 || thread == self.python.api.thread_state() {
            self.tend_for(thread, may_free);
        }
    }

    /// For where Python could free objects itself.
    pub fn tend(&self) {
        self.tend_for((self.python.current_thread)(), true);
    }

    #[inline(always)]
    fn tend_for(&self, thread: u64, may_free: bool) {
        if thread == 0 {
            return;
        }
        // SAFETY: it is this thread's state, so the lists are this thread's to change. All owners have one layout.
        unsafe {
            let owner = self.python.owner(thread);
            if may_free && let Some(keys) = self.places.keys {
                self.empty_keys(owner, keys);
            }
            if let Some(count) = self.places.float_count
                && (0..MAX_FLOATS).contains(&read(owner + count))
            {
                write(owner + count, OVERFULL);
            }
            if let Some(table) = self.places.table
                && may_free
                && read::<i64>(owner + table.list(Table::FLOATS) + Table::COUNT) != OFF
            {
                self.turn_off(owner, table);
            }
        }
    }

    #[inline(always)]
    unsafe fn empty_keys(&self, owner: u64, keys: Keys) {
        // SAFETY: this is how Python empties the list.
        unsafe {
            while let count @ 1.. = read::<i32>(owner + keys.count) {
                write(owner + keys.count, count - 1);
                (self.python.free_keys)(read(owner + keys.array + 8 * (count as u64 - 1)));
            }
        }
    }

    #[cold]
    unsafe fn turn_off(&self, owner: u64, table: Table) {
        // Iterators are seldom kept, and loops are faster with their lists.
        for index in (Table::FLOATS..=table.lists()).chain([table.dicts(), table.keys()]) {
            let list = owner + table.list(index);
            // SAFETY: this is what Python does when the owner ends. An entry's first word leads to the next.
            unsafe {
                let mut next: u64 = read(list);
                write(list, 0u64);
                write(list + Table::COUNT, OFF);
                while next != 0 {
                    let entry = next;
                    next = read(entry);
                    let free = match index {
                        _ if index == table.keys() => self.python.free_keys,
                        _ => read(self.python.type_of(entry) + self.python.header + TP_FREE),
                    };
                    free(entry);
                }
            }
        }
    }
}
