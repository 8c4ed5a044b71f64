//! Where a command's output goes: to standard output, or to the file of `-o`.

use std::{
    io::{self, BufWriter, IsTerminal, Write},
    path::Path,
};

use anyhow::{Context, ensure};
use memtrace_report::{Format, Paint};

use crate::{progress::Progress, shared::output::Output};

/// Writes to standard output. Unlike `println!`, it doesn't panic if that is closed.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).context("can't write the output")
}

pub enum Destination {
    Stdout,
    File(Output),
}

impl Destination {
    /// Fails if the file can't be written, before any time is spent on the report.
    pub fn new(path: Option<&Path>) -> anyhow::Result<Self> {
        Ok(match path.filter(|path| path.as_os_str() != "-") {
            Some(path) => Self::File(Output::check(path)?),
            None => Self::Stdout,
        })
    }

    /// The format that the file's name stands for, or text on standard output. `supported` converts it to one of the
    /// command's own formats, and `extensions` lists those for the error.
    pub fn guess_format<F>(
        &self,
        extensions: &str,
        supported: impl Fn(Format) -> Option<F>,
    ) -> anyhow::Result<F> {
        let (format, path) = match self {
            Self::Stdout => (Some(Format::Text), Path::new("-")),
            Self::File(output) => (Format::from_extension(output.path()), output.path()),
        };
        format.and_then(supported).with_context(|| {
            format!(
                "can't tell the format from the name {}. Add --format, or use {extensions}",
                path.display()
            )
        })
    }

    pub fn check_format(&self, format: Format) -> anyhow::Result<()> {
        let is_terminal = matches!(self, Self::Stdout) && io::stdout().is_terminal();
        ensure!(
            format.suits_terminal() || !is_terminal,
            "this format is not text for a terminal. Add -o FILE"
        );
        Ok(())
    }

    pub fn paint(&self) -> Paint {
        match self {
            Self::Stdout => Paint::for_stream(&io::stdout()),
            Self::File(_) => Paint::default(),
        }
    }

    pub fn write(
        self,
        progress: Progress,
        contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let Self::File(output) = self else {
            // The progress line would get into the report, or a pager's screen.
            drop(progress);
            return print(contents);
        };
        progress.stage(&format!("Writing {}", output.path().display()));
        // The file may be a pipe. A reader that stops early is no more an error there than on standard output.
        let mut pipe_closed = false;
        let written = output.write(|out| {
            contents(out)
                .and_then(|()| out.flush())
                .inspect_err(|error| pipe_closed = error.kind() == io::ErrorKind::BrokenPipe)
        });
        if pipe_closed { Ok(()) } else { Ok(written?) }
    }
}
