//! Preparing untrusted text for the page.

use crate::display::escape::printable;

/// Untrusted text with its control characters spelled out, cut to a length that a page can show.
pub fn page_text(text: &str) -> String {
    const MAX_BYTES: usize = 2000;
    let end = text.floor_char_boundary(MAX_BYTES);
    printable(&text[..end]).into_owned() + if end < text.len() { "…" } else { "" }
}
