//! Just enough of Python's pickle format, protocol 2, to write plain data.
//!
//! serde-pickle can't refer back to a value, and a history that spelt out each event's frames would take
//! hundreds of megabytes.

use std::io::{self, Write};

use hashbrown::HashSet;

pub struct Pickler<'a> {
    out: &'a mut dyn Write,
    remembered: HashSet<u32>,
}

type Done = io::Result<()>;

impl<'a> Pickler<'a> {
    /// Writes a whole pickle, whose one value `value` writes.
    pub fn write(out: &'a mut dyn Write, value: impl FnOnce(&mut Self) -> Done) -> Done {
        out.write_all(b"\x80\x02")?;
        let mut pickler = Self { out, remembered: HashSet::new() };
        value(&mut pickler)?;
        pickler.out.write_all(b".")
    }

    pub fn text(&mut self, text: &str) -> Done {
        self.out.write_all(b"X")?;
        self.out.write_all(&(text.len() as u32).to_le_bytes())?;
        self.out.write_all(text.as_bytes())
    }

    pub fn number(&mut self, number: u64) -> Done {
        match i32::try_from(number) {
            Ok(small) => self.out.write_all(&[&b"J"[..], &small.to_le_bytes()].concat()),
            // PyTorch's visualizer reads at most eight bytes.
            Err(_) => self.out.write_all(&[&b"\x8a\x08"[..], &number.to_le_bytes()].concat()),
        }
    }

    pub fn flag(&mut self, flag: bool) -> Done {
        self.out.write_all(if flag { b"\x88" } else { b"\x89" })
    }

    /// Entries of a dict.
    pub fn numbers(&mut self, entries: &[(&str, u64)]) -> Done {
        entries.iter().try_for_each(|&(key, number)| self.text(key).and_then(|()| self.number(number)))
    }

    pub fn texts(&mut self, entries: &[(&str, &str)]) -> Done {
        entries.iter().try_for_each(|&(key, text)| self.text(key).and_then(|()| self.text(text)))
    }

    pub fn pair(&mut self, first: u64, second: u64) -> Done {
        self.number(first)?;
        self.number(second)?;
        self.out.write_all(b"\x86")
    }

    /// `entries` writes keys and values in turn.
    pub fn dict(&mut self, entries: impl FnOnce(&mut Self) -> Done) -> Done {
        self.out.write_all(b"}(")?;
        entries(self)?;
        self.out.write_all(b"u")
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut item: impl FnMut(&mut Self, T) -> Done,
    ) -> Done {
        self.out.write_all(b"](")?;
        items.into_iter().try_for_each(|each| item(self, each))?;
        self.out.write_all(b"e")
    }

    /// Writes `value` the first time that `key` is given, and a reference to it after that.
    pub fn shared(&mut self, key: u32, value: impl FnOnce(&mut Self) -> Done) -> Done {
        let first = self.remembered.insert(key);
        if first {
            value(self)?;
        }
        self.out.write_all(if first { b"r" } else { b"j" })?;
        self.out.write_all(&key.to_le_bytes())
    }
}
