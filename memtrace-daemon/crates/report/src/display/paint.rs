//! Colour, for terminals whose users want it.

use std::{env, io::IsTerminal};

/// Numbered as in the terminal's escape sequence.
enum Style {
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// Whether text is coloured. By default it isn't.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paint(bool);

impl Paint {
    /// Colours if the stream is a terminal, unless `NO_COLOR` or `TERM` rules that out.
    pub fn for_stream(stream: &impl IsTerminal) -> Self {
        let declined = env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty());
        Self(stream.is_terminal() && !declined && env::var_os("TERM").is_some_and(|it| it != "dumb"))
    }

    /// Whether text is coloured.
    pub fn is_on(self) -> bool {
        self.0
    }

    fn with(self, style: Style, text: &str) -> String {
        if self.0 && !text.is_empty() { format!("\x1b[{}m{text}\x1b[0m", style as u8) } else { text.into() }
    }

    pub(crate) fn bold(self, text: &str) -> String {
        self.with(Style::Bold, text)
    }

    pub(crate) fn dim(self, text: &str) -> String {
        self.with(Style::Dim, text)
    }

    pub(crate) fn bad(self, text: &str) -> String {
        self.with(Style::Red, text)
    }

    pub(crate) fn good(self, text: &str) -> String {
        self.with(Style::Green, text)
    }

    pub(crate) fn warning(self, text: &str) -> String {
        self.with(Style::Yellow, text)
    }

    pub(crate) fn location(self, text: &str) -> String {
        self.with(Style::Cyan, text)
    }

    /// The first row of a table.
    pub(crate) fn header(self, titles: &[&str]) -> Vec<String> {
        titles.iter().map(|title| self.dim(title)).collect()
    }
}
