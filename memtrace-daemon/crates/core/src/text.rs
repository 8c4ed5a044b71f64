//! Turning a traced process's bytes into text.

use std::{fmt::Write, path::Path};

/// The most of one name or path that is kept. Names of C++ templates can run to megabytes.
const MAX_NAME: usize = 8192;

/// The most of a command line that is kept.
pub const MAX_ARGUMENTS: usize = 32_768;

/// Bytes that are not UTF-8 become `\xNN`, so that different names stay different.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// A name, cut short with an ellipsis if it is huge.
pub fn name(name: &str) -> String {
    match name.floor_char_boundary(MAX_NAME) {
        end if end < name.len() => format!("{}…", &name[..end]),
        _ => name.into(),
    }
}

/// A path as text, cut short like a [`name`].
pub fn path(path: &Path) -> String {
    name(&from_bytes(path.as_os_str().as_encoded_bytes()))
}

/// A command line whose arguments each end with a NUL. If it was `cut`, the last one is an ellipsis.
pub fn arguments(bytes: &[u8], cut: bool) -> Vec<String> {
    let bytes = bytes.strip_suffix(&[0]).unwrap_or(bytes);
    let whole = bytes.split(|&byte| byte == 0).map(from_bytes).filter(|_| !bytes.is_empty());
    whole.chain(cut.then(|| "…".into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_keep_empty_ones_and_bad_bytes() {
        assert_eq!(arguments(b"a b\0\0caf\xe9\0\0", false), ["a b", "", "caf\\xe9", ""]);
        assert_eq!(arguments(b"a\0lo", true), ["a", "lo", "…"]);
        assert!(arguments(b"", false).is_empty());
    }

    #[test]
    fn a_huge_name_is_cut_between_characters() {
        let cut = name(&"語".repeat(10_000));
        assert!(cut.len() <= MAX_NAME + 3 && cut.ends_with("語…"));
    }
}
