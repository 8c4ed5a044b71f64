//! Looking up symbols by name.

use std::{
    borrow::Cow,
    ffi::CStr,
    fs::File,
    ops::{ControlFlow, Range},
};

use hashbrown::HashMap;
use object::{
    LittleEndian, SectionIndex, U32,
    elf::{STT_FUNC, Sym64},
    read::elf::{SectionHeader, Sym},
};

use super::{Elf, MAX_TABLE_LEN, PIECE_LEN, scan};

/// No allocator's function has a longer name.
const MAX_NAME: usize = 1024;

/// One of a file's symbol tables.
pub struct Symbols<'a> {
    symbols: Cow<'a, [Sym64<LittleEndian>]>,
    names: Cow<'a, [u8]>,
}

impl<'a> Symbols<'a> {
    pub fn exported(elf: &Elf<'a, '_>) -> Self {
        Self::new(
            elf,
            elf.elf_dynamic_symbol_table().symbols(),
            elf.elf_dynamic_symbol_table().string_section(),
        )
    }

    /// Empty if the file is stripped.
    pub fn all(elf: &Elf<'a, '_>) -> Self {
        Self::new(elf, elf.elf_symbol_table().symbols(), elf.elf_symbol_table().string_section())
    }

    fn new(elf: &Elf<'a, '_>, symbols: &'a [Sym64<LittleEndian>], names: SectionIndex) -> Self {
        // One read for all the names, not one for each.
        let names =
            elf.elf_section_table().section(names).and_then(|section| section.data(elf.endian(), elf.data()));
        Self { symbols: symbols.into(), names: names.unwrap_or_default().into() }
    }

    /// The exported symbols, and those of the full table, whose names begin in a way that is `wanted`. The tables can have any size,
    /// since their names are read a piece at a time. `None` if they can't be read.
    pub fn select(elf: &Elf, file: &File, wanted: impl Fn(&[u8]) -> bool) -> Option<[Self; 2]> {
        let [exported, all] = [elf.elf_dynamic_symbol_table(), elf.elf_symbol_table()].map(|table| {
            let mut chosen = Self { symbols: Cow::default(), names: Cow::default() };
            if table.is_empty() {
                return Some(chosen);
            }
            let (start, len) =
                elf.elf_section_table().section(table.string_section()).ok()?.file_range(LittleEndian)?;
            // A name's offset has 32 bits.
            let names = start..start.checked_add(len.min(1 << 32))?;
            let is_read = scan(file, names, MAX_NAME as u64, |offset, piece| {
                chosen.copy_from(table.symbols(), offset - start, piece, &wanted);
                if chosen.names.len() as u64 > MAX_TABLE_LEN {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            });
            (is_read && chosen.names.len() as u64 <= MAX_TABLE_LEN).then_some(chosen)
        });
        Some([exported?, all?])
    }

    /// Takes the defined symbols whose names are `wanted`, and start in the `piece` at `offset` in their table of names.
    fn copy_from(
        &mut self,
        symbols: &[Sym64<LittleEndian>],
        offset: u64,
        piece: &[u8],
        wanted: impl Fn(&[u8]) -> bool,
    ) {
        for symbol in symbols {
            let start = u64::from(symbol.st_name(LittleEndian)).wrapping_sub(offset);
            if start >= PIECE_LEN
                || symbol.is_undefined(LittleEndian)
                || self.names.len() as u64 > MAX_TABLE_LEN
            {
                continue;
            }
            let Some(rest) = piece.get(start as usize..).filter(|rest| wanted(rest)) else { continue };
            if let Some(len) = memchr::memchr(0, &rest[..rest.len().min(MAX_NAME)]) {
                let st_name = U32::new(LittleEndian, self.names.len() as u32);
                self.symbols.to_mut().push(Sym64 { st_name, ..*symbol });
                self.names.to_mut().extend(&rest[..=len]);
            }
        }
    }

    /// How many [`Self::all`] would have.
    pub fn count(elf: &Elf) -> usize {
        elf.elf_symbol_table().len()
    }

    fn name(&self, symbol: &Sym64<LittleEndian>) -> Option<&[u8]> {
        let name = self.names.get(symbol.st_name(LittleEndian) as usize..)?;
        Some(&name[..memchr::memchr(0, &name[..name.len().min(MAX_NAME)])?])
    }

    /// The names that it leaves to other files.
    pub fn imports(&self) -> impl Iterator<Item = &[u8]> {
        self.symbols
            .iter()
            .filter(|symbol| symbol.is_undefined(LittleEndian))
            .filter_map(|symbol| self.name(symbol))
    }

    /// The name and the addresses of each function.
    pub fn functions(&self) -> impl Iterator<Item = (&[u8], Range<u64>)> {
        let defined =
            self.symbols.iter().filter(|it| !it.is_undefined(LittleEndian) && it.st_type() == STT_FUNC);
        defined.filter_map(|symbol| Some((self.name(symbol)?, addresses(symbol)?)))
    }

    /// The functions by name, for when many are looked up. The earlier table counts.
    pub fn index(tables: &[Self]) -> HashMap<&[u8], Range<u64>> {
        tables.iter().rev().flat_map(Self::functions).collect()
    }

    /// What comes before `suffix` in the names of the functions that end with it.
    pub fn prefixes(&self, suffix: &str) -> impl Iterator<Item = &str> {
        self.functions()
            .filter_map(move |(name, _)| str::from_utf8(name.strip_suffix(suffix.as_bytes())?).ok())
    }

    /// The addresses of the first symbol whose name has this start and this end.
    pub fn find_ending(&self, start: &str, end: &str) -> Option<Range<u64>> {
        let is_it = |name: &[u8]| name.starts_with(start.as_bytes()) && name.ends_with(end.as_bytes());
        addresses(self.symbols.iter().find(|symbol| self.name(symbol).is_some_and(is_it))?)
    }

    /// The addresses of what the file defines under `name`. A `*` in it stands for any part of a mangled name, but
    /// not for the suffix of a compiler's clone, whose arguments can differ.
    pub fn find(&self, name: &str) -> Option<Range<u64>> {
        let (start, pattern) = name.split_once('*').map_or((name, None), |(start, rest)| (start, Some(rest)));
        // Most searches find nothing, and this tells so much sooner.
        memchr::memmem::find(&self.names, start.as_bytes())?;
        let is_named = |symbol: &Sym64<LittleEndian>| {
            let rest = self
                .names
                .get(symbol.st_name(LittleEndian) as usize..)
                .and_then(|it| it.strip_prefix(start.as_bytes()));
            let rest = rest.and_then(|rest| CStr::from_bytes_until_nul(rest).ok()?.to_str().ok());
            rest.is_some_and(|rest| match pattern {
                None => rest.is_empty(),
                Some(pattern) => !rest.contains('.') && pattern.split('*').all(|part| rest.contains(part)),
            })
        };
        addresses(self.symbols.iter().find(|symbol| !symbol.is_undefined(LittleEndian) && is_named(symbol))?)
    }
}

fn addresses(symbol: &Sym64<LittleEndian>) -> Option<Range<u64>> {
    let start = symbol.st_value(LittleEndian);
    Some(start..start.checked_add(symbol.st_size(LittleEndian))?)
}
