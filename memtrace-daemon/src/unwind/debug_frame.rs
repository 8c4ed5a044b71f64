//! A file's `.debug_frame`, which has the rules of the code that `.eh_frame` leaves out.

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, DebugFrameOffset, FrameDescriptionEntry, UnwindContext,
    UnwindSection,
};
use memtrace_common::{
    arch::{Rule, base},
    dwarf::{self, Bytes},
};

pub struct DebugFrames {
    bytes: Vec<u8>,
    /// Each function's address and entry, sorted.
    functions: Vec<(u64, usize)>,
}

/// The function that holds an address.
pub struct Function<'a> {
    section: DebugFrame<Bytes<'a>>,
    entry: FrameDescriptionEntry<Bytes<'a>>,
}

impl DebugFrames {
    pub fn new(bytes: Vec<u8>) -> Self {
        let bases = BaseAddresses::default();
        let mut functions = Vec::new();
        let mut entries = dwarf::debug_frame(&bytes).entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            // A function that the linker has dropped keeps its entry, with the address 0.
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(DebugFrame::cie_from_offset)
                && entry.initial_address() != 0
            {
                functions.push((entry.initial_address(), entry.offset()));
            }
        }
        functions.sort_unstable();
        Self { bytes, functions }
    }

    pub fn function_at(&self, address: u64) -> Option<Function<'_>> {
        let (_, offset) =
            self.functions[self.functions.partition_point(|&(start, _)| start <= address).checked_sub(1)?];
        let section = dwarf::debug_frame(&self.bytes);
        let entry = section.fde_from_offset(
            &BaseAddresses::default(),
            DebugFrameOffset(offset),
            DebugFrame::cie_from_offset,
        );
        Some(Function { section, entry: entry.ok().filter(|entry| entry.contains(address))? })
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.functions)
    }
}

impl Function<'_> {
    pub fn rule(&self, address: u64, context: &mut UnwindContext<usize>) -> Option<Rule> {
        if self.entry.is_signal_trampoline() {
            return Some(Rule::new(base::SIGNAL, 0));
        }
        let row =
            self.entry.unwind_info_for_address(&self.section, &BaseAddresses::default(), context, address);
        dwarf::rule(row.ok()?, &self.section, address)
    }
}
