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

    /// Writes what the guest has added to the file. If there is a label, an unfinished line is held back.
    pub fn forward(&mut self, mut to: impl Write) -> io::Result<()> {
        let Some(label) = &self.label else { return io::copy(&mut self.file, &mut to).map(drop) };
        self.file.read_to_end(&mut self.pending)?;
        let whole = self.pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let lines = Vec::from_iter(self.pending.drain(..whole));
        let mut lines = lines.split_inclusive(|&byte| byte == b'\n');
        lines.try_for_each(|line| to.write_all(&[label.as_bytes(), line].concat()))
    }

    /// Writes the unfinished line that has been held back, if there is one.
    pub fn finish(mut self, to: impl Write) -> io::Result<()> {
        if !self.pending.is_empty() {
            self.pending.push(b'\n');
        }
        self.forward(to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_whole_lines_and_loses_no_unfinished_one() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let mut relay = Relay::create(file.path(), Some("6.1")).unwrap();
        let mut out = Vec::new();
        for text in ["one\ntw", "o\nthree"] {
            file.write_all(text.as_bytes()).unwrap();
            relay.forward(&mut out).unwrap();
        }
        relay.finish(&mut out).unwrap();
        assert_eq!(out, b"[6.1] one\n[6.1] two\n[6.1] three\n");
    }
}
