//! Finding out whether a file holds an allocator, and where to probe it.

use std::fs::File;

use memtrace_common::maps::{Site, role};
use object::Object;

use super::{
    catalogue::{ALLOCATORS, ANY_ALLOCATOR, Allocator, DYNAMIC_LINKER, REFUSAL},
    x86_64,
};
use crate::elf::{self, Segments, Symbols};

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
        matches!(self.site.role, role::ALLOCATE | role::RESIZE)
    }
}

pub enum Finding {
    NoAllocator,
    UnknownAllocator,
    Allocator(Vec<ProbeSite>),
}

pub fn inspect(file: &File) -> Finding {
    let finding = elf::with(file, |elf| {
        // A static program exports nothing.
        let tables = [Some(Symbols::exported(elf)), elf::is_program(elf).then(|| Symbols::all(elf))];
        let symbols = tables.into_iter().flatten().find(|symbols| symbols.find(ANY_ALLOCATOR).is_some())?;
        match ALLOCATORS.iter().find(|allocator| symbols.find(allocator.marker).is_some()) {
            Some(allocator) => {
                let sites = sites(file, &Segments::of(elf), allocator, &symbols);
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
) -> Option<Vec<ProbeSite>> {
    let mut sites: Vec<ProbeSite> = Vec::new();
    for function in allocator.functions {
        let Some(found) = symbols.find(function.name) else { continue };
        let (address, len) = (found.start, found.end - found.start);
        let (entry, code) =
            (segments.offset_of(address)?, segments.read(file, address, len.min(MAX_FUNCTION_LEN))?);
        let chosen = match function.forwards.then(|| x86_64::refusals(&code)).flatten() {
            Some(returns) => returns.into_iter().map(|offset| (offset, REFUSAL)).collect(),
            None => vec![(x86_64::cheap_site(&code, function.site).unwrap_or(0), function.site)],
        };
        for (offset, site) in chosen {
            // Aliases of one address get one probe.
            if sites.iter().all(|other| other.file_offset != entry + offset) {
                sites.push(ProbeSite { file_offset: entry + offset, site });
            }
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
            match inspect(&File::open(path).unwrap()) {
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
