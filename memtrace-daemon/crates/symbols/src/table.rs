//! A table of symbols, searched by address.

use std::{cmp::Reverse, ffi::CStr};

use object::{
    LittleEndian as LE, ReadRef, SectionIndex,
    elf::{
        DT_GNU_HASH, DT_HASH, DT_STRTAB, DT_SYMTAB, FileHeader64, SHF_EXECINSTR, SHT_DYNSYM, SHT_SYMTAB,
        STB_LOCAL, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, Sym64,
    },
    read::elf::{Dyn, GnuHashTable, HashTable, ProgramHeader, SectionHeader, Sym},
};

use crate::elf::{Elf, MAX_TABLE_LEN};

/// How many aliases, and symbols inside a function, are looked past.
const MAX_NEIGHBOURS: usize = 32;

/// Names of C++ templates can run to megabytes.
const MAX_NAME: usize = 4 << 20;

/// The symbols of a file's code.
#[derive(Default)]
pub struct SymbolTable<'a> {
    /// In order of address.
    symbols: Vec<&'a Sym64<LE>>,
    names: &'a [u8],
    /// `None` if symbols are left out, so that one with no size says nothing of the code behind it.
    whole: Option<Elf<'a>>,
}

impl<'a> SymbolTable<'a> {
    /// `.symtab`.
    pub fn full(elf: &Elf<'a>) -> Option<Self> {
        let table = Self::of_section(elf, SHT_SYMTAB)?;
        // `strip -x` leaves only the global ones.
        let has_locals = table.symbols.iter().any(|it| it.st_bind() == STB_LOCAL);
        Some(Self { whole: has_locals.then_some(*elf), ..table })
    }

    /// `.dynsym`, also in a file that has lost its section headers.
    pub fn exported(elf: &Elf<'a>) -> Option<Self> {
        Self::of_section(elf, SHT_DYNSYM).or_else(|| Self::of_dynamic_segment(elf))
    }

    fn of_section(elf: &Elf<'a>, kind: u32) -> Option<Self> {
        let section = elf.sections.iter().find(|it| it.sh_type(LE) == kind)?;
        let names = elf.sections.section(section.link(LE)).ok()?.data(LE, elf.bytes).ok()?;
        Self::new(elf, section.data_as_array(LE, elf.bytes).ok()?, names)
    }

    fn of_dynamic_segment(elf: &Elf<'a>) -> Option<Self> {
        let entries = elf.segments.iter().find_map(|it| it.dynamic(LE, elf.bytes).ok()?)?;
        let table = |tag| elf.loaded_at(entries.iter().take(1024).find(|it| it.d_tag(LE) == tag)?.d_val(LE));
        let by_hash =
            || Some(HashTable::<FileHeader64<LE>>::parse(LE, table(DT_HASH)?).ok()?.symbol_table_length());
        let by_gnu_hash = || {
            let bytes = table(DT_GNU_HASH)?;
            let bounded = &bytes[..bytes.len().min(MAX_TABLE_LEN as usize)];
            GnuHashTable::<FileHeader64<LE>>::parse(LE, bounded).ok()?.symbol_table_length(LE)
        };
        let count = by_hash().or_else(by_gnu_hash)?;
        Self::new(elf, table(DT_SYMTAB)?.read_slice_at(0, count as usize).ok()?, table(DT_STRTAB)?)
    }

    fn new(elf: &Elf<'a>, all: &'a [Sym64<LE>], names: &'a [u8]) -> Option<Self> {
        (size_of_val(all) as u64 <= MAX_TABLE_LEN).then_some(())?;
        let is_code = |symbol: &&Sym64<LE>| match symbol.st_type() {
            STT_FUNC | STT_GNU_IFUNC => !symbol.is_undefined(LE),
            // Assembly often leaves the type out. aarch64's `$x` and `$d` only mark where code and data begin.
            STT_NOTYPE => {
                names.get(symbol.st_name(LE) as usize) != Some(&b'$')
                    && end_of_code_around(elf, symbol).is_some()
            }
            _ => false,
        };
        let mut symbols = Vec::from_iter(all.iter().filter(|it| it.st_name(LE) != 0).filter(is_code));
        symbols.sort_unstable_by_key(|it| it.st_value(LE));
        Some(Self { symbols, names, whole: None })
    }

    /// The symbols that start at `address` or before, the nearest first.
    fn up_to(&self, address: u64) -> impl Iterator<Item = &'a Sym64<LE>> {
        let count = self.symbols.partition_point(|it| it.st_value(LE) <= address);
        self.symbols[..count].iter().rev().take(MAX_NEIGHBOURS).copied()
    }

    /// Without the version, as in `memcpy@GLIBC_2.2.5`.
    fn name(&self, symbol: &Sym64<LE>) -> Option<&'a [u8]> {
        let rest = self.names.get(symbol.st_name(LE) as usize..)?;
        let name = CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_NAME)]).ok()?.to_bytes();
        name.split(|&byte| byte == b'@').next().filter(|name| !name.is_empty())
    }

    /// The innermost, and of its aliases the one that callers most likely use.
    fn best(&self, symbols: impl Iterator<Item = &'a Sym64<LE>>) -> Option<&'a [u8]> {
        let ranked = symbols.filter_map(|symbol| {
            let name = self.name(symbol)?;
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            Some((Reverse(symbol.st_value(LE)), symbol.st_bind() == STB_LOCAL, underscores, name.len(), name))
        });
        ranked.min().map(|(.., name)| name)
    }

    /// The name of the function that holds `address`.
    pub fn find(&self, address: u64) -> Option<&'a [u8]> {
        self.best(self.up_to(address).filter(|it| address - it.st_value(LE) < it.st_size(LE)))
    }

    /// The same for a symbol with no size, which reaches to the next one or to the end of its section.
    pub fn find_label(&self, address: u64) -> Option<&'a [u8]> {
        let elf = self.whole.as_ref()?;
        let start = self.up_to(address).next()?.st_value(LE);
        let nearest = || self.up_to(address).take_while(move |it| it.st_value(LE) == start);
        nearest().all(|it| it.st_size(LE) == 0).then_some(())?;
        self.best(nearest().filter(|it| end_of_code_around(elf, it).is_some_and(|end| address < end)))
    }
}

/// The end of a symbol's section, if that holds code.
fn end_of_code_around(elf: &Elf, symbol: &Sym64<LE>) -> Option<u64> {
    let section = elf.sections.section(SectionIndex(symbol.st_shndx(LE).into())).ok()?;
    let is_code = section.sh_flags(LE) & u64::from(SHF_EXECINSTR) != 0;
    section.sh_addr(LE).checked_add(section.sh_size(LE)).filter(|_| is_code)
}
