//! Reading Python's code objects: telling them apart, and sending their names and line tables.

use memtrace_common::{
    hash::SEED,
    python::{Code, Interpreter, MAX_LOAD, Objects, part},
    record::{CodePiece, Header, flag, kind},
    recorder::entry,
};

use crate::{
    ring::{Ring, first_word},
    stack::fold,
};

/// The most that is sent of a name, and of a line table, as by the probes.
const MAX_NAME: u32 = 4 << 10;
const MAX_LINES: u32 = 1 << 20;

/// Of each record's text.
const PIECE_LEN: usize = 4096;

/// The largest object that Python's own allocator serves. Larger ones come from malloc.
pub const MAX_POOLED: usize = 512;

/// The process's own memory, read in place. Like tracemalloc, this relies on a thread's frames being sound whenever it allocates.
#[derive(Default)]
pub struct InPlace(u64);

fn could_be_object(address: u64) -> bool {
    address.is_multiple_of(8) && (1 << 16..memtrace_common::arch::ADDRESS_LIMIT).contains(&address)
}

impl Objects for InPlace {
    #[inline(always)]
    fn load(&mut self, address: u64, _: u32) -> bool {
        self.0 = address;
        could_be_object(address)
    }

    #[inline(always)]
    fn field(&self, offset: u32) -> u64 {
        if offset < MAX_LOAD {
            // SAFETY: the layout says that the loaded structure has this field.
            unsafe { ((self.0 + u64::from(offset)) as *const u64).read_unaligned() }
        } else {
            0
        }
    }

    #[inline(always)]
    fn fetch(&self, address: u64) -> Option<u64> {
        // SAFETY: see the type.
        could_be_object(address).then(|| unsafe { *(address as *const u64) })
    }
}

/// The contents of one of a code object's parts, and the bytes in each of its characters.
#[inline(always)]
fn contents(layout: &Interpreter, which: u32, address: u64) -> Option<(&'static [u8], u32)> {
    let mut object = InPlace::default();
    object.load(address, 0).then_some(())?;
    let text = layout.text(which, address, &object)?;
    let len = text.len.min(if which == part::LINES { MAX_LINES } else { MAX_NAME });
    // SAFETY: the object can't change, and lives as long as the frame.
    Some((unsafe { core::slice::from_raw_parts(text.data as *const u8, len as usize) }, text.width))
}

#[inline(always)]
fn hash_bytes(bytes: &[u8]) -> u64 {
    let mut lanes = [SEED, bytes.len() as u64];
    let mut add = |pair: &[u8; 16]| {
        let words: [u64; 2] = bytemuck::cast(*pair);
        lanes = [fold(lanes[0], words[0]), fold(lanes[1], words[1])];
    };
    bytes.as_chunks().0.iter().for_each(&mut add);
    match bytes.last_chunk() {
        Some(last) => add(last),
        None => add(&bytes.iter().fold(0u128, |all, &byte| all << 8 | u128::from(byte)).to_ne_bytes()),
    }
    fold(lanes[0], lanes[1])
}

/// Python caches the hash of a str once it has needed it, and holds -1 until then.
#[inline(always)]
fn hash_name(layout: &Interpreter, which: u32, address: u64) -> Option<u64> {
    match InPlace::default().fetch(address.wrapping_add(u64::from(layout.text_length) + 8))? {
        u64::MAX => {
            contents(layout, which, address).map(|(bytes, width)| hash_bytes(bytes) ^ u64::from(width))
        }
        cached => Some(cached),
    }
}

/// The hash of a long line table, as of the walk that last met it.
#[derive(Clone, Copy)]
pub struct LongTable {
    key: u64,
    walk: u64,
    hash: u64,
}

/// A hash of what names a code object's frames. Its address won't do, since that is soon used again. `walk` counts the
/// thread's walks.
#[inline(always)]
pub fn identify(
    layout: &Interpreter,
    code: &Code,
    walk: u64,
    long_tables: &mut [LongTable; 64],
) -> Option<u64> {
    let [name, file, lines] = code.parts;
    let (table, _) = contents(layout, part::LINES, lines)?;
    let table_hash = if table.len() <= MAX_POOLED {
        hash_bytes(table)
    } else {
        // Another table at this address would have come from malloc, and so after a walk that didn't meet this one. If
        // another thread has made it, its length and its ends tell it apart.
        let ends = fold(hash_bytes(&table[..32]), hash_bytes(&table[table.len() - 32..]));
        let key = fold(ends ^ table.len() as u64, lines);
        let known = &mut long_tables[(lines.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize];
        if known.key != key || known.walk + 1 < walk {
            known.key = key;
            known.hash = hash_bytes(table);
        }
        known.walk = walk;
        known.hash
    };
    let names = fold(hash_name(layout, part::NAME, name)? ^ SEED, hash_name(layout, part::FILE, file)?);
    Some(fold(fold(names, code.first_line.into()), table_hash))
}

/// Sends the parts of the code object with this id. `None` if there is no room.
pub fn send(
    ring: &mut Ring,
    time: u64,
    layout: &Interpreter,
    id: u64,
    parts: [u64; 3],
    first_line: u32,
) -> Option<()> {
    for (which, address) in (0..).zip(parts) {
        let (bytes, width) = contents(layout, which, address)?;
        for offset in (0..bytes.len().max(1)).step_by(PIECE_LEN) {
            let end = bytes.len().min(offset + PIECE_LEN);
            let len = size_of::<CodePiece>() + end - offset;
            ring.reserve(2 + len.div_ceil(8) as u64).then_some(())?;
            let flags = if end == bytes.len() { flag::LAST_PIECE } else { 0 };
            let header = Header { time: 0, image: 0, tid: 0, kind: kind::CODE_PIECE, flags };
            let piece = CodePiece {
                header,
                code: id,
                address,
                part: which,
                offset: offset as u32,
                width,
                first_line,
            };
            ring.put([first_word(entry::CODE, time), len as u64]);
            ring.put_bytes(bytemuck::bytes_of(&piece));
            ring.put_bytes(bytes.get(offset..end)?);
            ring.commit();
        }
    }
    Some(())
}
