//! The verdict of `check`.

use std::io::{self, Write};

use memtrace_proto::{LineShare, Verdict, verdict::Outcome};

use crate::{
    display::{
        escape::printable,
        paint::Paint,
        table::{self, shorten},
        units::{bytes, signed_bytes},
    },
    model::frame,
};

fn row(line: &LineShare) -> Vec<String> {
    let size = match line.baseline_bytes {
        Some(before) => {
            let gain = i64::try_from(line.bytes.saturating_sub(before)).unwrap_or(i64::MAX);
            format!("{}, to {}", signed_bytes(gain), bytes(line.bytes))
        }
        None => bytes(line.bytes),
    };
    let function = line.frame.as_ref().map_or("[no stack]".into(), frame::function);
    let location = line.frame.as_ref().and_then(frame::location).unwrap_or_default();
    vec![size, shorten(&printable(&function), 70), shorten(&printable(&location), 60)]
}

/// Writes each limit with its figure and, unless it holds, the lines that are responsible.
pub fn write_verdict(verdict: &Verdict, paint: Paint, out: &mut dyn Write) -> io::Result<()> {
    for result in &verdict.results {
        let outcome = match result.outcome() {
            Outcome::Passed => paint.good("ok"),
            Outcome::Failed => paint.bad("FAILED"),
            Outcome::Unknown | Outcome::Unspecified => paint.warning("CAN'T TELL"),
        };
        writeln!(
            out,
            "{outcome} --{}: {}",
            printable(&result.limit).replace('_', "-"),
            printable(&result.text)
        )?;
        table::write(out, 4, "><<", &Vec::from_iter(result.lines.iter().map(row)))?;
    }
    verdict
        .notes
        .iter()
        .try_for_each(|note| writeln!(out, "{}", paint.dim(&format!("Note: {}", printable(note)))))
}
