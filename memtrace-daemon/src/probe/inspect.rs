//! Finding out whether a file holds an allocator, and where to probe it.

use std::fs::File;

use hashbrown::HashMap;
use memtrace_common::maps::{Site, role};
use object::{Object, ObjectSymbol, SymbolKind};

use super::{
    catalogue::{ALLOCATORS, ANY_ALLOCATOR, Allocator, DYNAMIC_LINKER, REFUSAL},
    x86_64,
};
use crate::elf::{self, Elf, Segments};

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

/// Each function's address and length.
type Functions<'a> = HashMap<&'a str, (u64, u64)>;

pub fn inspect(file: &File) -> Finding {
    let finding = elf::with(file, |elf| {
        let functions = functions(elf);
        let defines = |name| functions.contains_key(name);
        if !defines(ANY_ALLOCATOR) {
            return None;
        }
        match ALLOCATORS.iter().find(|allocator| defines(allocator.marker)) {
            Some(allocator) => Some(
                sites(file, &Segments::of(elf), allocator, &functions)
                    .map_or(Finding::UnknownAllocator, Finding::Allocator),
            ),
            None if defines(DYNAMIC_LINKER) && elf.imports().is_ok_and(|imports| imports.is_empty()) => None,
            None => Some(Finding::UnknownAllocator),
        }
    });
    finding.unwrap_or(Finding::NoAllocator)
}

/// The functions that the file exports or, if it is a static program, that it has.
fn functions<'a>(elf: &Elf<'a, '_>) -> Functions<'a> {
    let is_static = elf.dynamic_symbols().all(|symbol| symbol.kind() != SymbolKind::Text);
    let (table, symbols) = match is_static {
        true => (elf.elf_symbol_table(), elf.symbols()),
        false => (elf.elf_dynamic_symbol_table(), elf.dynamic_symbols()),
    };
    // One read for all the names, not one for each.
    let names =
        elf.elf_section_table().section(table.string_section()).ok().and_then(|section| {
            object::read::elf::SectionHeader::data(section, elf.endian(), elf.data()).ok()
        });
    let name = |offset: u32| {
        std::ffi::CStr::from_bytes_until_nul(names?.get(offset as usize..)?).ok()?.to_str().ok()
    };
    symbols
        .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
        .filter_map(|symbol| {
            Some((name(symbol.elf_symbol().st_name.get(elf.endian()))?, (symbol.address(), symbol.size())))
        })
        .collect()
}

fn sites(
    file: &File,
    segments: &Segments,
    allocator: &Allocator,
    functions: &Functions,
) -> Option<Vec<ProbeSite>> {
    let mut sites: Vec<ProbeSite> = Vec::new();
    for function in allocator.functions {
        let Some(&(address, len)) = functions.get(function.name) else { continue };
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
