//! Finding where the running kernel keeps the fields that the programs read.
//!
//! aya keeps its BTF types private, and btfparse takes a quarter of a second to build all of the kernel's. We
//! need a few dozen fields, so this only notes where each type starts.

use std::{ffi::CStr, fs};

use anyhow::Context;
use memtrace_common::offsets::KernelOffsets;

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;

struct Btf<'a> {
    strings: &'a [u8],
    /// Each type's words: its name, its kind and count, its size or the type that it refers to, and the rest.
    types: Vec<&'a [u32]>,
}

fn kind(info: u32) -> u32 {
    (info >> 24) & 0x7f
}

impl<'a> Btf<'a> {
    fn parse(words: &'a [u32]) -> Option<Self> {
        let &[magic, header_len, types_at, types_len, strings_at, strings_len, ..] = words else {
            return None;
        };
        let section = |at: u32, len: u32| {
            let all: &[u8] = bytemuck::cast_slice(words);
            all.get(header_len as usize + at as usize..)?
                .get(..len as usize)
                .filter(|_| magic & 0xffff == 0xeb9f)
        };
        let mut rest: &[u32] = bytemuck::try_cast_slice(section(types_at, types_len)?).ok()?;
        // Type 0 is void.
        let mut types: Vec<&[u32]> = vec![&[0; 3]];
        while let [_, info, ..] = *rest {
            let count = info as usize & 0xff_ffff;
            let more = match kind(info) {
                1 | 14 | 17 => 1,
                2 | 7..=12 | 16 | 18 => 0,
                ARRAY => 3,
                6 | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                // A kind from the future: what we need is most likely before it.
                _ => break,
            };
            let this;
            (this, rest) = rest.split_at_checked(3 + more)?;
            types.push(this);
        }
        Some(Self { strings: section(strings_at, strings_len)?, types })
    }

    fn is_named(&self, name: u32, wanted: &str) -> bool {
        let found = self.strings.get(name as usize..).and_then(|rest| CStr::from_bytes_until_nul(rest).ok());
        found.is_some_and(|found| found.to_bytes() == wanted.as_bytes())
    }

    /// The type behind typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<&'a [u32]> {
        let found = *self.types.get(id as usize)?;
        if matches!(kind(found[1]), 8..=11 | 18) { self.resolve(found[2]) } else { Some(found) }
    }

    /// A member's offset and type. A number is an index into an array.
    fn member(&self, of: &[u32], name: &str) -> Option<(u32, &'a [u32])> {
        match kind(of[1]) {
            ARRAY => {
                let element = self.resolve(of[3])?;
                let size = if kind(element[1]) == POINTER { 8 } else { element[2] };
                Some((size.checked_mul(name.parse().ok()?)?, element))
            }
            STRUCT | UNION => of[3..].as_chunks().0.iter().find_map(|&[member, id, bits]| {
                let offset = (bits & 0xff_ffff) / 8;
                match member {
                    0 => self.member(self.resolve(id)?, name).map(|(inner, found)| (offset + inner, found)),
                    _ => self.is_named(member, name).then(|| Some((offset, self.resolve(id)?)))?,
                }
            }),
            _ => None,
        }
    }

    fn offset(&self, name: &str, path: &str) -> Option<u32> {
        let mut structs = self.types.iter().filter(|it| kind(it[1]) == STRUCT && self.is_named(it[0], name));
        structs.find_map(|&outer| {
            let descend =
                |(offset, of), name| self.member(of, name).map(|(inner, found)| (offset + inner, found));
            path.split('.').try_fold((0, outer), descend).map(|(offset, _)| offset)
        })
    }
}

pub fn kernel_offsets() -> anyhow::Result<KernelOffsets> {
    let bytes = fs::read(PATH).with_context(|| format!("can't read {PATH}"))?;
    let mut words = vec![0; bytes.len().div_ceil(4)];
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
    let btf = Btf::parse(&words).with_context(|| format!("can't parse {PATH}"))?;
    KernelOffsets::resolve(|name, paths| {
        // An empty path means that we can do without the field.
        paths
            .iter()
            .find_map(|path| if path.is_empty() { Some(0) } else { btf.offset(name, path) })
            .with_context(|| {
                format!(
                    "this kernel has no `{}` in `struct {name}`; it needs a later version of memtrace",
                    paths[0]
                )
            })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_members_through_unions_typedefs_and_arrays() {
        let strings = b"\0task\0a\0b\0\0\0";
        let task = 1;
        let a = 6;
        let b = 8;
        let types = [
            &[0, 2 << 24, 0][..],                               // 1: void *
            &[0, ARRAY << 24, 0, 1, 0, 2],                      // 2: void *[2]
            &[0, 8 << 24, 2],                                   // 3: a typedef of that
            &[0, UNION << 24 | 1, 16, b, 3, 0],                 // 4: union { b }
            &[task, 12 << 24, 0],                               // 5: a function of the same name
            &[task, STRUCT << 24 | 2, 32, a, 1, 64, 0, 4, 128], // 6: struct task { a; union }
        ]
        .concat();
        let len = 4 * types.len() as u32;
        let names: Vec<u32> = strings.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect();
        let words = [&[0x1_eb9f, 24, 0, len, len, strings.len() as u32], &types[..], &names].concat();
        let btf = Btf::parse(&words).unwrap();
        let found = ["a", "b", "b.1", "a.1", "c"].map(|path| btf.offset("task", path));
        assert_eq!(found, [Some(8), Some(16), Some(24), None, None]);
        assert!(Btf::parse(&words[..10]).is_none());
    }
}
