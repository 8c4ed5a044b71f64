//! Finding where the running kernel keeps the fields that the programs read.

use std::fs;

use anyhow::{Context, anyhow};
use btfparse::{Offset, Readable, TypeInformation, TypeVariant};
use memtrace_common::maps::KernelOffsets;

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

struct Bytes(Vec<u8>);

impl Readable for Bytes {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(btfparse::ErrorKind::EOF, "cut short"))?,
        );
        Ok(())
    }
}

pub fn kernel_offsets() -> anyhow::Result<KernelOffsets> {
    let bytes = Bytes(fs::read(PATH).with_context(|| format!("can't read {PATH}"))?);
    let types =
        TypeInformation::new(&bytes).map_err(|error| anyhow!("can't parse {PATH}: {}", error.message()))?;
    // Functions and variables share names with structs, so the index by name is of no use.
    let structs: hashbrown::HashMap<&str, u32> = (types.get().iter())
        .filter_map(|(&id, variant)| match variant {
            TypeVariant::Struct(found) => Some((found.name().as_deref()?, id)),
            _ => None,
        })
        .collect();
    KernelOffsets::resolve(|name, paths| {
        let find = |path: &&str| match types.offset_of(*structs.get(name)?, path) {
            Ok((_, Offset::ByteOffset(offset))) => Some(offset),
            _ => None,
        };
        paths.iter().find_map(find).with_context(|| {
            format!(
                "this kernel has no `{}` in `struct {name}`, so this version of memtrace can't run on it",
                paths[0]
            )
        })
    })
}
