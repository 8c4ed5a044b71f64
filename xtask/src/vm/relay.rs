//! Passing on what a guest writes to a shared file.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

pub struct Relay {
    file: File,
    /// Goes before each line. Without one, bytes are passed on as they come.
    label: Option<String>,
    pending: Vec<u8>,
}

impl Relay {
    pub fn create(path: &Path, label: Option<&str>) -> io::Result<Self> {
        File::create(path)?;
        Ok(Self { file: File::open(path)?, label: label.map(|it| format!("[{it}] ")), pending: Vec::new() })
    }

    /// Writes what is new. An unfinished line waits, unless `is_last`.
    pub fn pass(&mut self, mut to: impl Write, is_last: bool) -> io::Result<()> {
        let Some(label) = &self.label else { return io::copy(&mut self.file, &mut to).map(drop) };
        self.file.read_to_end(&mut self.pending)?;
        if is_last && self.pending.last().is_some_and(|&last| last != b'\n') {
            self.pending.push(b'\n');
        }
        let whole = self.pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let lines = Vec::from_iter(self.pending.drain(..whole));
        let mut lines = lines.split_inclusive(|&byte| byte == b'\n');
        lines.try_for_each(|line| to.write_all(&[label.as_bytes(), line].concat()))
    }
}
