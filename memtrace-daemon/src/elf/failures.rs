//! Telling a file that could not be read from one that is malformed.
//!
//! The parsers report both in the same way. But a malformed file holds no allocator, while one whose server has failed may.

use std::{cell::Cell, io};

thread_local! {
    static HAS_FAILED: Cell<bool> = const { Cell::new(false) };
}

/// Passes on the result of a read. A malformed file can name any offset, so the end of the file is no failure.
pub(super) fn noted<T>(result: io::Result<T>) -> io::Result<T> {
    result.inspect_err(|error| {
        if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput) {
            HAS_FAILED.set(true);
        }
    })
}

/// The result of `work`, unless one of its reads through this module's parent has failed.
pub fn unless_reads_fail<T>(work: impl FnOnce() -> T) -> Option<T> {
    HAS_FAILED.set(false);
    Some(work()).filter(|_| !HAS_FAILED.get())
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::elf;

    #[test]
    fn a_file_that_is_no_elf_file_has_been_read_and_one_that_gives_errors_has_not() {
        let text = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&text, [b'x'; 200]).unwrap();
        let write_only = File::options().write(true).open(&text).unwrap();
        let is_elf = |file| unless_reads_fail(|| elf::with(file, |_| Some(())).is_some());
        assert_eq!([is_elf(text.as_file()), is_elf(&write_only)], [Some(false), None]);
    }
}
