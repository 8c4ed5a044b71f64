//! The identity that the linker gives a file, and that its debug file shares.

use std::{fmt, path::PathBuf};

/// A GNU build id of a plausible length. It is shown in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BuildId(Box<[u8]>);

impl BuildId {
    /// `None` if it is too short to make a path of, or longer than any hash that a linker uses.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        (2..=64).contains(&bytes.len()).then(|| Self(bytes.into()))
    }

    /// From its hexadecimal form.
    pub fn parse(text: &str) -> Option<Self> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let (pairs, []) = text.as_bytes().as_chunks() else { return None };
        let bytes = pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8));
        Self::new(&bytes.collect::<Option<Vec<_>>>()?)
    }

    /// Where its debug file is in a folder such as `/usr/lib/debug`.
    pub(crate) fn debug_path(&self) -> PathBuf {
        let text = self.to_string();
        format!(".build-id/{}/{}.debug", &text[..2], &text[2..]).into()
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(out, "{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hexadecimal_digits_reach_a_path() {
        assert_eq!(BuildId::parse("0aFF10").unwrap().debug_path(), PathBuf::from(".build-id/0a/ff10.debug"));
        for text in ["", "ab", "abc", "../../", "+1+2", "ééé", &"ab".repeat(65)] {
            assert_eq!(BuildId::parse(text), None, "{text}");
        }
    }
}
