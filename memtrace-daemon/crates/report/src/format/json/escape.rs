//! Writing JSON that is safe to print.

use std::io::{self, Write};

use serde::Serialize;

use crate::display::escape::is_control;

/// JSON requires only the ASCII control characters to be escaped, but a terminal acts on others too.
struct EscapeControls;

impl serde_json::ser::Formatter for EscapeControls {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, fragment: &str) -> io::Result<()> {
        if fragment.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(fragment.as_bytes());
        }
        fragment.chars().try_for_each(|c| {
            if is_control(c) { write!(out, "\\u{:04x}", c as u32) } else { write!(out, "{c}") }
        })
    }
}

/// Writes any value as one line of JSON that is safe to print on a terminal.
pub fn write_value(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    value.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, EscapeControls))?;
    writeln!(out)
}
