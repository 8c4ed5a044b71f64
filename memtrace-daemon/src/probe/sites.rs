//! Working out the instructions to probe for one allocator in one file.

use std::{fs::File, ops::Range};

use memtrace_common::site::{ProbeSite, Site, manner};
use memtrace_core::file::Segments;

use super::catalogue::{Function, REFUSAL, RETURN};
use crate::{
    arch,
    elf::{self, Elf},
    unwind::UnwindTable,
};

/// More than any allocator's function is long.
const MAX_FUNCTION_LEN: u64 = 64 << 10;

/// How many pieces of code one function may end in.
const MAX_PARTS: usize = 64;

/// These return their first argument.
const FILLERS: [&[u8]; 2] = [b"memset", b"memcpy"];

/// How an allocator's functions are seen to return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Returns {
    /// By return probes, which replace the return address on the stack.
    ByProbe,
    /// By a probe on each `ret`. That costs more, and leaves the stack alone.
    AtInstructions,
}

pub struct Code<'a, 'data, 'file> {
    pub file: &'a File,
    pub elf: &'a Elf<'data, 'file>,
    pub segments: Segments,
    pub returns: Returns,
}

impl Code<'_, '_, '_> {
    fn read(&self, range: &Range<u64>) -> Option<Vec<u8>> {
        elf::read_at(
            self.file,
            &self.segments,
            range.start,
            range.end.checked_sub(range.start)?.min(MAX_FUNCTION_LEN),
        )
    }

    /// Each function comes with its addresses, if the file has it. `None` if it can't be found where one of them returns.
    pub fn sites(&self, wanted: &[(Function, Option<Range<u64>>)]) -> Option<Vec<ProbeSite>> {
        let mut functions: Vec<(&Function, Range<u64>)> = Vec::new();
        for (function, found) in wanted {
            let found = found.clone().filter(|_| !function.fallback || functions.is_empty());
            let is_new = |range: &Range<u64>| functions.iter().all(|(_, other)| other.start != range.start);
            functions.extend(found.filter(is_new).map(|range| (function, range)));
        }
        let mut entries = Vec::new();
        let mut returns = Vec::new();
        let mut table = None;
        for (function, range) in &functions {
            let code = self.read(range)?;
            if let Some(refusals) = function.forwards.then(|| arch::refusals(&code)).flatten() {
                entries.extend(refusals.into_iter().map(|offset| (range.start + offset, REFUSAL)));
                continue;
            }
            let stepped = (0, Site { manner: function.site.manner | manner::STEPPED, ..function.site });
            let (offset, mut site) = arch::cheap_site(&code, function.site).unwrap_or(stepped);
            site.manner |= if self.returns == Returns::AtInstructions { manner::BY_RET } else { 0 };
            entries.push((range.start + offset, site));
            if site.has_result() && site.manner & manner::BY_RET != 0 {
                let table = table.get_or_insert_with(|| UnwindTable::read(self.file)).as_ref()?;
                let is_probed = |address| {
                    functions.iter().any(|(it, range)| range.start == address && it.site.has_result())
                };
                returns.extend(self.returns(table, function, range, &is_probed)?);
            }
        }
        let locate =
            |(address, site)| Some(ProbeSite { file_offset: self.segments.offset_of(address)?, site });
        entries.into_iter().chain(returns).map(locate).collect()
    }

    /// A function can end in its cold part, or in another that it jumps to. One that `is_probed` sees to itself.
    fn returns(
        &self,
        table: &UnwindTable,
        function: &Function,
        range: &Range<u64>,
        is_probed: &dyn Fn(u64) -> bool,
    ) -> Option<Vec<(u64, Site)>> {
        let on_return = Site { domain: function.site.domain, ..RETURN };
        let stub = |target| arch::stub_slot(&elf::read_at(self.file, &self.segments, target, 16)?, target);
        let reach = |range| table.reach(range, |it| self.read(it), |it| stub(it).is_none() && !is_probed(it));
        let mut returns = Vec::new();
        let mut parts = reach(range.clone());
        let mut next = 0;
        while let Some(part) = parts.get(next).cloned() {
            next = Some(next + 1).filter(|&next| next <= MAX_PARTS)?;
            let code = self.read(&part)?;
            returns.extend(arch::returns(&code)?.into_iter().map(|offset| (part.start + offset, on_return)));
            for jump in arch::jumps_out(&code, part.start) {
                let Some(slot) = stub(jump.target) else {
                    // With no unwind information, nothing says where that code ends.
                    (is_probed(jump.target) || parts.iter().any(|part| part.contains(&jump.target)))
                        .then_some(())?;
                    continue;
                };
                match elf::import_at(self.elf, slot) {
                    Some((_, Some(own))) if is_probed(own.start) || parts.contains(&own) => {}
                    Some((_, Some(own))) => parts.extend(reach(own)),
                    // Where another jump through the linkage table ends, we can't see.
                    import => {
                        let fills = import.map_or(function.clears, |(name, _)| FILLERS.contains(&name));
                        (fills && !jump.conditional).then_some(())?;
                        returns.push((jump.from, Site { block: 0, manner: 0, ..on_return }));
                    }
                }
            }
        }
        Some(returns)
    }
}
