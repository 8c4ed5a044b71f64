//! Finding out whether a file holds an allocator.

use std::{cell::LazyCell, fs::File, ops::Range};

use memtrace_common::{
    record::report,
    site::{Site, role},
};
use object::{Object, ObjectSection};

use super::{
    catalogue::{
        self, ANY_ALLOCATOR, Allocator, DYNAMIC_LINKER, GO_SECTION, JEMALLOC, JEMALLOC_SUFFIX, TRACES,
    },
    sites::{Code, ProbeSite},
};
use crate::{
    elf::{self, Elf, Segments, Symbols},
    process::Part,
};

/// A library with more symbols than this is only searched for what it exports.
const MAX_SYMBOLS: usize = 200_000;

/// How much of a file's constant data is searched for an allocator's messages.
const MAX_SEARCH: u64 = 32 << 20;

#[derive(Default)]
pub struct Finding {
    pub sites: Vec<ProbeSite>,
    /// Why it has an allocator that can't be probed.
    pub refusal: Option<String>,
    pub torch_without_trace: bool,
}

/// With `by_ret`, returns are to be seen at `ret` instructions, and not by return probes.
pub fn inspect(file: &File, part: Part, by_ret: bool) -> Finding {
    elf::with(file, |elf| Some(inspect_elf(&Code { file, elf, segments: Segments::of(elf), by_ret }, part)))
        .unwrap_or_default()
}

/// Whether the file looks able to switch stacks from a timer's handler. If that interrupts a call that has a return
/// probe, the kernel kills the process.
pub fn preempts(file: &File) -> bool {
    let imports_both = |elf: &Elf| {
        let symbols = Symbols::exported(elf);
        let imports =
            |names: &[&str]| symbols.imports().any(|name| names.iter().any(|it| it.as_bytes() == name));
        Some(imports(&["swapcontext", "setcontext"]) && imports(&["setitimer", "timer_create", "ualarm"]))
    };
    elf::with(file, imports_both).unwrap_or(false)
}

fn inspect_elf(code: &Code, part: Part) -> Finding {
    let (elf, allocators) = (code.elf, catalogue::allocators(part));
    let exported = Symbols::exported(elf);
    let is_in = |allocator: &Allocator, symbols: &Symbols| {
        allocator.markers.iter().any(|it| symbols.find(it).is_some())
    };
    // What is linked in statically is not exported. The full table of a huge library is not worth reading for that.
    let worth_reading = elf::is_program(elf)
        || allocators.iter().any(|it| is_in(it, &exported))
        || Symbols::count(elf) < MAX_SYMBOLS;
    let tables: Vec<_> = [exported].into_iter().chain(worth_reading.then(|| Symbols::all(elf))).collect();
    let has = |name: &str| tables.iter().any(|symbols| symbols.find(name).is_some());
    // From 3.13 Python has a mimalloc of its own, which it calls by private ways. A note tells of it.
    let is_python = elf.section_by_name(".PyRuntime").is_some();

    let present = allocators
        .iter()
        .filter(|it| it.markers.iter().any(|&it| has(it) && !(is_python && it == "mi_malloc")));
    let mut present: Vec<_> = present.map(|allocator| (allocator, String::new())).collect();
    let prefixes =
        tables.iter().filter(|_| part == Part::Heap).flat_map(|symbols| symbols.prefixes(JEMALLOC_SUFFIX));
    for prefix in prefixes.filter(|prefix| !prefix.is_empty() && has(&format!("{prefix}mallocx"))).take(4) {
        present.push((&JEMALLOC, prefix.into()));
    }

    let index = LazyCell::new(|| Symbols::index(&tables));
    let mut finding = Finding::default();
    for (allocator, prefix) in &present {
        let find = |name: &str| -> Option<Range<u64>> {
            match name.contains('*') {
                true => tables.iter().find_map(|symbols| symbols.find(name)),
                // C++'s operators take no prefix, and are then somebody else's.
                false => index.get(format!("{prefix}{name}").as_bytes()).cloned(),
            }
        };
        let Some(sites) = code.sites(allocator, &find) else {
            finding.refusal = Some("where its functions return can't be found".into());
            continue;
        };
        let is_trace = |site: Site| site.role == role::REPORT && site.shape == report::TRACE;
        finding.torch_without_trace |=
            allocator.functions().any(|it| is_trace(it.site)) && !sites.iter().any(|it| is_trace(it.site));
        for site in sites {
            if finding.sites.iter().all(|other| other.file_offset != site.file_offset) {
                finding.sites.push(site);
            }
        }
    }
    if part == Part::Heap && present.iter().all(|(_, prefix)| !prefix.is_empty()) {
        let is_linker = has(DYNAMIC_LINKER) && elf.imports().is_ok_and(|imports| imports.is_empty());
        let has_malloc =
            if elf::is_program(elf) { has(ANY_ALLOCATOR) } else { tables[0].find(ANY_ALLOCATOR).is_some() };
        if has_malloc && !is_linker {
            finding.refusal = Some("it is none of glibc's, musl's, jemalloc, tcmalloc and mimalloc".into());
        } else if present.is_empty() && !is_python {
            finding.refusal = hidden_allocator(code.file, elf);
        }
    }
    finding
}

/// Such a program still calls the C library's malloc now and then, so its heap would look small and healthy.
fn hidden_allocator(file: &File, elf: &Elf) -> Option<String> {
    if elf.section_by_name(GO_SECTION).is_some() {
        return Some("Go's runtime has an allocator of its own. The resident domain has its pages".into());
    }
    let constants = elf.section_by_name(".rodata").filter(|_| Symbols::count(elf) == 0)?;
    let constants = Segments::of(elf).read(file, constants.address(), constants.size().min(MAX_SEARCH))?;
    // memtrace itself has all the messages.
    match TRACES
        .iter()
        .filter(|(_, message)| memchr::memmem::find(&constants, message).is_some())
        .collect::<Vec<_>>()[..]
    {
        [(name, _)] => {
            Some(format!("it has {name} linked in, and no symbols. The resident domain has its pages"))
        }
        _ => None,
    }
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
            let finding = inspect(&File::open(path).unwrap(), Part::Heap, false);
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
