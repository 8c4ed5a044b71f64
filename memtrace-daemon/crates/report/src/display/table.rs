//! Tables of text, and the cells that go in them.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

/// A cell's width on a terminal, where the escape sequences of its colours take no room.
fn width_of(cell: &str) -> usize {
    let mut parts = cell.split('\x1b');
    let first = parts.next().map_or(0, str::width);
    first + parts.map(|part| part.split_once('m').map_or(0, |(_, text)| text.width())).sum::<usize>()
}

/// Writes `rows` with each column as wide as its widest cell. `alignments` has a character for each column:
/// `<` for left and `>` for right, as in `format!`.
pub fn write(out: &mut dyn Write, indent: usize, alignments: &str, rows: &[Vec<String>]) -> io::Result<()> {
    // A row's last cell may run on without widening its column, if it is aligned to the left.
    let width = |column: usize, right: bool| {
        let cells =
            rows.iter().filter(|row| right || column + 1 < row.len()).filter_map(|row| row.get(column));
        cells.map(|cell| width_of(cell)).max().unwrap_or(0)
    };
    let columns: Vec<_> =
        alignments.chars().enumerate().map(|(at, side)| (side == '>', width(at, side == '>'))).collect();
    for row in rows {
        let pad = |(cell, &(right, width)): (&String, &(bool, usize))| {
            let padding = " ".repeat(width.saturating_sub(width_of(cell)));
            if right { padding + cell } else { format!("{cell}{padding}") }
        };
        let line = row.iter().zip(&columns).map(pad).collect::<Vec<_>>().join("  ");
        writeln!(out, "{:indent$}{}", "", line.trim_end())?;
    }
    Ok(())
}

/// Cuts text to `width` characters. It leaves out the middle, since both ends of a name or a command line matter.
pub fn shorten(text: &str, width: usize) -> String {
    let len = text.chars().count();
    if len <= width {
        return text.into();
    }
    let head = width * 2 / 3;
    let tail = width - width * 2 / 3 - 1;
    text.chars().take(head).chain(['…']).chain(text.chars().skip(len - tail)).collect()
}

/// The values as a row of bars. The full block is not used, since it would touch the line above.
pub fn sparkline(values: &[u64]) -> String {
    const BARS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];
    let top = values.iter().copied().max().unwrap_or(0).max(1);
    values.iter().map(|&value| BARS[(value as f64 / top as f64 * 6.0).round() as usize]).collect()
}
