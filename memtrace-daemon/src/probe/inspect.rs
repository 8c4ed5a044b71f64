//! Finding out whether a file holds an allocator, and where to probe it.

use std::{fs::File, ops::Range};

use memtrace_common::maps::{Site, role};
use object::Object;

use super::{
    catalogue::{ALLOCATORS, ANY_ALLOCATOR, Allocator, DYNAMIC_LINKER, REFUSAL, RETURN},
    x86_64,
};
use crate::{
    elf::{self, Segments, Symbols},
    stack::UnwindTable,
};

/// More than any allocator's function is long.
const MAX_FUNCTION_LEN: u64 = 64 << 10;

/// One instruction to probe.
#[derive(Clone, Copy, Debug)]
pub struct ProbeSite {
    pub file_offset: u64,
    pub site: Site,
}

impl ProbeSite {
    pub fn needs_return_probe(&self) -> bool {
        has_result(self.site) && self.site.by_ret == 0
    }
}

fn has_result(site: Site) -> bool {
    matches!(site.role, role::ALLOCATE | role::RESIZE)
}

pub enum Finding {
    NoAllocator,
    UnknownAllocator,
    Allocator(Vec<ProbeSite>),
}

/// With `by_ret`, returns are seen at `ret` instructions and not by return probes.
pub fn inspect(file: &File, by_ret: bool) -> Finding {
    let finding = elf::with(file, |elf| {
        // A static program exports nothing.
        let tables = [Some(Symbols::exported(elf)), elf::is_program(elf).then(|| Symbols::all(elf))];
        let symbols = tables.into_iter().flatten().find(|symbols| symbols.find(ANY_ALLOCATOR).is_some())?;
        match ALLOCATORS
            .iter()
            .find(|allocator| allocator.markers.iter().any(|it| symbols.find(it).is_some()))
        {
            Some(allocator) => {
                let sites = sites(file, &Segments::of(elf), allocator, &symbols, by_ret);
                Some(sites.map_or(Finding::UnknownAllocator, Finding::Allocator))
            }
            None if symbols.find(DYNAMIC_LINKER).is_some() && elf.imports().is_ok_and(|it| it.is_empty()) => {
                None
            }
            None => Some(Finding::UnknownAllocator),
        }
    });
    finding.unwrap_or(Finding::NoAllocator)
}

fn sites(
    file: &File,
    segments: &Segments,
    allocator: &Allocator,
    symbols: &Symbols,
    by_ret: bool,
) -> Option<Vec<ProbeSite>> {
    let read = |range: &Range<u64>| {
        segments.read(file, range.start, (range.end - range.start).min(MAX_FUNCTION_LEN))
    };
    let table = if by_ret { Some(UnwindTable::read(file)?) } else { None };
    let (mut entries, mut returns) = (Vec::new(), Vec::new());
    for function in allocator.functions {
        let Some(range) = symbols.find(function.name) else { continue };
        let code = read(&range)?;
        if let Some(refusals) = function.forwards.then(|| x86_64::refusals(&code)).flatten() {
            entries.extend(refusals.into_iter().map(|offset| (range.start + offset, REFUSAL)));
            continue;
        }
        let site = Site { by_ret: by_ret.into(), ..function.site };
        entries.push((range.start + x86_64::cheap_site(&code, site).unwrap_or(0), site));
        // A function can end in its cold part, or in another that it jumps to.
        if let Some(table) = table.as_ref().filter(|_| has_result(site)) {
            let is_stub = |target| segments.read(file, target, 16).is_some_and(|code| x86_64::is_stub(&code));
            for part in table.reach(range, read, |target| !is_stub(target)) {
                let code = read(&part)?;
                returns
                    .extend(x86_64::returns(&code).into_iter().map(|offset| (part.start + offset, RETURN)));
                // Where a jump through the linkage table ends, we can't see.
                for jump in
                    x86_64::jumps_out(&code, part.start).into_iter().filter(|jump| is_stub(jump.target))
                {
                    (function.clears && !jump.conditional).then_some(())?;
                    returns.push((jump.from, Site { block: 0, ..RETURN }));
                }
            }
        }
    }
    let mut sites: Vec<ProbeSite> = Vec::new();
    for (address, site) in entries.into_iter().chain(returns) {
        let file_offset = segments.offset_of(address)?;
        // Aliases of one address get one probe.
        if sites.iter().all(|other| other.file_offset != file_offset) {
            sites.push(ProbeSite { file_offset, site });
        }
    }
    Some(sites)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_our_own_files_only_libc_holds_an_allocator() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let mut found = Vec::new();
        for path in maps
            .lines()
            .filter(|line| line.contains(" r-xp "))
            .filter_map(|line| line.find('/').map(|at| &line[at..]))
        {
            match inspect(&File::open(path).unwrap(), false) {
                Finding::NoAllocator => {}
                Finding::UnknownAllocator => panic!("{path}"),
                Finding::Allocator(sites) => found.push((path, sites)),
            }
        }
        let [(path, sites)] = &found[..] else { panic!("{found:?}") };
        assert!(path.contains("libc"));
        let count = |role| sites.iter().filter(|probe| probe.site.role == role).count();
        assert_eq!(count(role::FREE), 1);
        // aligned_alloc is an alias of memalign before glibc 2.38.
        assert!((6..=7).contains(&count(role::ALLOCATE)));
        assert_eq!(count(role::RESIZE) + count(role::REFUSE).min(1), 2);
    }
}
