//! Python's frames, and turning the code objects and bytecode offsets that the kernel sends into functions and lines.

mod code;
mod frames;
mod lines;

pub use self::{
    code::{Codes, Function, PythonText},
    frames::{PythonFrame, PythonStack},
};
