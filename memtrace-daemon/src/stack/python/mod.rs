//! Python frames: recognizing an interpreter, and turning the kernel's code objects and offsets into names and
//! lines.

mod code;
mod inspect;
mod layout;
mod lines;

pub use self::{
    code::{Codes, Function},
    inspect::{Build, Finding, inspect},
};
