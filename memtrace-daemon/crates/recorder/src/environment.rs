//! Reading the recorder's variable, and keeping `LD_PRELOAD` true for the next program.

use core::ffi::{CStr, c_char};

use memtrace_common::recorder::{FILE_NAME, VARIABLE};
use rustix::fs::{CWD, Mode, OFlags, openat};

use crate::{arch::PLATFORM, imports, linker::starts_with, sandbox};

/// A list of variables, which ends with a null pointer.
#[derive(Clone, Copy)]
pub struct Environment(pub *const *mut c_char);

/// What the daemon has put in [`VARIABLE`].
pub struct Settings {
    /// How many seccomp filters the command was started with.
    pub filters: u32,
    pub objects: bool,
    pub socket: &'static [u8],
}

impl Environment {
    /// `None` until libc has set it up.
    pub fn own() -> Option<Self> {
        // SAFETY: it is libc's variable, or null.
        unsafe { imports::__environ.as_ref() }.copied().filter(|list| !list.is_null()).map(Self)
    }

    fn value(self, name: &[u8]) -> Option<*mut c_char> {
        (!self.0.is_null()).then_some(())?;
        // SAFETY: the list and each of its strings end with a null.
        unsafe {
            let mut entries = (0..).map(|index| *self.0.add(index)).take_while(|entry| !entry.is_null());
            let entry = entries
                .find(|&entry| starts_with(entry, name) && *entry.add(name.len()).cast::<u8>() == b'=')?;
            Some(entry.add(name.len() + 1))
        }
    }

    pub fn settings(self) -> Option<Settings> {
        // SAFETY: the string ends with a NUL.
        let value = unsafe { CStr::from_ptr(self.value(VARIABLE.as_bytes())?) };
        let mut fields = value.to_bytes().splitn(3, |&byte| byte == b':');
        Some(Settings {
            filters: sandbox::number(fields.next()?)?,
            objects: fields.next()? == b"1",
            socket: fields.next()?,
        })
    }

    /// Takes the library out of `LD_PRELOAD` if the next program couldn't open it, as in another mount namespace, where the
    /// dynamic linker would print an error. The same goes under a new seccomp filter, which loading it could trip.
    ///
    /// It changes the string in place, since a vfork child can't allocate. That was made at run time, so it is writable.
    pub fn drop_unreachable_recorder(self) {
        let Some(value) = self.value(b"LD_PRELOAD") else { return };
        // SAFETY: the string ends with a NUL.
        let libraries = unsafe { CStr::from_ptr(value) }.to_bytes();
        let mut entries = libraries.split(|byte| b": ".contains(byte));
        let Some(entry) = entries.find(|entry| entry.ends_with(FILE_NAME.as_bytes())) else { return };
        let is_sandboxed =
            self.settings().is_some_and(|settings| !sandbox::allows_connecting(settings.filters));
        if is_sandboxed || can_open(entry) == Some(false) {
            // SAFETY: it lies inside the string. Empty entries are passed over, and two threads can do this at once.
            unsafe { value.add(entry.as_ptr().addr() - value.addr()).write_bytes(b':', entry.len()) };
        }
    }
}

/// `None` if the path is too long to be one that the daemon has made.
fn can_open(entry: &[u8]) -> Option<bool> {
    let mut path = [0; 256];
    let mut len = 0;
    for name in entry.split_inclusive(|&byte| byte == b'/') {
        for part in if name == b"$PLATFORM/" { [PLATFORM, b"/"] } else { [name, b""] } {
            path.get_mut(len..len + part.len())?.copy_from_slice(part);
            len += part.len();
        }
    }
    let path = CStr::from_bytes_until_nul(&path).ok()?;
    Some(openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).is_ok())
}
