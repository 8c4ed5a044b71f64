//! Finding out whether a file holds an allocator, and where to probe it.

use std::{fs::File, ops::Range};

use memtrace_common::{
    maps::{Site, role},
    record::report,
};
use object::Object;

use super::{
    catalogue::{ALLOCATORS, ANY_ALLOCATOR, Allocator, DYNAMIC_LINKER, REFUSAL, RETURN},
    x86_64,
};
use crate::{
    elf::{self, Elf, Segments, Symbols},
    process::Holds,
    stack::UnwindTable,
};

/// More than any allocator's function is long.
const MAX_FUNCTION_LEN: u64 = 64 << 10;

/// A library with more symbols than this is only searched for what it exports.
const MAX_SYMBOLS: usize = 200_000;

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

/// What to probe, and how.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub skip_heap: bool,
    /// Returns are seen at `ret` instructions, and not by return probes.
    pub by_ret: bool,
}

#[derive(Default)]
pub struct Finding {
    pub holds: Holds,
    pub sites: Vec<ProbeSite>,
    /// Why it has an allocator that can't be probed.
    pub refusal: Option<&'static str>,
}

pub fn inspect(file: &File, options: Options) -> Finding {
    elf::with(file, |elf| Some(inspect_elf(file, elf, options))).unwrap_or_default()
}

fn inspect_elf(file: &File, elf: &Elf, options: Options) -> Finding {
    let exported = Symbols::exported(elf);
    let is_in = |allocator: &Allocator, symbols: &Symbols| {
        allocator.markers.iter().any(|it| symbols.find(it).is_some())
    };
    // What is linked in statically is not exported. The full table of a huge library is not worth reading for that.
    let all = (elf::is_program(elf)
        || ALLOCATORS.iter().any(|it| is_in(it, &exported))
        || Symbols::count(elf) < MAX_SYMBOLS)
        .then(|| Symbols::all(elf));
    let find = |name: &str| exported.find(name).or_else(|| all.as_ref()?.find(name));
    let has_malloc = !options.skip_heap
        && (exported.find(ANY_ALLOCATOR).is_some()
            || (elf::is_program(elf) && find(ANY_ALLOCATOR).is_some()));

    let (mut finding, segments) = (Finding::default(), Segments::of(elf));
    let present =
        ALLOCATORS.iter().filter(|allocator| allocator.markers.iter().any(|marker| find(marker).is_some()));
    for allocator in present.filter(|allocator| has_malloc || !allocator.is_heap()) {
        finding.holds.heap |= allocator.is_heap();
        let Some(sites) = sites(file, &segments, allocator, &find, options.by_ret) else {
            finding.refusal = Some("where its functions return can't be found");
            continue;
        };
        let is_trace = |site: Site| site.role == role::REPORT && site.shape == report::TRACE;
        finding.holds.torch_without_trace |= allocator.functions.iter().any(|it| is_trace(it.site))
            && !sites.iter().any(|it| is_trace(it.site));
        finding.sites.extend(sites);
    }
    let is_linker =
        || find(DYNAMIC_LINKER).is_some() && elf.imports().is_ok_and(|imports| imports.is_empty());
    if has_malloc && !finding.holds.heap && !is_linker() {
        (finding.holds.heap, finding.refusal) = (true, Some("only glibc's malloc can be traced"));
    }
    finding
}

fn sites(
    file: &File,
    segments: &Segments,
    allocator: &Allocator,
    find: &dyn Fn(&str) -> Option<Range<u64>>,
    by_ret: bool,
) -> Option<Vec<ProbeSite>> {
    let read = |range: &Range<u64>| {
        segments.read(file, range.start, (range.end - range.start).min(MAX_FUNCTION_LEN))
    };
    let table = if by_ret || allocator.functions.iter().any(|it| it.site.by_ret != 0) {
        Some(UnwindTable::read(file)?)
    } else {
        None
    };
    let (mut entries, mut returns) = (Vec::new(), Vec::new());
    for function in allocator.functions {
        let Some(range) = find(function.name).filter(|_| !function.fallback || entries.is_empty()) else {
            continue;
        };
        let code = read(&range)?;
        if let Some(refusals) = function.forwards.then(|| x86_64::refusals(&code)).flatten() {
            entries.extend(refusals.into_iter().map(|offset| (range.start + offset, REFUSAL)));
            continue;
        }
        let site = Site { by_ret: u8::from(by_ret) | function.site.by_ret, ..function.site };
        entries.push((range.start + x86_64::cheap_site(&code, site).unwrap_or(0), site));
        // A function can end in its cold part, or in another that it jumps to.
        if let Some(table) = table.as_ref().filter(|_| has_result(site) && site.by_ret != 0) {
            let on_return = Site { domain: site.domain, ..RETURN };
            let is_stub = |target| segments.read(file, target, 16).is_some_and(|code| x86_64::is_stub(&code));
            for part in table.reach(range, read, |target| !is_stub(target)) {
                let code = read(&part)?;
                returns.extend(
                    x86_64::returns(&code).into_iter().map(|offset| (part.start + offset, on_return)),
                );
                // Where a jump through the linkage table ends, we can't see.
                for jump in
                    x86_64::jumps_out(&code, part.start).into_iter().filter(|jump| is_stub(jump.target))
                {
                    (function.clears && !jump.conditional).then_some(())?;
                    returns.push((jump.from, Site { block: 0, ..on_return }));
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
            let finding = inspect(&File::open(path).unwrap(), Options::default());
            assert_eq!(finding.refusal, None, "{path}");
            found.extend(finding.holds.heap.then_some((path, finding.sites)));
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
