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

/// A file that has debug information.
struct DwarfSource<'a> {
    found: Found<'a>,
    parsed: OnceCell<Option<DebugInfo<'a>>>,
    /// The first thing that was found to be wrong with it.
    fault: OnceCell<Missing>,
}

impl<'a> DwarfSource<'a> {
    fn among(files: &[Found<'a>]) -> Vec<Self> {
        let new = |found: &Found<'a>| Self {
            found: found.clone(),
            parsed: OnceCell::new(),
            fault: OnceCell::new(),
        };
        files.iter().filter(|it| it.elf.has_dwarf()).map(new).collect()
    }
}

/// Names the addresses of one binary, as its symbols and addr2line count them.
pub struct Resolver<'a> {
    binary: &'a Binary<'a>,
    search: &'a Search<'a>,
    store: &'a Store,
    own: Option<Found<'a>>,
    debug_files: OnceCell<Vec<Found<'a>>>,
    own_dwarf: OnceCell<Vec<DwarfSource<'a>>>,
    separate_dwarf: OnceCell<Vec<DwarfSource<'a>>>,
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
        let mut calls = self.calls_in_dwarf(address).unwrap_or_else(|| vec![Call::default()]);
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

    /// From the first file that has an answer. Another's fault matters only if no sound one is left.
    fn calls_in_dwarf(&self, address: u64) -> Option<Vec<Call>> {
        let own = self.own_dwarf.get_or_init(|| DwarfSource::among(self.own.as_slice()));
        let separate = || self.separate_dwarf.get_or_init(|| DwarfSource::among(self.debug_files()));
        let sources = || own.iter().chain(std::iter::once_with(separate).flatten());
        let answer = sources().find_map(|source| {
            let report = |fault| _ = source.fault.set(fault);
            let load = || DebugInfo::load(&source.found, self.binary.path, self.search, self.store, &report);
            let calls = source.parsed.get_or_init(load).as_ref()?.calls(
                address,
                &|| self.raw_symbol(address),
                &report,
            );
            (!calls.is_empty()).then_some((source, calls))
        });
        let at_fault = match &answer {
            Some((source, _)) => Some(*source),
            None => sources().next().filter(|_| sources().all(|it| it.fault.get().is_some())),
        };
        if let Some(fault) = at_fault.and_then(|it| it.fault.get()) {
            self.report(fault.clone());
        }
        answer.map(|(_, calls)| calls)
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
