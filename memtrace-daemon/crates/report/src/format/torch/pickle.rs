//! Just enough of Python's pickle format, protocol 2, to write plain data.
//!
//! serde-pickle can't refer back to a value, and a history that spelt out each event's frames would take
//! hundreds of megabytes.

use std::io::{self, Write};

use hashbrown::HashSet;

// The opcodes, named as in Python's pickletools.
const PROTO: u8 = 0x80;
const STOP: u8 = b'.';
const BINUNICODE: u8 = b'X';
const BININT: u8 = b'J';
const LONG1: u8 = 0x8a;
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const TUPLE2: u8 = 0x86;
const MARK: u8 = b'(';
const EMPTY_DICT: u8 = b'}';
const SETITEMS: u8 = b'u';
const EMPTY_LIST: u8 = b']';
const APPENDS: u8 = b'e';
const LONG_BINPUT: u8 = b'r';
const LONG_BINGET: u8 = b'j';

const PROTOCOL: u8 = 2;

pub struct Pickler<'a> {
    out: &'a mut dyn Write,
    /// The keys of the values that can be referred back to.
    memo: HashSet<u32>,
}

impl<'a> Pickler<'a> {
    /// Writes a whole pickle, whose one value `value` writes.
    pub fn write(out: &'a mut dyn Write, value: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        out.write_all(&[PROTO, PROTOCOL])?;
        let mut pickler = Self { out, memo: HashSet::new() };
        value(&mut pickler)?;
        pickler.out.write_all(&[STOP])
    }

    pub fn text(&mut self, text: &str) -> io::Result<()> {
        self.out.write_all(&[BINUNICODE])?;
        self.out.write_all(&(text.len() as u32).to_le_bytes())?;
        self.out.write_all(text.as_bytes())
    }

    pub fn number(&mut self, number: u64) -> io::Result<()> {
        match i32::try_from(number) {
            Ok(small) => self.out.write_all(&[&[BININT][..], &small.to_le_bytes()].concat()),
            // PyTorch's visualizer reads at most eight bytes.
            Err(_) => self.out.write_all(&[&[LONG1, 8][..], &number.to_le_bytes()].concat()),
        }
    }

    pub fn boolean(&mut self, value: bool) -> io::Result<()> {
        self.out.write_all(&[if value { NEWTRUE } else { NEWFALSE }])
    }

    /// Entries of a dict whose values are numbers.
    pub fn numbers(&mut self, entries: &[(&str, u64)]) -> io::Result<()> {
        entries.iter().try_for_each(|&(key, number)| self.text(key).and_then(|()| self.number(number)))
    }

    /// Entries of a dict whose values are strings.
    pub fn texts(&mut self, entries: &[(&str, &str)]) -> io::Result<()> {
        entries.iter().try_for_each(|&(key, text)| self.text(key).and_then(|()| self.text(text)))
    }

    pub fn pair(&mut self, first: u64, second: u64) -> io::Result<()> {
        self.number(first)?;
        self.number(second)?;
        self.out.write_all(&[TUPLE2])
    }

    /// `entries` writes keys and values in turn.
    pub fn dict(&mut self, entries: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        self.out.write_all(&[EMPTY_DICT, MARK])?;
        entries(self)?;
        self.out.write_all(&[SETITEMS])
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut item: impl FnMut(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.out.write_all(&[EMPTY_LIST, MARK])?;
        items.into_iter().try_for_each(|each| item(self, each))?;
        self.out.write_all(&[APPENDS])
    }

    /// Writes `value` the first time that `key` is given, and a reference to it after that.
    pub fn memoized(&mut self, key: u32, value: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        let first = self.memo.insert(key);
        if first {
            value(self)?;
        }
        self.out.write_all(&[if first { LONG_BINPUT } else { LONG_BINGET }])?;
        self.out.write_all(&key.to_le_bytes())
    }
}
