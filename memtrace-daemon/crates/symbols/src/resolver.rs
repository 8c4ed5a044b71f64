//! Asking each source of names in turn. None is read until those before it have had no answer.

use std::cell::{OnceCell, RefCell};

use crate::{
    demangle::demangle,
    dwarf::{Call, DebugInfo},
    elf::MAX_TABLE_LEN,
    missing::Missing,
    search::{Binary, Found, Search},
    store::Store,
    table::SymbolTable,
};

/// The tables of symbols, the best first.
#[derive(Clone, Copy)]
enum Table {
    Own,
    OfDebugFile,
    MiniDebugInfo,
    Exported,
}

const TABLES: [Table; 4] = [Table::Own, Table::OfDebugFile, Table::MiniDebugInfo, Table::Exported];

/// Names the addresses of one binary, as its symbols and addr2line count them.
pub struct Resolver<'a> {
    binary: &'a Binary<'a>,
    search: &'a Search<'a>,
    store: &'a Store,
    own: Option<Found<'a>>,
    debug_files: OnceCell<Vec<Found<'a>>>,
    own_dwarf: OnceCell<Option<DebugInfo<'a>>>,
    separate_dwarf: OnceCell<Option<DebugInfo<'a>>>,
    tables: [OnceCell<Option<SymbolTable<'a>>>; TABLES.len()],
    /// The first thing that was found to be missing.
    missing: RefCell<Option<Missing>>,
}

impl<'a> Resolver<'a> {
    /// What it parses stays until both it and `store` are dropped, and can take many times the memory of the names.
    pub fn new(binary: &'a Binary<'a>, search: &'a Search<'a>, store: &'a Store) -> Self {
        Self {
            binary,
            search,
            store,
            own: Found::of_binary(binary, store),
            debug_files: OnceCell::new(),
            own_dwarf: OnceCell::new(),
            separate_dwarf: OnceCell::new(),
            tables: Default::default(),
            missing: RefCell::default(),
        }
    }

    /// The calls at `address`, innermost first. All but the last are inlined, and there is at least one.
    pub fn calls(&self, address: u64) -> Vec<Call> {
        let in_dwarf = |dwarf: &Option<DebugInfo<'a>>| {
            let calls = dwarf.as_ref()?.calls(address, &|| self.raw_symbol(address), &|it| self.report(it));
            Some(calls).filter(|calls| !calls.is_empty())
        };
        let own = || self.own_dwarf.get_or_init(|| self.first_dwarf(self.own.as_slice()));
        let separate = || self.separate_dwarf.get_or_init(|| self.first_dwarf(self.debug_files()));
        let mut calls =
            in_dwarf(own()).or_else(|| in_dwarf(separate())).unwrap_or_else(|| vec![Call::default()]);
        if let Some(outermost) = calls.last_mut().filter(|it| it.function.is_none()) {
            outermost.function = self.symbol(address);
        }
        calls
    }

    /// The function at `address`, by the tables of symbols alone.
    pub fn symbol(&self, address: u64) -> Option<String> {
        self.raw_symbol(address).map(demangle)
    }

    /// Why the addresses so far may lack names or lines.
    pub fn missing(&self) -> Option<Missing> {
        self.missing.borrow().clone().or_else(|| {
            let mut files = self.own.iter().chain(self.debug_files.get()?);
            let link = self.own.as_ref().and_then(|own| own.elf.debug_link()).map(|(name, _)| name.into());
            (!files.any(|it| it.elf.has_dwarf())).then_some(Missing::DebugInfo { link })
        })
    }

    fn report(&self, missing: Missing) {
        self.missing.borrow_mut().get_or_insert(missing);
    }

    fn debug_files(&self) -> &[Found<'a>] {
        self.debug_files.get_or_init(|| {
            let own = self.own.as_ref().map(|own| &own.elf);
            let candidates = self.search.open(self.search.debug_places(self.binary, own), self.store);
            let (matching, stale): (Vec<_>, Vec<_>) =
                candidates.partition(|it| it.is_debug_file_of(self.binary, own));
            if let Some(stale) =
                stale.first().filter(|_| matching.is_empty() && !own.is_some_and(|it| it.has_dwarf()))
            {
                self.report(Missing::Mismatched(stale.place.path().into()));
            }
            matching
        })
    }

    /// That of the first of `files` whose debug information can be read.
    fn first_dwarf(&self, files: &[Found<'a>]) -> Option<DebugInfo<'a>> {
        let load =
            |found| DebugInfo::load(found, self.binary.path, self.search, self.store, &|it| self.report(it));
        files.iter().filter(|it| it.elf.has_dwarf()).find_map(load)
    }

    fn table(&self, which: Table) -> Option<&SymbolTable<'a>> {
        let own = self.own.as_ref().map(|own| &own.elf);
        let read = || match which {
            Table::Own => SymbolTable::full(own?),
            Table::OfDebugFile => self.debug_files().iter().find_map(|it| SymbolTable::full(&it.elf)),
            Table::MiniDebugInfo => SymbolTable::full(&own?.mini_debug_info(self.store)?),
            Table::Exported => SymbolTable::exported(own?),
        };
        self.tables[which as usize].get_or_init(read).as_ref()
    }

    fn raw_symbol(&self, address: u64) -> Option<&'a [u8]> {
        let tables = || TABLES.into_iter().filter_map(|which| self.table(which));
        tables().find_map(|it| it.find(address)).or_else(|| tables().find_map(|it| it.find_label(address)))
    }
}

/// The `.debug_frame` of a binary or of its debug file, which has the unwind rules of code that was built with
/// `-fno-asynchronous-unwind-tables`.
pub fn debug_frame(binary: &Binary, search: &Search) -> Option<Vec<u8>> {
    let store = Store::new(MAX_TABLE_LEN);
    let own = Found::of_binary(binary, &store)?;
    let section = own.elf.section(".debug_frame").or_else(|| {
        let mut candidates = search.open(search.debug_places(binary, Some(&own.elf)), &store);
        candidates.find_map(|it| {
            it.elf.section(".debug_frame").filter(|_| it.is_debug_file_of(binary, Some(&own.elf)))
        })
    });
    section?.read(&store).filter(|bytes| bytes.len() as u64 <= MAX_TABLE_LEN).map(Into::into)
}
