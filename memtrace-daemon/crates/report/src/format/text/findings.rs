//! The findings that a report opens with.

use std::io::{self, Write};

use memtrace_proto::Info;

use crate::display::{escape::printable, paint::Paint};

/// Lines are filled up to this width.
const WIDTH: usize = 100;

/// Writes an empty line and then the findings, or the sentence that there are none. It writes nothing if nobody has
/// looked for them.
pub fn write(info: &Info, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    let Some(found) = &info.findings else { return Ok(()) };
    if found.findings.is_empty() {
        return writeln!(out, "\n{}", printable(&found.all_clear));
    }
    writeln!(out, "\n{}", paint.bold("Findings"))?;
    for (rank, finding) in (1..).zip(&found.findings) {
        let number = format!("{rank}. ");
        let options = textwrap::Options::new(WIDTH)
            .initial_indent(&number)
            .subsequent_indent("   ")
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        writeln!(out, "{}", textwrap::fill(&printable(&finding.text), options))?;
    }
    Ok(())
}
