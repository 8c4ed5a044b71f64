//! Keeping objects off their free lists before 3.14, where those can't be turned off.
//!
//! A destructor keeps an object only if its type is exactly its own. So a dead object is given a copy of its type, a twin,
//! on its way there. The twin names the real destructor, without which Python would not guard against deep recursion.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use super::cpython::{CPython, PyObject, TP_DEALLOC, TP_FREE, read, write};

/// With the GIL, which all of these builds have.
const HEADER: u64 = 16;
const OB_TYPE: u64 = 8;
const OB_SIZE: u64 = 16;

/// The first byte of `ma_version_tag`, which from 3.12 has a bit for each watcher of the dict.
const WATCHERS: u64 = 24;

/// Of a `PyTypeObject`, as far as all versions have it. The twin has room for the fields of later ones, which stay 0.
const TYPE_WORDS: usize = 51;

const DICT: usize = 0;
const LIST: usize = 1;
const TUPLE: usize = 2;
const FLOAT: usize = 3;

type Destructor = extern "C" fn(PyObject);

struct Kind {
    original: AtomicU64,
    twin: [AtomicU64; 64],
}

static KINDS: [Kind; 4] =
    [const { Kind { original: AtomicU64::new(0), twin: [const { AtomicU64::new(0) }; _] } }; _];

/// The bits at [`WATCHERS`] that stand for watchers.
static WATCHER_BITS: AtomicU64 = AtomicU64::new(0);

impl Kind {
    fn slot(&self, offset: u64) -> &AtomicU64 {
        &self.twin[(HEADER + offset) as usize / 8]
    }

    #[inline(always)]
    fn call(&self, offset: u64, object: PyObject) {
        // SAFETY: both slots that are used hold such a function.
        unsafe { core::mem::transmute::<u64, Destructor>(self.slot(offset).load(Relaxed))(object) }
    }
}

pub fn install(python: &CPython) {
    WATCHER_BITS.store(if python.minor >= 12 { 0xff } else { 0 }, Relaxed);
    // The types' symbols won't do: a program that embeds Python can have its own copies of them.
    replace::<DICT>(python, (python.new_dict)());
    replace::<LIST>(python, (python.new_list)(0));
    replace::<TUPLE>(python, (python.new_tuple)(0));
    // Later versions put floats on their list without asking the type.
    if python.minor <= 10 {
        replace::<FLOAT>(python, (python.new_float)(0.0));
    }
}

/// Replaces the destructor of the example's type, and releases the example.
fn replace<const KIND: usize>(python: &CPython, example: PyObject) {
    if example == 0 {
        return (python.clear_error)();
    }
    let kind = &KINDS[KIND];
    // SAFETY: the example is alive, and its type is a static that Python itself writes to.
    unsafe {
        let original = python.type_of(example);
        for (index, word) in kind.twin[..TYPE_WORDS].iter().enumerate() {
            word.store(read(original + 8 * index as u64), Relaxed);
        }
        if KIND == DICT {
            kind.slot(TP_FREE).store(free_dict as Destructor as usize as u64, Relaxed);
        }
        kind.original.store(original, Release);
        write::<Destructor>(original + HEADER + TP_DEALLOC, destroy::<KIND>);
    }
    (python.release)(example);
}

/// It ends with a jump, so it takes no stack, and is in no stack that is recorded.
extern "C" fn destroy<const KIND: usize>(object: PyObject) {
    let kind = &KINDS[KIND];
    // SAFETY: nothing refers to the object any more, and it is of this kind.
    unsafe {
        let its_type: PyObject = read(object + OB_TYPE);
        if its_type == kind.original.load(Acquire) {
            // A watcher is shown the dict, and may keep it. The empty tuple outlives its destructor.
            let may_survive = match KIND {
                DICT => read::<u64>(object + WATCHERS) & WATCHER_BITS.load(Relaxed) != 0,
                TUPLE => read::<u64>(object + OB_SIZE) == 0,
                _ => false,
            };
            if !may_survive {
                write(object + OB_TYPE, kind.twin.as_ptr());
            }
        } else if read::<u64>(its_type + HEADER + TP_DEALLOC) == destroy::<KIND> as Destructor as usize as u64
        {
            // An extension's subtype has inherited this function, and needs the guard against recursion too.
            write(its_type + HEADER + TP_DEALLOC, kind.slot(TP_DEALLOC).load(Relaxed));
        }
    }
    kind.call(TP_DEALLOC, object);
}

/// The dict's keys have just gone to their own list.
extern "C" fn free_dict(dict: PyObject) {
    if let Some(found) = super::found() {
        found.tend();
    }
    // SAFETY: it is the `tp_free` of dicts.
    unsafe { read::<Destructor>(KINDS[DICT].original.load(Relaxed) + HEADER + TP_FREE)(dict) }
}
