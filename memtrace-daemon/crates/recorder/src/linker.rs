//! Finding loaded libraries and their symbols. `dlsym` won't do: it can call malloc, and changes what `dlerror` says.

use core::{
    ffi::{CStr, c_char},
    iter,
    mem::MaybeUninit,
    ops::Range,
};

use libc::Elf64_Sym;

use crate::imports::{self, FoundObject, LinkMap};

const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_VERSYM: u64 = 0x6fff_fff0;

const STT_GNU_IFUNC: u8 = 10;

/// In a symbol's version: it is not the default one.
const HIDDEN: u16 = 0x8000;

/// The program, or one of its libraries.
#[derive(Clone, Copy)]
pub struct Object(&'static LinkMap);

/// What holds an address, if anything does. This takes no lock.
pub fn find(address: u64) -> Option<FoundObject> {
    let mut found = MaybeUninit::uninit();
    // SAFETY: it fills in the result when it returns 0.
    unsafe { (imports::_dl_find_object?(address, found.as_mut_ptr()) == 0).then(|| found.assume_init()) }
}

/// In the order in which the dynamic linker searches those that the program started with. They are never unloaded, so a
/// search that ends among them is safe at any time.
pub fn objects() -> impl Iterator<Item = Object> {
    // SAFETY: the pointers are the dynamic linker's, or null.
    unsafe {
        let first = imports::_r_debug.as_ref().and_then(|list| list.first.as_ref());
        iter::successors(first, |map| map.next.as_ref()).map(Object)
    }
}

/// The definition that a call would reach if this library were not there, and its object.
pub fn next(name: &CStr) -> Option<(u64, Object)> {
    let mut later = objects().skip_while(|object| !object.is_ours()).skip(1);
    later.find_map(|object| Some((object.symbol(name)?, object)))
}

impl Object {
    pub fn at(address: u64) -> Option<Self> {
        // SAFETY: the pointer is the dynamic linker's.
        unsafe { find(address)?.link_map.as_ref() }.map(Self)
    }

    /// The dynamic linker frees this address when it unloads the object.
    pub fn id(self) -> u64 {
        core::ptr::from_ref(self.0) as u64
    }

    pub fn is_ours(self) -> bool {
        unsafe extern "C" {
            static _DYNAMIC: [u64; 2];
        }
        self.0.dynamic == &raw const _DYNAMIC
    }

    pub fn path(self) -> &'static CStr {
        // SAFETY: every object has a name.
        unsafe { CStr::from_ptr(self.0.name) }
    }

    /// What is added to the addresses in its file.
    pub fn base(self) -> u64 {
        self.0.base
    }

    pub fn addresses(self) -> Option<Range<u64>> {
        find(self.0.dynamic as u64).map(|found| found.start..found.end)
    }

    fn table<T>(self, wanted: u64) -> Option<*const T> {
        (!self.0.dynamic.is_null()).then_some(())?;
        // SAFETY: the dynamic section ends with a tag of 0.
        let entries = (0..).map(|index| unsafe { *self.0.dynamic.add(index) });
        let [_, address] = entries.take_while(|[tag, _]| *tag != 0).find(|[tag, _]| *tag == wanted)?;
        // The dynamic linker adds the base only where the section is writable, which the vDSO's is not.
        Some(if address < self.0.base { self.0.base.wrapping_add(address) } else { address } as *const T)
    }

    /// The address of a symbol that it defines: of its default version, if it has one. glibc's libc_malloc_debug.so has none.
    pub fn symbol(self, name: &CStr) -> Option<u64> {
        self.symbol_without(name, HIDDEN).or_else(|| self.symbol_without(name, 0))
    }

    fn symbol_without(self, name: &CStr, version_bits: u16) -> Option<u64> {
        let symbols = self.table::<Elf64_Sym>(DT_SYMTAB)?;
        let names = self.table::<c_char>(DT_STRTAB)?;
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the tables are those that the dynamic linker searches in the same way.
        unsafe {
            let is_wanted = |&index: &usize| {
                let symbol = &*symbols.add(index);
                symbol.st_shndx != 0
                    && versions.is_none_or(|versions| *versions.add(index) & version_bits == 0)
                    && starts_with(names.add(symbol.st_name as usize), name.to_bytes_with_nul())
            };
            let index = match self.table(DT_GNU_HASH) {
                Some(table) => gnu_chain(table, name).find(is_wanted)?,
                // The old table's second word is the number of symbols.
                None => (0..*self.table::<u32>(DT_HASH)?.add(1) as usize).find(is_wanted)?,
            };
            let symbol = &*symbols.add(index);
            let address = self.0.base.wrapping_add(symbol.st_value);
            Some(match symbol.st_info & 15 {
                // On aarch64 it takes the processor's features, and chooses the plain version if there are none.
                STT_GNU_IFUNC => core::mem::transmute::<u64, extern "C" fn(u64, u64) -> u64>(address)(0, 0),
                _ => address,
            })
        }
    }
}

/// # Safety
///
/// `text` must end with a NUL, and `start` may have one only at its end.
pub unsafe fn starts_with(text: *const c_char, start: &[u8]) -> bool {
    // SAFETY: this stops at the first difference.
    start.iter().enumerate().all(|(index, &byte)| unsafe { *text.add(index).cast::<u8>() } == byte)
}

/// The indexes of the symbols whose names fall into the same bucket of a `.gnu.hash` as `name`.
unsafe fn gnu_chain(table: *const u32, name: &CStr) -> impl Iterator<Item = usize> {
    let hash =
        name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
    // SAFETY: the header is followed by a filter, the buckets, and a word for each symbol from the first hashed one.
    unsafe {
        let [bucket_count, first_hashed, filter_words] = [0, 1, 2].map(|index| *table.add(index) as usize);
        let buckets = table.add(4 + 2 * filter_words);
        let first = (hash as usize).checked_rem(bucket_count).map(|bucket| *buckets.add(bucket) as usize);
        let is_last = move |index: usize| *buckets.add(bucket_count + index - first_hashed) & 1 != 0;
        iter::successors(first.filter(|&index| index != 0), move |&index| {
            (!is_last(index)).then_some(index + 1)
        })
    }
}
