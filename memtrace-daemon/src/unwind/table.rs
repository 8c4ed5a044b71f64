//! A file's unwind information, from which rules are worked out on demand.

use std::{fs::File, ops::Range};

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, FrameDescriptionEntry,
    LittleEndian, UnwindContext, UnwindSection,
};
use memtrace_common::{
    arch::{Rule, base},
    dwarf::{self, Bytes},
};
use memtrace_core::{file::Segments, question};
use object::{Object, ObjectSection, elf::PT_GNU_EH_FRAME, read::elf::ProgramHeader};

use super::debug_frame::DebugFrames;
use crate::{
    arch,
    elf::{self, Elf},
};

/// More than any real file has, and little enough to hold in memory.
const MAX_SECTION_LEN: u64 = 256 << 20;

/// How many pieces of one function are searched for jumps.
const MAX_PARTS: usize = 32;

/// How many bytes of unwind information are read for the rules of one range. Real code needs far fewer.
const MAX_WORK: usize = 2 << 20;

enum Index {
    /// `.eh_frame_hdr`.
    Linker(Vec<u8>),
    /// Each function's address and entry, sorted. Static programs have no `.eh_frame_hdr`.
    Ours(Vec<(u64, usize)>),
}

pub struct UnwindTable {
    segments: Segments,
    entry_point: u64,
    /// See [`arch::known_rules`].
    known: Vec<(Range<u64>, Rule)>,
    bases: BaseAddresses,
    frames: Vec<u8>,
    index: Index,
    debug_frames: Option<DebugFrames>,
}

impl UnwindTable {
    pub fn read(file: &File) -> Option<Self> {
        elf::with(file, |elf| Self::from_elf(file, elf))
    }

    fn from_elf(file: &File, elf: &Elf) -> Option<Self> {
        let segments = elf::segments(elf);
        let endian = elf.endian();
        let read = |address, len: u64| elf::read_at(file, &segments, address, len.min(MAX_SECTION_LEN));
        let mut bases = BaseAddresses::default();
        let header = elf.elf_program_headers().iter().find(|header| header.p_type(endian) == PT_GNU_EH_FRAME);
        let header = header.and_then(|header| {
            bases = bases.clone().set_eh_frame_hdr(header.p_vaddr(endian));
            read(header.p_vaddr(endian), header.p_filesz(endian))
        });
        let parsed =
            header.as_ref().and_then(|bytes| EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).ok());
        let (address, len) = match elf.section_by_name(".eh_frame") {
            Some(section) => (section.address(), section.size()),
            None => (parsed.as_ref()?.eh_frame_ptr().direct().ok()?, u64::MAX),
        };
        let frames = read(address, len)?;
        let bases = bases.set_eh_frame(address);
        let index = match parsed.is_some_and(|parsed| parsed.table().is_some()) {
            true => Index::Linker(header?),
            false => Index::Ours(build_index(&dwarf::eh_frame(&frames), &bases)),
        };
        Some(Self {
            entry_point: elf.entry(),
            known: arch::known_rules(elf),
            segments,
            bases,
            frames,
            index,
            debug_frames: None,
        })
    }

    /// The same with the rules in `.debug_frame` too. `find` gets that from the file or its debug file.
    pub fn read_whole(file: &File, find: impl FnOnce() -> Option<Vec<u8>>) -> Option<Self> {
        elf::with(file, |elf| {
            let table = Self::from_elf(file, elf);
            // Go's leaves out where it saves rbp, and only its frame pointers lead from one of its stacks to another.
            let is_go =
                [".gopclntab", ".go.buildinfo"].iter().any(|name| elf.section_by_name(name).is_some());
            let may_help = elf.section_by_name(".debug_frame").is_some()
                || table.as_ref().is_none_or(|it| it.has_holes(elf));
            let debug_frames = (may_help && !is_go).then(find).flatten().map(DebugFrames::new);
            if let Some(table) = table {
                return Some(Self { debug_frames, ..table });
            }
            // aarch64's vDSO has no unwind information, and signal handlers return to it.
            let known = arch::known_rules(elf);
            (debug_frames.is_some() || known.iter().any(|(_, rule)| rule.base == base::SIGNAL)).then(|| {
                Self {
                    segments: elf::segments(elf),
                    entry_point: elf.entry(),
                    known,
                    bases: BaseAddresses::default(),
                    frames: Vec::new(),
                    index: Index::Ours(Vec::new()),
                    debug_frames,
                }
            })
        })
    }

    /// Whether samples of the code show some that `.eh_frame` leaves out. Few files have any, and the others' records
    /// must not wait for a search for their debug files.
    fn has_holes(&self, elf: &Elf) -> bool {
        const SAMPLES: u64 = 256;
        const LONGEST_PADDING: u64 = 32;
        let Some(code) = elf.section_by_name(".text") else { return true };
        let section = dwarf::eh_frame(&self.frames);
        let is_bare = |inside: u64| self.entry(&section, code.address().wrapping_add(inside)).is_none();
        let samples =
            (0..code.size().saturating_sub(LONGEST_PADDING)).step_by((code.size() / SAMPLES + 1) as usize);
        samples.into_iter().any(|inside| is_bare(inside) && is_bare(inside + LONGEST_PADDING))
    }

    /// The rule for the instruction at `offset` in the file.
    pub fn rule(&self, offset: u64, context: &mut UnwindContext<usize>) -> Option<Rule> {
        let address = self.segments.address_of(offset)?;
        let section = dwarf::eh_frame(&self.frames);
        let Some(entry) = self.entry(&section, address) else {
            if let Some(function) = self.debug_frames.as_ref().and_then(|it| it.function_at(address)) {
                return function.rule(address, context);
            }
            let known = self.known.iter().find(|(range, _)| range.contains(&address));
            return Some(known.map_or_else(|| dwarf::rule_without_row(address, self.entry_point), |it| it.1));
        };
        if entry.is_signal_trampoline() {
            return Some(Rule::new(base::SIGNAL, 0));
        }
        dwarf::rule(
            entry.unwind_info_for_address(&section, &self.bases, context, address).ok()?,
            &section,
            address,
        )
    }

    /// The rules of the code at these `offsets`, by range and in order. Those that are not plain are left out, and so
    /// are those beyond the first segment that the offsets meet.
    pub fn rules_in(
        &self,
        offsets: Range<u64>,
        context: &mut UnwindContext<usize>,
    ) -> Vec<(Range<u64>, Rule)> {
        let mut found: Vec<(Range<u64>, Rule)> = Vec::new();
        let is_met = |(code, first): &(Range<u64>, u64)| {
            let end = first.checked_add(code.end - code.start);
            *first < offsets.end && end.is_some_and(|end| offsets.start < end)
        };
        let Some((code, first)) = self.segments.code().find(is_met) else { return found };
        let address_of = |offset: u64| code.start.saturating_add(offset.saturating_sub(first)).min(code.end);
        let offset_of = |address: u64| first + (address - code.start);
        let mut wanted = address_of(offsets.start)..address_of(offsets.end);
        let section = dwarf::eh_frame(&self.frames);
        let mut work = 0;
        let mut index = self.first_function(wanted.start);
        while let Some((start, entry)) = self.function(index).filter(|&(start, _)| start < wanted.end)
            && let Ok(entry) = section.fde_from_offset(&self.bases, entry, EhFrame::cie_from_offset)
            && work < MAX_WORK
        {
            index += 1;
            work += entry.entry_len() + entry.cie().entry_len();
            // As for a single address, a function's entry only counts until the next one starts.
            let end = self.function(index).map_or(u64::MAX, |(next, _)| next).min(entry.end_address());
            let end = end.min(wanted.end);
            let Ok(mut rows) = entry.rows(&section, &self.bases, context) else { continue };
            while let Ok(Some(row)) = rows.next_row()
                && row.start_address() < end
            {
                let range = row.start_address().max(start).max(wanted.start)..row.end_address().min(end);
                // An expression can depend on the address.
                let is_plain = !entry.is_signal_trampoline() && !matches!(row.cfa(), CfaRule::Expression(_));
                if !is_plain || range.is_empty() {
                    continue;
                }
                wanted.start = range.end;
                let Some(rule) = dwarf::rule(row, &section, range.start) else { continue };
                match found.last_mut() {
                    Some((last, same))
                        if *same == rule && range.start > start && last.end == offset_of(range.start) =>
                    {
                        last.end = offset_of(range.end)
                    }
                    _ => found.push((offset_of(range.start)..offset_of(range.end), rule)),
                }
            }
        }
        found
    }

    /// The address and the entry of a function, by its place in the index.
    fn function(&self, index: usize) -> Option<(u64, EhFrameOffset)> {
        match &self.index {
            Index::Linker(header) => {
                let header = EhFrameHdr::new(header, LittleEndian).parse(&self.bases, 8).ok()?;
                let table = header.table()?;
                let (start, entry) = table.iter(&self.bases).nth(index).ok()??;
                Some((start.direct().ok()?, table.pointer_to_offset(entry).ok()?))
            }
            Index::Ours(functions) => {
                functions.get(index).map(|&(start, entry)| (start, EhFrameOffset(entry)))
            }
        }
    }

    /// The place in the index of the last function that starts at `address` or before, or else 0.
    fn first_function(&self, address: u64) -> usize {
        let starts_by = |index| self.function(index).is_some_and(|(start, _)| start <= address);
        (0..u32::BITS)
            .rev()
            .fold(0, |index, bit| if starts_by(index | 1 << bit) { index | 1 << bit } else { index })
    }

    /// Makes it the engine's.
    pub fn into_rules(self) -> impl question::UnwindTable {
        Rules { table: self, context: UnwindContext::new() }
    }

    /// The addresses of `function`, and of the pieces of code that it jumps to at a target that is `wanted`.
    pub fn reach(
        &self,
        function: Range<u64>,
        read: impl Fn(&Range<u64>) -> Option<Vec<u8>>,
        mut wanted: impl FnMut(u64) -> bool,
    ) -> Vec<Range<u64>> {
        let mut parts = vec![function];
        let section = dwarf::eh_frame(&self.frames);
        for next in 0..MAX_PARTS {
            let Some(part) = parts.get(next) else { break };
            for target in
                arch::jumps_out(&read(part).unwrap_or_default(), part.start).iter().map(|it| it.target)
            {
                if !parts.iter().any(|part| part.contains(&target)) && wanted(target) {
                    parts.extend(
                        self.entry(&section, target).map(|it| it.initial_address()..it.end_address()),
                    );
                }
            }
        }
        parts
    }

    fn entry<'a>(
        &'a self,
        section: &EhFrame<Bytes<'a>>,
        address: u64,
    ) -> Option<FrameDescriptionEntry<Bytes<'a>>> {
        match &self.index {
            Index::Linker(header) => {
                let header = EhFrameHdr::new(header, LittleEndian).parse(&self.bases, 8).ok()?;
                header.table()?.fde_for_address(section, &self.bases, address, EhFrame::cie_from_offset).ok()
            }
            Index::Ours(functions) => {
                let (_, offset) =
                    functions[functions.partition_point(|&(start, _)| start <= address).checked_sub(1)?];
                let entry =
                    section.fde_from_offset(&self.bases, EhFrameOffset(offset), EhFrame::cie_from_offset);
                entry.ok().filter(|entry| entry.contains(address))
            }
        }
    }
}

/// A table with the working memory for its rules.
struct Rules {
    table: UnwindTable,
    context: UnwindContext<usize>,
}

impl question::UnwindTable for Rules {
    fn rule(&mut self, offset: u64) -> Option<Rule> {
        self.table.rule(offset, &mut self.context)
    }

    fn rules_in(&mut self, offsets: Range<u64>) -> Vec<(Range<u64>, Rule)> {
        self.table.rules_in(offsets, &mut self.context)
    }

    fn weight(&self) -> usize {
        let index = match &self.table.index {
            Index::Linker(header) => header.len(),
            Index::Ours(functions) => size_of_val(&**functions),
        };
        // The context has room for four rows of every register's rule.
        self.table.frames.len()
            + index
            + self.table.debug_frames.as_ref().map_or(0, DebugFrames::weight)
            + (32 << 10)
    }
}

fn build_index(section: &EhFrame<Bytes>, bases: &BaseAddresses) -> Vec<(u64, usize)> {
    let mut functions = Vec::new();
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(EhFrame::cie_from_offset)
        {
            functions.push((entry.initial_address(), entry.offset()));
        }
    }
    functions.sort_unstable();
    functions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_of_ranges_are_those_of_their_instructions_and_cover_most_code() {
        let table = UnwindTable::read(&File::open("/proc/self/exe").unwrap()).unwrap();
        let context = &mut UnwindContext::new();
        let (code, first) = table.segments.code().next().unwrap();
        let start = first + (code.end - code.start) / 2;
        let offsets = start..start + (256 << 10);
        let ranges = table.rules_in(offsets.clone(), context);
        assert!(ranges.is_sorted_by(|(one, _), (next, _)| one.end <= next.start));
        for (range, rule) in &ranges {
            assert!(offsets.start <= range.start && range.end <= offsets.end);
            assert_eq!(
                [range.start, range.end - 1].map(|offset| table.rule(offset, context)),
                [Some(*rule); 2]
            );
        }
        assert!(ranges.iter().map(|(range, _)| range.end - range.start).sum::<u64>() > 200 << 10);
    }
}
