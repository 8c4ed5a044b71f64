//! Finding out whether a file holds an allocator.

use std::{
    cell::LazyCell,
    fs::File,
    ops::{ControlFlow, Range},
    sync::Arc,
};

use hashbrown::HashSet;
use memtrace_common::{
    record::report,
    site::{ProbeSite, Site, manner, role},
};
use memtrace_core::file::{Allocators, Part};
use object::{Object, ObjectSection};

use super::{
    catalogue::{
        self, ANY_ALLOCATOR, Allocator, DYNAMIC_LINKER, Function, GLIBC, GO_SECTION, JEMALLOC, JEMALLOC_BINS,
        JEMALLOC_SUFFIX, TORCH_ALLOCATOR, TRACES, VALGRIND,
    },
    inlining::inlined_slow_paths,
    sites::{Code, Returns},
};
use crate::{
    elf::{self, Class, Elf, Symbols},
    files::{OpenFile, Unreadable},
};

/// How many copies of jemalloc one file may have.
const MAX_PREFIXES: usize = 4;

const ONLY_RESIDENT: &str = "The resident domain has its pages";

/// What a part of the file holds. The first call reads it.
pub fn allocators_in(file: &Arc<OpenFile>, part: Part) -> Result<Arc<Allocators>, Unreadable> {
    if let Some(found) = file.allocators[part as usize].get() {
        return Ok(found.clone());
    }
    // Most of the work is to read the symbols, and whoever wants the heap's part wants the other too.
    let parts = Part::traced(part == Part::Heap);
    let wanted = Vec::from_iter(parts.clone());
    for (part, found) in
        parts.zip(file.read(move |contents, _| inspect_parts(contents, &wanted, Returns::ByProbe))?)
    {
        file.allocators[part as usize].get_or_init(|| found.into());
    }
    Ok(file.allocators[part as usize].get().cloned().unwrap_or_default())
}

/// Whether the symbols of a file name an allocator of each [`Part`]. This is much quicker than [`inspect`].
pub fn has_markers(file: &File) -> [bool; 2] {
    let check = |elf: &Elf| {
        let tables = Symbols::select(elf, file, catalogue::may_matter)?;
        Some([Part::Heap, Part::Devices].map(|part| !present(elf, &tables, part).is_empty()))
    };
    elf::with(file, check).unwrap_or_default()
}

/// The allocators in one part of a file, and the instructions to probe for them.
pub fn inspect(file: &File, part: Part, returns: Returns) -> Allocators {
    inspect_parts(file, &[part], returns).pop().unwrap_or_default()
}

fn inspect_parts(file: &File, parts: &[Part], returns: Returns) -> Vec<Allocators> {
    let found = elf::with(file, |elf| {
        let tables = Symbols::select(elf, file, catalogue::may_matter)?;
        let code = Code { file, elf, segments: elf::segments(elf), returns };
        Some(parts.iter().map(|&part| inspect_elf(&code, &tables, part)).collect())
    });
    found.unwrap_or_else(|| {
        let why = "its tables of symbols are damaged or too large, so it is not known whether it has one";
        let refusal = (elf::class(file) == Some(Class::Bits64)).then(|| why.to_owned());
        parts.iter().map(|_| Allocators { refusal: refusal.clone(), ..Allocators::default() }).collect()
    })
}

fn has(tables: &[Symbols], name: &str) -> bool {
    tables.iter().any(|symbols| symbols.find(name).is_some())
}

/// From 3.13 Python has a mimalloc of its own, which it calls by private ways. A note tells of it.
fn is_pythons(elf: &Elf, allocator: &str) -> bool {
    allocator == "mimalloc" && elf.section_by_name(".PyRuntime").is_some()
}

/// The allocators that a file's symbols name, each with the prefix of its functions.
fn present(elf: &Elf, tables: &[Symbols], part: Part) -> Vec<(&'static Allocator, String)> {
    let plain = catalogue::allocators(part).iter();
    let plain =
        plain.filter(|it| it.markers.iter().any(|marker| has(tables, marker)) && !is_pythons(elf, it.name));
    let prefixes =
        tables.iter().filter(|_| part == Part::Heap).flat_map(|symbols| symbols.prefixes(JEMALLOC_SUFFIX));
    let mut prefixes: Vec<_> = prefixes.filter(|prefix| !prefix.is_empty()).take(64).collect();
    prefixes.sort_unstable();
    prefixes.dedup();
    // A wrapper that somebody has given such a name has no other half.
    prefixes.retain(|prefix| has(tables, &format!("{prefix}mallocx")));
    plain.map(|it| (it, String::new())).chain(prefixes.into_iter().map(|it| (&JEMALLOC, it.into()))).collect()
}

fn inspect_elf(code: &Code, tables: &[Symbols; 2], part: Part) -> Allocators {
    let mut found = Allocators::default();
    let mut present = present(code.elf, tables, part);
    if present.iter().filter(|(_, prefix)| !prefix.is_empty()).count() > MAX_PREFIXES {
        found.refusal = Some(format!("it has more than {MAX_PREFIXES} copies of jemalloc"));
        present.retain(|(_, prefix)| prefix.is_empty());
    }
    found.is_glibc = matches!(&present[..], [(only, _)] if only.name == GLIBC.name);
    let index = LazyCell::new(|| Symbols::index(tables));
    let mut is_malloc_refused = false;
    for (allocator, prefix) in &present {
        // Those with no prefix have the same functions, and the first one's are those that are called.
        if is_malloc_refused && prefix.is_empty() {
            continue;
        }
        let find = |name: &str| match name.contains('*') {
            true => tables.iter().find_map(|symbols| symbols.find(name)),
            // C++'s operators take no prefix, and are then somebody else's.
            false => index.get(format!("{prefix}{name}").as_bytes()).cloned(),
        };
        let functions = allocator.functions().map(|function| (*function, find(function.name))).collect();
        match sites_of(code, tables, allocator, prefix, functions) {
            Ok(sites) => add_sites(&mut found, allocator, sites),
            Err(why) => {
                found.refusal = Some(why);
                is_malloc_refused |= part == Part::Heap && prefix.is_empty();
            }
        }
    }
    if part == Part::Devices && !present.is_empty() {
        found.torch_allocator = tables.iter().find_map(|it| it.find(TORCH_ALLOCATOR)).map(|it| it.start);
    }
    if part == Part::Heap && found.refusal.is_none() {
        found.refusal =
            unknown_malloc(code.elf, tables, &present).or_else(|| hidden_allocator(code, tables, &present));
    }
    found
}

/// The error says why the allocator can't be probed.
fn sites_of(
    code: &Code,
    tables: &[Symbols],
    allocator: &Allocator,
    prefix: &str,
    mut functions: Vec<(Function, Option<Range<u64>>)>,
) -> Result<Vec<ProbeSite>, String> {
    if let Some(slow_paths) = inlined_slow_paths(code, tables, allocator, prefix) {
        let (table, most) = JEMALLOC_BINS;
        let has_usual_sizes = tables
            .iter()
            .find_map(|it| it.find_ending(prefix, table))
            .is_some_and(|it| it.end - it.start <= most);
        let sites =
            allocator.slow_paths.as_ref().and_then(|it| it.for_large_blocks).filter(|_| has_usual_sizes);
        let sites = sites.ok_or(format!("{}'s fast paths are inlined. {ONLY_RESIDENT}", allocator.name))?;
        functions.extend(sites.iter().map(|&site| catalogue::function("", site)).zip(slow_paths));
        functions.iter_mut().for_each(|(function, _)| function.site.manner |= manner::LARGE_ONLY);
    }
    code.sites(&functions).ok_or("where its functions return can't be found".into())
}

fn add_sites(found: &mut Allocators, allocator: &Allocator, sites: Vec<ProbeSite>) {
    let is_trace = |site: Site| {
        site.role == role::REPORT && matches!(site.shape, report::TRACE | report::TRACE_WITH_POOL)
    };
    found.torch_without_trace |=
        allocator.functions().any(|it| is_trace(it.site)) && !sites.iter().any(|it| is_trace(it.site));
    found.large_only |= sites.iter().any(|it| it.site.manner & manner::LARGE_ONLY != 0);
    let mut taken: HashSet<_> = found.sites.iter().map(|it| it.file_offset).collect();
    found.sites.extend(sites.into_iter().filter(|site| taken.insert(site.file_offset)));
}

fn unknown_malloc(elf: &Elf, tables: &[Symbols; 2], present: &[(&Allocator, String)]) -> Option<String> {
    let is_linker = || has(tables, DYNAMIC_LINKER) && elf.imports().is_ok_and(|imports| imports.is_empty());
    // What a library keeps to itself takes nobody's place.
    let has_malloc = has(if elf::is_program(elf) { tables } else { &tables[..1] }, ANY_ALLOCATOR);
    (has_malloc && present.iter().all(|(_, prefix)| !prefix.is_empty()) && !is_linker())
        .then(|| "it is none of glibc's, musl's, jemalloc, tcmalloc and mimalloc".into())
}

/// Such a program still calls the C library's malloc now and then, so its heap would look small and healthy.
fn hidden_allocator(code: &Code, tables: &[Symbols], present: &[(&Allocator, String)]) -> Option<String> {
    if has(tables, VALGRIND) {
        return Some("valgrind runs a translated copy of the program, in which no probe fires".into());
    }
    if code.elf.section_by_name(GO_SECTION).is_some() {
        return Some(format!("Go's runtime has an allocator of its own. {ONLY_RESIDENT}"));
    }
    let constants = code.elf.section_by_name(".rodata").filter(|_| Symbols::count(code.elf) == 0)?;
    let (start, len) = constants.file_range()?;
    let mut traces = TRACES.map(|(name, message)| (name, message, false));
    elf::scan(code.file, start..start.checked_add(len)?, 64, |_, piece| {
        traces
            .iter_mut()
            .for_each(|(_, message, found)| *found |= memchr::memmem::find(piece, message).is_some());
        ControlFlow::Continue(())
    });
    // memtrace itself has all the messages.
    if traces.iter().all(|(_, _, found)| *found) {
        return None;
    }
    let is_hidden =
        |name: &&str| present.iter().all(|(it, _)| it.name != *name) && !is_pythons(code.elf, name);
    let hidden: Vec<_> = traces.iter().filter(|it| it.2).map(|it| it.0).filter(is_hidden).collect();
    (!hidden.is_empty())
        .then(|| format!("it has {} linked in, and no symbols. {ONLY_RESIDENT}", hidden.join(" and ")))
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
            let finding = inspect(&File::open(path).unwrap(), Part::Heap, Returns::ByProbe);
            assert_eq!(finding.refusal, None, "{path}");
            found.extend((!finding.sites.is_empty()).then_some((path, finding.sites)));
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
