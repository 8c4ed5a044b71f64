//! Functions, lines and inlined calls, from one file's debug information.

use std::{
    cell::{OnceCell, RefCell},
    path::Path,
    sync::Arc,
};

use addr2line::{Context, LookupContinuation, LookupResult};
use gimli::{DwarfFileType, UnitOffset, UnitRef};

use crate::{
    bytes::{Bytes, with_limited_stack},
    demangle::{demangle_original, try_demangle},
    missing::Missing,
    scopes::Scopes,
    search::{Found, Search},
    split::{self, SplitFiles},
    store::Store,
};

/// The languages whose functions' plain names are whole.
const UNSCOPED: [gimli::DwLang; 7] = [
    gimli::DW_LANG_C89,
    gimli::DW_LANG_C,
    gimli::DW_LANG_C99,
    gimli::DW_LANG_C11,
    gimli::DW_LANG_C17,
    gimli::DW_LANG_Go,
    gimli::DW_LANG_Mips_Assembler,
];

/// One of the calls that are under way at an address. Its texts are untrusted, and can be very long.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// Demangled.
    pub function: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line in it.
    pub line: Option<u32>,
}

pub struct DebugInfo<'a> {
    context: Context<Bytes<'a>>,
    split_files: SplitFiles<'a>,
    scopes: RefCell<Scopes<'a>>,
}

impl<'a> DebugInfo<'a> {
    /// `found` is the binary at the path `binary`, or its debug file. `report` is told what is missing.
    pub fn load(
        found: &Found<'a>,
        binary: &'a Path,
        search: &'a Search<'a>,
        store: &'a Store,
        report: &dyn Fn(Missing),
    ) -> Option<Self> {
        let mut dwarf = split::load(found, store).map_err(report).ok()?;
        if let Some((link, id)) = found.elf.supplement_link() {
            let candidates = search.open(search.supplement_places(&found.place, link, id.as_ref()), store);
            let mut matching = candidates.filter(|it| id.is_some() && it.elf.supplement_id() == id);
            match matching.find_map(|it| split::load(&it, store).map_err(report).ok()) {
                Some(supplement) => dwarf.set_sup(supplement),
                None => report(Missing::Supplement(link.into(), id.clone())),
            }
        }
        // addr2line passes over the units that it can't parse, and says nothing.
        if dwarf.units().next().ok().flatten().is_none_or(|first| dwarf.unit(first).is_err()) {
            report(split::damaged(found));
        }
        let context = Context::from_dwarf(dwarf).map_err(|_| report(split::damaged(found))).ok()?;
        let split_files =
            SplitFiles { store, search, binary, place: found.place.clone(), packages: OnceCell::new() };
        Some(Self { context, split_files, scopes: RefCell::default() })
    }

    /// The calls at `address`, innermost first; none if it has nothing that can be trusted. `symbol` gives the name that a
    /// table of symbols has for it.
    pub fn calls(
        &self,
        address: u64,
        symbol: &dyn Fn() -> Option<&'a [u8]>,
        report: &dyn Fn(Missing),
    ) -> Vec<Call> {
        with_limited_stack(|| self.try_calls(address, symbol, report)).unwrap_or_else(|_| {
            report(Missing::Damaged(self.split_files.place.path().into()));
            Vec::new()
        })
    }

    fn try_calls(
        &self,
        address: u64,
        symbol: &dyn Fn() -> Option<&'a [u8]>,
        report: &dyn Fn(Missing),
    ) -> gimli::Result<Vec<Call>> {
        let mut found = self.finish(self.context.find_frames(address), report)?;
        let mut frames = Vec::new();
        while let Some(frame) = found.next()? {
            frames.push(frame);
        }
        let unit = self.finish(self.context.find_dwarf_and_unit(address), report);
        let Some((unit, outermost)) = unit.zip(frames.last()) else { return Ok(Vec::new()) };
        let is_trusted = match outermost.dw_die_offset {
            Some(function) => !is_discarded(unit, function),
            // Without its split file, the line may be that of any function that is inlined there.
            None => unit.dwo_id.is_none() || unit.dwarf.file_type == DwarfFileType::Dwo,
        };
        if !is_trusted {
            return Ok(Vec::new());
        }
        let count = frames.len();
        let call = |(index, frame): (usize, addr2line::Frame<_>)| {
            let symbol = || (index + 1 == count).then(symbol)?;
            let name = frame.function.zip(frame.dw_die_offset);
            Call {
                function: name.and_then(|(name, entry)| self.whole_name(&name, unit, entry, symbol)),
                file: frame.location.as_ref().and_then(|it| it.file).map(Into::into),
                line: frame.location.and_then(|it| it.line).filter(|&line| line != 0),
            }
        };
        Ok(frames.into_iter().enumerate().map(call).collect())
    }

    /// Gives a lookup the split files that it asks for.
    fn finish<L>(&self, mut lookup: LookupResult<L>, report: &dyn Fn(Missing)) -> L::Output
    where
        L: LookupContinuation<Buf = Bytes<'a>>,
    {
        loop {
            lookup = match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    continuation.resume(self.split_files.load(&load).map_err(report).ok().map(Arc::new))
                }
            }
        }
    }

    fn whole_name(
        &self,
        name: &addr2line::FunctionName<Bytes<'a>>,
        unit: UnitRef<Bytes<'a>>,
        entry: UnitOffset,
        symbol: impl Fn() -> Option<&'a [u8]>,
    ) -> Option<String> {
        let plain = Some(name.name.text()).filter(|name| !name.is_empty())?;
        let qualified = || {
            name.language.is_none_or(|it| !UNSCOPED.contains(&it)).then_some(())?;
            let symbol = symbol();
            // `main`, and what is `extern "C"`.
            (symbol != Some(plain.as_bytes())).then_some(())?;
            // The linker may have folded another function of the same code into this one.
            let stem = plain.split('<').next()?;
            let of_symbol = symbol.and_then(demangle_original).filter(|it| it.contains(stem));
            of_symbol.or_else(|| self.scopes.borrow_mut().qualified_name(unit, entry))
        };
        Some(try_demangle(&plain).or_else(qualified).unwrap_or_else(|| plain.clone().into()))
    }
}

/// Whether the linker has dropped the function. Its entry stays, with the address 0, and so can cover real code.
fn is_discarded(unit: UnitRef<Bytes>, function: UnitOffset) -> bool {
    let ranges = unit.entry(function).and_then(|entry| unit.die_ranges(&entry));
    ranges.is_ok_and(|mut ranges| std::iter::from_fn(|| ranges.next().ok()?).any(|it| it.begin == 0))
}
