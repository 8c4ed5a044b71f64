//! Finding the free lists by experiment, since no symbol leads to them and their places change with each release.
//!
//! More objects are made than a list can hold, which empties it. Then some are released, and the list is where their
//! addresses and their number turn up. This makes objects, so it must run where a collection may.

use core::ops::Range;

use libc::{Elf64_Ehdr, Elf64_Phdr, PF_W, PT_LOAD};

use super::cpython::{self, CPython, MA_KEYS, PyObject, TP_BASICSIZE, read};
use crate::objects::{Allocator, DOMAINS, MALLOC, OBJECTS, for_objects};

/// More than the lists of floats and of keys can hold.
const MADE: usize = 104;

/// How many are released before the search. Few other numbers in the interpreter are this one.
const RELEASED: usize = 53;

/// What has been found. But for the allocator, a place is an offset from [`CPython::owner`].
#[derive(Default)]
pub struct Places {
    /// Before 3.14.
    pub keys: Option<Keys>,
    /// From 3.11 to 3.13.
    pub float_count: Option<u64>,
    /// From 3.14.
    pub table: Option<Table>,
    /// The address of the pointer that `PyObject_Malloc` calls.
    pub first_allocator: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Keys {
    pub array: u64,
    pub count: u64,
}

/// `struct _Py_freelists`, in which each list is its first entry and a count.
#[derive(Clone, Copy)]
pub struct Table {
    start: u64,
    /// How many lists come before that of lists: floats, from 3.15 complex numbers, ints, and twenty sizes of tuples.
    before_lists: u64,
}

impl Table {
    pub const COUNT: u64 = 8;

    /// An index, as the next three are.
    pub const FLOATS: u64 = 0;

    pub fn lists(self) -> u64 {
        self.before_lists
    }

    pub fn dicts(self) -> u64 {
        self.before_lists + 3
    }

    pub fn keys(self) -> u64 {
        self.before_lists + 4
    }

    pub fn list(self, index: u64) -> u64 {
        self.start + 16 * index
    }
}

pub fn our_malloc() -> u64 {
    for_objects::HOOKS[0] as usize as u64
}

pub fn run(python: &CPython) -> Places {
    // SAFETY: a pending call has a thread state.
    let owner = unsafe { python.owner((python.current_thread)()) };
    let survey = Survey { python, owner };
    let mut places = Places { first_allocator: survey.first_allocator(), ..Places::default() };
    if python.minor >= 14 {
        places.table = survey.table();
    } else {
        places.keys = survey.with_keys(|dicts, keys| survey.array_of_keys(dicts, keys));
    }
    if (11..=13).contains(&python.minor) {
        places.float_count = survey.float_count();
    }
    places
}

struct Survey<'a> {
    python: &'a CPython,
    owner: u64,
}

impl Survey<'_> {
    /// The interpreter's segments that can be written.
    fn statics(&self) -> impl Iterator<Item = Range<u64>> {
        let base = self.python.object.base();
        // SAFETY: an object's first page is mapped. If it starts with the file's header, the segments' headers follow.
        let segments = self.python.object.addresses().and_then(|Range { start, .. }| unsafe {
            let header = &*(start as *const Elf64_Ehdr);
            let end =
                header.e_phoff.saturating_add(u64::from(header.e_phnum) * size_of::<Elf64_Phdr>() as u64);
            (header.e_ident.starts_with(b"\x7fELF") && end <= memtrace_common::PAGE_SIZE as u64).then(|| {
                core::slice::from_raw_parts(
                    (start + header.e_phoff) as *const Elf64_Phdr,
                    header.e_phnum.into(),
                )
            })
        });
        let writable =
            segments.into_iter().flatten().filter(|it| it.p_type == PT_LOAD && it.p_flags & PF_W != 0);
        writable.map(move |it| base + it.p_vaddr..base + it.p_vaddr + it.p_memsz)
    }

    /// The memory in which the lists must be: less than the whole of their owner.
    fn haystack(&self) -> impl Iterator<Item = Range<u64>> {
        let len = match self.python.minor {
            9 => 0,
            12 => 300_000,
            _ if self.python.is_free_threaded => 15_400,
            _ => 64_000,
        };
        self.statics().filter(move |_| len == 0).chain(core::iter::once(self.owner..self.owner + len))
    }

    /// Makes objects, and gives them to an experiment, which may take some.
    fn with<T>(
        &self,
        make: impl Fn() -> PyObject,
        experiment: impl FnOnce(&mut [PyObject; MADE]) -> Option<T>,
    ) -> Option<T> {
        let mut objects = [0; MADE];
        let are_made = objects.iter_mut().all(|object| {
            *object = make();
            *object != 0
        });
        let result = if are_made { experiment(&mut objects) } else { None };
        objects.into_iter().for_each(|object| (self.python.release)(object));
        if result.is_none() {
            // Memory may have run out.
            (self.python.clear_error)();
        }
        result
    }

    /// The same for dicts of one item, with the addresses of their keys. Clearing a dict releases those.
    fn with_keys<T>(
        &self,
        experiment: impl FnOnce(&[PyObject; MADE], [u64; MADE]) -> Option<T>,
    ) -> Option<T> {
        let python = self.python;
        let name = (python.new_string)(c"key".as_ptr());
        let result = self.with(
            || (python.new_dict)(),
            |dicts| {
                // SAFETY: the dicts are alive, and have the size of the structure that is expected.
                unsafe {
                    let size: u64 = read(python.type_of(dicts[0]) + python.header + TP_BASICSIZE);
                    (name != 0 && size == python.header + 32).then_some(())?;
                    dicts.iter().all(|&dict| (python.set_item)(dict, name, name) == 0).then_some(())?;
                    experiment(dicts, dicts.map(|dict| read(dict + python.header + MA_KEYS)))
                }
            },
        );
        (python.release)(name);
        result
    }

    fn array_of_keys(&self, dicts: &[PyObject; MADE], keys: [u64; MADE]) -> Option<Keys> {
        dicts[..RELEASED].iter().for_each(|&dict| (self.python.clear_dict)(dict));
        let array = only(search(self.haystack(), *keys.first_chunk::<RELEASED>()?))?;
        let mut counts = [None; 256];
        counts
            .iter_mut()
            .zip(search(self.haystack(), RELEASED as i32))
            .for_each(|(count, at)| *count = Some(at));
        for (index, &dict) in dicts.iter().enumerate().skip(RELEASED).take(3) {
            (self.python.clear_dict)(dict);
            // SAFETY: the search has read these places.
            counts = counts.map(|count| count.filter(|&at| unsafe { read::<i32>(at) } == index as i32 + 1));
        }
        Some(Keys { array: array - self.owner, count: only(counts.into_iter().flatten())? - self.owner })
    }

    /// The offset of the list of floats, whose two words `layout` makes from its first entry and its count.
    fn floats(&self, layout: impl Fn(u64, u64) -> [u64; 2]) -> Option<u64> {
        let release = |floats: &mut [PyObject]| {
            let last = *floats.last()?;
            floats.iter_mut().for_each(|float| (self.python.release)(core::mem::take(float)));
            Some(last)
        };
        self.with(
            || (self.python.new_float)(0.5),
            |floats| {
                let first = release(&mut floats[..RELEASED])?;
                let list = only(search(self.haystack(), layout(first, RELEASED as u64)))?;
                let first = release(&mut floats[RELEASED..=RELEASED])?;
                // SAFETY: the search has read this place.
                (unsafe { read::<[u64; 2]>(list) } == layout(first, RELEASED as u64 + 1))
                    .then_some(list - self.owner)
            },
        )
    }

    /// The count is an int, and the padding behind it is 0.
    fn float_count(&self) -> Option<u64> {
        self.floats(|first, count| [count, first])
    }

    /// The first and the last of the lists that are used must both be where they are expected.
    fn table(&self) -> Option<Table> {
        let table = Table {
            start: self.floats(|first, count| [first, count])?,
            before_lists: if self.python.minor == 14 { 22 } else { 23 },
        };
        self.with_keys(|dicts, keys| {
            dicts[..RELEASED].iter().for_each(|&dict| (self.python.clear_dict)(dict));
            let list = only(search(self.haystack(), [keys[RELEASED - 1], RELEASED as u64]))?;
            (list == self.owner + table.list(table.keys())).then_some(table)
        })
    }

    /// `PyMem_GetAllocator` takes a lock, so the allocator itself can't ask it.
    fn first_allocator(&self) -> Option<u64> {
        let mut allocator = [0; 5];
        // SAFETY: it is that function's type.
        let get: extern "C" fn(u32, &mut Allocator) =
            unsafe { cpython::function(self.python.object, c"PyMem_GetAllocator")? };
        get(DOMAINS[OBJECTS], &mut allocator);
        Some(only(search(self.statics(), allocator))? + 8 * MALLOC as u64)
    }
}

/// The addresses at which a value is.
fn search<T: Copy + PartialEq>(
    ranges: impl Iterator<Item = Range<u64>>,
    value: T,
) -> impl Iterator<Item = u64> {
    let places = |range: Range<u64>| {
        let first = range.start.next_multiple_of(align_of::<T>() as u64);
        (first..(range.end + 1).saturating_sub(size_of::<T>() as u64)).step_by(align_of::<T>())
    };
    // SAFETY: the ranges are mapped, and `T` is made of integers.
    ranges.flat_map(places).filter(move |&at| unsafe { *(at as *const T) == value })
}

fn only(mut places: impl Iterator<Item = u64>) -> Option<u64> {
    places.next().filter(|_| places.next().is_none())
}
