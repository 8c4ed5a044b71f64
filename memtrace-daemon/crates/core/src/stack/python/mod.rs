//! Turning the code objects and bytecode offsets that the kernel sends into Python's functions and lines.

mod code;
mod lines;

pub use self::code::{Codes, Function, PythonText};
