//! Finding out whether link-time optimization has put an allocator's fast paths into its callers.

use std::ops::{ControlFlow, Range};

use hashbrown::HashSet;
use object::{Object, ObjectSection, SectionKind};

use super::{
    catalogue::{Allocator, SlowPaths},
    sites::Code,
};
use crate::{
    arch,
    elf::{self, Symbols},
};

/// This much of an entry of the procedure linkage table names its slot. Each starts at a multiple of half of it.
const STUB_LEN: usize = 16;

/// If code that is not the allocator's own calls one of its slow paths: the addresses of each that the file has.
pub fn inlined_slow_paths(
    code: &Code,
    tables: &[Symbols],
    allocator: &Allocator,
    prefix: &str,
) -> Option<Vec<Option<Range<u64>>>> {
    let SlowPaths { names, own, .. } = allocator.slow_paths.as_ref()?;
    let functions = || tables.iter().flat_map(Symbols::functions);
    let find = |end: &&str| tables.iter().find_map(|symbols| symbols.find_ending(prefix, end));
    let slow_paths: Vec<_> = names.iter().map(find).collect();
    let mut targets: Vec<_> = slow_paths.iter().flatten().map(|range| range.start).collect();
    if targets.is_empty() {
        return None;
    }
    let slots = slots_of(code, &targets);
    targets.extend(stubs_of(code, &slots));

    let probed: HashSet<_> = allocator.functions().map(|it| it.name.as_bytes()).collect();
    let is_own = |name: &[u8]| {
        // The compiler's copies and cold parts have a suffix.
        let plain = name.split(|&byte| byte == b'.').next().unwrap_or(name);
        probed.contains(plain.strip_prefix(prefix.as_bytes()).unwrap_or(plain))
            || own.iter().any(|part| memchr::memmem::find(name, part.as_bytes()).is_some())
    };
    let own: Vec<_> = functions().filter(|(name, _)| is_own(name)).map(|(_, range)| range).collect();
    // Constants can share the code's segment, and any of them can look like a call.
    let constants = Vec::from_iter(code.elf.sections().filter(|it| it.kind() != SectionKind::Text));
    let is_constant = |address: u64| {
        constants.iter().any(|it| it.address() != 0 && address.wrapping_sub(it.address()) < it.size())
    };
    let mut is_inlined = false;
    for (addresses, offset) in code.segments.code() {
        let range = offset..offset.saturating_add(addresses.end - addresses.start);
        elf::scan(code.file, range, arch::LONGEST_CALL, |start, piece| {
            let mut calls = arch::possible_calls(piece, addresses.start + (start - offset), &targets, &slots);
            is_inlined |=
                calls.any(|call| !is_constant(call) && !own.iter().any(|function| function.contains(&call)));
            if is_inlined { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
    }
    is_inlined.then_some(slow_paths)
}

/// Where the dynamic linker stores the addresses of these functions, if the file exports them.
fn slots_of(code: &Code, functions: &[u64]) -> Vec<u64> {
    let is_wanted = |relocation: &object::Relocation| {
        elf::import_of(code.elf, relocation)
            .and_then(|(_, own)| own)
            .is_some_and(|own| functions.contains(&own.start))
    };
    let relocations = code.elf.dynamic_relocations().into_iter().flatten();
    relocations.filter(|(_, relocation)| is_wanted(relocation)).map(|(slot, _)| slot).collect()
}

/// The entries of the procedure linkage table that jump through those slots.
fn stubs_of(code: &Code, slots: &[u64]) -> Vec<u64> {
    let mut stubs = Vec::new();
    for name in [".plt", ".plt.sec", ".plt.got"].into_iter().filter(|_| !slots.is_empty()) {
        let Some(section) = code.elf.section_by_name(name) else { continue };
        let bytes = section.data().unwrap_or_default();
        for offset in (0..bytes.len()).step_by(STUB_LEN / 2) {
            let address = section.address().wrapping_add(offset as u64);
            let stub = &bytes[offset..bytes.len().min(offset + STUB_LEN)];
            stubs.extend(arch::stub_slot(stub, address).filter(|slot| slots.contains(slot)).map(|_| address));
        }
    }
    stubs
}
