//! Colour, for terminals whose users want it.

use std::{env, io::IsTerminal};

/// Whether text is coloured. By default it isn't.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paint(bool);

impl Paint {
    pub fn for_stream(stream: &impl IsTerminal) -> Self {
        let declined = env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty());
        Self(stream.is_terminal() && !declined && env::var_os("TERM").is_some_and(|it| it != "dumb"))
    }

    pub fn is_on(self) -> bool {
        self.0
    }

    fn with(self, code: u8, text: &str) -> String {
        if self.0 && !text.is_empty() { format!("\x1b[{code}m{text}\x1b[0m") } else { text.into() }
    }

    pub fn bold(self, text: &str) -> String {
        self.with(1, text)
    }

    pub fn dim(self, text: &str) -> String {
        self.with(2, text)
    }

    pub fn bad(self, text: &str) -> String {
        self.with(31, text)
    }

    pub fn good(self, text: &str) -> String {
        self.with(32, text)
    }

    pub fn warning(self, text: &str) -> String {
        self.with(33, text)
    }

    pub fn place(self, text: &str) -> String {
        self.with(36, text)
    }

    /// The first row of a table.
    pub fn header(self, titles: &[&str]) -> Vec<String> {
        titles.iter().map(|title| self.dim(title)).collect()
    }
}
