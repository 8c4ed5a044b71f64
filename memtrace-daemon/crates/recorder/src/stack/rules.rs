//! Working out unwind rules from the loaded libraries' `.eh_frame`, and remembering them.

use core::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, Register, RegisterRule, UnwindContextStorage,
    UnwindSection, UnwindTableRow,
};
use memtrace_common::{
    PAGE_SIZE,
    arch::{Rule, base},
    dwarf,
};

use crate::{imports::FoundObject, linker};

/// An object with no more entries than this, or than one in so many bytes, was built without `.eh_frame`, and has only
/// those of the C library's start-up code. Its rules may be in a `.debug_frame`, which is not loaded.
const FEWEST_ENTRIES: u64 = 6;
const SPARSEST: u64 = 16 << 10;

const CACHE_BITS: u32 = 15;

/// By address. Threads share it with no lock: the first word is the key xor the rule, so a torn entry is a miss.
static CACHE: [[AtomicU64; 2]; 1 << CACHE_BITS] = [const { [AtomicU64::new(0), AtomicU64::new(0)] }; _];

/// A Bloom filter of the objects that the cache has had rules for.
static OBJECTS: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];

/// Part of every key. It changes when one of those is unloaded, since other code may take its addresses.
static LAYOUT: AtomicU64 = AtomicU64::new(memtrace_common::hash::SEED);

/// Room for the registers that ordinary code saves. gimli copies rows on the stack, so more would take too much of that.
pub struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); dwarf::SAVED_REGISTERS];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

pub type Context = gimli::UnwindContext<usize, Storage>;

/// Names the present layout of the process's code.
#[inline(always)]
pub fn layout() -> u64 {
    LAYOUT.load(Acquire)
}

fn bit_of(object: u64) -> (&'static AtomicU64, u64) {
    let hash = object.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (&OBJECTS[(hash >> 58) as usize], 1 << (hash >> 52 & 63))
}

/// Takes note that the dynamic linker is freeing a block. It frees an object's `link_map` after it has unmapped the
/// object, and before it can load another.
pub fn note_unload(block: u64) {
    let (word, bit) = bit_of(block);
    if word.load(Relaxed) & bit != 0 {
        LAYOUT.store(memtrace_common::hash::mix(layout(), block), Release);
    }
}

/// `None` if a return probe has replaced the frame's address, which only the kernel can undo, or as for [`read`].
#[inline(always)]
pub fn find(layout: u64, pc: u64, context: &mut Context) -> Option<Rule> {
    let key = layout ^ pc;
    let entry = &CACHE[(pc.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHE_BITS)) as usize];
    let bits = entry[1].load(Relaxed);
    if entry[0].load(Relaxed) ^ bits == key {
        return Some(Rule::from_bits(bits));
    }
    learn(entry, key, pc, context).map(Rule::from_bits)
}

#[cold]
#[inline(never)]
fn learn(entry: &[AtomicU64; 2], key: u64, pc: u64, context: &mut Context) -> Option<u64> {
    // Generated code is not remembered, since a library can come to lie where it was.
    let Some(object) = linker::find(pc) else {
        let is_trampoline = pc.wrapping_add(1).is_multiple_of(PAGE_SIZE as u64);
        return (!is_trampoline).then_some(Rule::new(base::FRAME_POINTER, 0).to_bits());
    };
    let (word, bit) = bit_of(object.link_map as u64);
    if word.load(Relaxed) & bit == 0 {
        word.fetch_or(bit, Relaxed);
    }
    let bits = read(&object, pc, context)?.to_bits();
    entry[0].store(key ^ bits, Relaxed);
    entry[1].store(bits, Relaxed);
    Some(bits)
}

/// `None` if it takes the daemon: the object has no index to its unwind information or lacks most of that, or the rows are too large.
fn read(object: &FoundObject, pc: u64, context: &mut Context) -> Option<Rule> {
    // Nothing says where either section ends. Like the C++ runtime, we trust their contents not to lead outside.
    // SAFETY: see above.
    let from = |address: u64| unsafe { core::slice::from_raw_parts(address as *const u8, 1 << 40) };
    (object.unwind_index != 0).then_some(())?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(object.unwind_index);
    let index = EhFrameHdr::new(from(object.unwind_index), LittleEndian).parse(&bases, 8).ok()?;
    let address = index.eh_frame_ptr().direct().ok()?;
    let section = dwarf::eh_frame(from(address));
    let bases = bases.set_eh_frame(address);
    let Ok(entry) = index.table()?.fde_for_address(&section, &bases, pc, EhFrame::cie_from_offset) else {
        let guess = dwarf::rule_without_row(pc, entry_point(object));
        let enough = (object.end.wrapping_sub(object.start) / SPARSEST).max(FEWEST_ENTRIES);
        let has_most = matches!(index.table()?.iter(&bases).nth(enough as usize), Ok(Some(_)));
        return (has_most || guess.base == base::OUTERMOST).then_some(guess);
    };
    if entry.is_signal_trampoline() {
        return Some(Rule::new(base::SIGNAL, 0));
    }
    let row = entry.unwind_info_for_address(&section, &bases, context, pc).ok()?;
    Some(dwarf::rule(row, &section, pc).unwrap_or(Rule::new(base::UNKNOWN, 0)))
}

fn entry_point(object: &FoundObject) -> u64 {
    // SAFETY: an object's first page is mapped, and holds its ELF header unless its linker was told otherwise.
    let (header, base) = unsafe { (&*(object.start as *const libc::Elf64_Ehdr), (*object.link_map).base) };
    if header.e_ident.starts_with(b"\x7fELF") && header.e_entry != 0 {
        base.wrapping_add(header.e_entry)
    } else {
        0
    }
}
