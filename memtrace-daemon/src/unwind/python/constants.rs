//! Reading a str or a bytes that is built into an interpreter.

use std::fs::File;

use memtrace_common::python::{MAX_LOAD, Objects};
use memtrace_core::{
    file::{FileInfo, Python},
    question::Constant,
    stack::PythonText,
};

use crate::elf;

/// The start of an object, from a file.
struct Header(Vec<u8>);

impl Objects for Header {
    fn load(&mut self, _: u64, _: u32) -> bool {
        false
    }

    fn field(&self, offset: u32) -> u64 {
        self.0
            .get(offset as usize..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |word| u64::from_le_bytes(*word))
    }

    fn fetch(&self, _: u64) -> Option<u64> {
        None
    }
}

/// Answers [`Question::Constant`](memtrace_core::question::Question::Constant).
pub fn read_constant(file: &File, info: &FileInfo, constant: Constant) -> Option<PythonText> {
    let Python::Build(build) = &info.python else { return None };
    let read = |address, len: u32| elf::read_at(file, &info.segments, address, len.into());
    let text = build.interpreter.text(
        constant.part,
        constant.address,
        &Header(read(constant.address, MAX_LOAD)?),
    )?;
    Some(PythonText { bytes: read(text.data, text.len)?, width: text.width })
}
