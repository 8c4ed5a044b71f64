//! The functions of CPython that the work on free lists calls, and the builds that it knows.

use core::ffi::{CStr, c_char};

use crate::{
    linker::{self, Object},
    python::Api,
};

/// The address of a `PyObject`, or 0.
pub type PyObject = u64;

/// In a `PyThreadState`.
const INTERPRETER: u64 = 16;

/// In a type and in a dict, behind the header that all objects have.
pub const TP_BASICSIZE: u64 = 16;
pub const TP_DEALLOC: u64 = 32;
pub const TP_FREE: u64 = 304;
pub const MA_KEYS: u64 = 16;

const VERSIONS: [(&[u8], u8); 7] = [
    (b"3.9.", 9),
    (b"3.10.", 10),
    (b"3.11.", 11),
    (b"3.12.", 12),
    (b"3.13.", 13),
    (b"3.14.", 14),
    (b"3.15.", 15),
];

/// Only debug builds have these. They assert what the lists hold, or give objects a longer header.
const DEBUG_SYMBOLS: [&CStr; 2] = [c"_Py_NegativeRefcount", c"PyModule_Create2TraceRefs"];

pub struct CPython {
    pub api: Api,
    pub object: Object,
    pub minor: u8,
    /// The size of a `PyObject`, which ends with its type.
    pub header: u64,
    pub is_free_threaded: bool,
    /// Before 3.12, that of whichever thread has the GIL.
    pub current_thread: extern "C" fn() -> u64,
    pub new_dict: extern "C" fn() -> PyObject,
    pub new_float: extern "C" fn(f64) -> PyObject,
    pub new_list: extern "C" fn(isize) -> PyObject,
    pub new_string: extern "C" fn(*const c_char) -> PyObject,
    pub new_tuple: extern "C" fn(isize) -> PyObject,
    pub set_item: extern "C" fn(PyObject, PyObject, PyObject) -> i32,
    pub clear_dict: extern "C" fn(PyObject),
    /// `Py_XDECREF`.
    pub release: extern "C" fn(PyObject),
    pub free_keys: extern "C" fn(u64),
    pub clear_error: extern "C" fn(),
}

impl CPython {
    /// `None` for a version or a build whose free lists are left alone.
    pub fn find(api: Api) -> Option<Self> {
        let object = api.object()?;
        DEBUG_SYMBOLS.iter().all(|name| object.symbol(name).is_none()).then_some(())?;
        let is_free_threaded = object.symbol(c"_Py_DecRefShared").is_some();
        // SAFETY: these are the functions' types, and the version is a C string.
        unsafe {
            let version = function::<extern "C" fn() -> *const c_char>(object, c"Py_GetVersion")?();
            let (_, minor) = VERSIONS.into_iter().find(|(start, _)| linker::starts_with(version, start))?;
            (!is_free_threaded || minor >= 14).then_some(())?;
            Some(Self {
                api,
                object,
                minor,
                header: if is_free_threaded { 32 } else { 16 },
                is_free_threaded,
                current_thread: function(object, c"PyThreadState_GetUnchecked")
                    .or_else(|| function(object, c"_PyThreadState_UncheckedGet"))?,
                new_dict: function(object, c"PyDict_New")?,
                new_float: function(object, c"PyFloat_FromDouble")?,
                new_list: function(object, c"PyList_New")?,
                new_string: function(object, c"PyUnicode_FromString")?,
                new_tuple: function(object, c"PyTuple_New")?,
                set_item: function(object, c"PyDict_SetItem")?,
                clear_dict: function(object, c"PyDict_Clear")?,
                release: function(object, c"Py_DecRef")?,
                free_keys: function(object, if minor >= 13 { c"PyMem_Free" } else { c"PyObject_Free" })?,
                clear_error: function(object, c"PyErr_Clear")?,
            })
        }
    }

    /// The address of what holds the free lists of a thread. In 3.9 they are statics, and this is 0.
    ///
    /// # Safety
    ///
    /// `thread` must be the running thread's state.
    pub unsafe fn owner(&self, thread: u64) -> u64 {
        match self.minor {
            9 => 0,
            _ if self.is_free_threaded => thread,
            // SAFETY: the field is there in each of these versions.
            _ => unsafe { read(thread + INTERPRETER) },
        }
    }

    /// # Safety
    ///
    /// The object must be alive, or on a free list of 3.14 or later.
    pub unsafe fn type_of(&self, object: PyObject) -> PyObject {
        // SAFETY: the caller's promise.
        unsafe { read(object + self.header - 8) }
    }
}

/// # Safety
///
/// `F` must be the type of a pointer to that function.
pub unsafe fn function<F>(object: Object, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise.
    object.symbol(name).map(|address| unsafe { core::mem::transmute_copy(&address) })
}

/// # Safety
///
/// A `T` must be readable there.
#[inline(always)]
pub unsafe fn read<T>(address: u64) -> T {
    // SAFETY: the caller's promise.
    unsafe { (address as *const T).read_volatile() }
}

/// # Safety
///
/// A `T` must be there, which the running thread may change.
#[inline(always)]
pub unsafe fn write<T>(address: u64, value: T) {
    // SAFETY: the caller's promise.
    unsafe { (address as *mut T).write_volatile(value) }
}
