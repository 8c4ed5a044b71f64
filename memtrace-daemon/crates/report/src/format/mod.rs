//! Writing reports, with a file or a folder for each format.
//!
//! A new format needs its module, a variant of [`Format`], and an arm in each `match` here.

mod chrome;
pub mod event;
mod folded;
mod html;
pub mod json;
mod pprof;
#[cfg(test)]
mod tests;
pub mod text;
mod torch;

use std::{
    io::{self, Write},
    path::Path,
};

use memtrace_proto::{Snapshot, file};

use crate::transform::{diff::Diff, needs::Needs, selection::Selection};

/// A way to write a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The process tree and the largest stacks
    Text,
    /// Everything, for programs
    Json,
    /// One line for each stack, for flame graph tools
    Folded,
    /// A gzipped profile for pprof
    Pprof,
    /// One page that works offline
    Html,
    /// The pickle that PyTorch's memory visualizer reads
    Torch,
    /// A trace for Perfetto
    Chrome,
    /// A file that `memtracectl report` reads
    Snapshot,
}

impl Format {
    /// The format that a file's name stands for.
    pub fn from_extension(path: &Path) -> Option<Self> {
        match &*path.extension()?.to_str()?.to_ascii_lowercase() {
            "txt" | "text" => Some(Self::Text),
            "json" => Some(Self::Json),
            "folded" | "collapsed" => Some(Self::Folded),
            "pprof" | "prof" => Some(Self::Pprof),
            "gz" if path.file_stem()?.as_encoded_bytes().ends_with(b".pb") => Some(Self::Pprof),
            "html" | "htm" => Some(Self::Html),
            "pickle" | "pkl" => Some(Self::Torch),
            "memtrace" => Some(Self::Snapshot),
            _ => None,
        }
    }

    /// Whether the output is plain text, and so fit to print on a terminal.
    pub fn suits_terminal(self) -> bool {
        match self {
            Self::Text | Self::Json | Self::Folded | Self::Chrome => true,
            Self::Pprof | Self::Html | Self::Torch | Self::Snapshot => false,
        }
    }

    /// Whether the output shows the trace's gaps. If it doesn't, the user needs to hear of them some other way.
    pub fn shows_gaps(self) -> bool {
        match self {
            Self::Text | Self::Json | Self::Html | Self::Snapshot => true,
            Self::Folded | Self::Pprof | Self::Torch | Self::Chrome => false,
        }
    }
}

impl From<Format> for Needs {
    fn from(format: Format) -> Self {
        let for_people = Self { folded_frames: true, findings: true, opens_on_peak: true, ..Self::NONE };
        match format {
            Format::Text => Self { every_stack: true, ..for_people },
            Format::Json => Self { findings: true, ..Self::NONE },
            Format::Folded | Format::Pprof => Self { folded_frames: true, one_domain: true, ..Self::NONE },
            Format::Html => Self { samples: true, ..for_people },
            Format::Torch => Self { separate_processes: true, check: torch::check, ..Self::NONE },
            Format::Chrome => Self { separate_processes: true, ..Self::NONE },
            Format::Snapshot => Self { gap_if_filtered: true, ..Self::NONE },
        }
    }
}

/// Writes a snapshot. Call [`Selection::apply`] on it first, with the same format.
pub fn write(
    snapshot: Snapshot,
    format: Format,
    selection: &Selection,
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Text => text::write(&snapshot, selection, out),
        Format::Json => json::write(&snapshot, out),
        Format::Folded => folded::write(&snapshot, selection.view(), out),
        Format::Pprof => pprof::write(&snapshot, selection.view(), out),
        Format::Html => html::write(&snapshot, selection, out),
        Format::Torch => torch::write(&snapshot, out),
        Format::Chrome => chrome::write(&snapshot, out),
        Format::Snapshot => file::write(snapshot, out),
    }
}

/// A way to write a [`Diff`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DiffFormat {
    /// The totals, then the stacks that grew and shrank most
    Text,
    /// Every stack that changed, for programs
    Json,
    /// Each stack with both of its figures, for a differential flame graph
    Folded,
    /// One page that works offline
    Html,
}

impl From<DiffFormat> for Format {
    fn from(format: DiffFormat) -> Self {
        match format {
            DiffFormat::Text => Self::Text,
            DiffFormat::Json => Self::Json,
            DiffFormat::Folded => Self::Folded,
            DiffFormat::Html => Self::Html,
        }
    }
}

impl From<DiffFormat> for Needs {
    fn from(format: DiffFormat) -> Self {
        Self { findings: false, opens_on_peak: false, ..Format::from(format).into() }
    }
}

/// Writes a diff that was made with the same format and selection.
pub fn write_diff(
    diff: &Diff,
    format: DiffFormat,
    selection: &Selection,
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        DiffFormat::Text => text::write_diff(diff, selection, out),
        DiffFormat::Json => json::write_diff(diff, out),
        DiffFormat::Folded => folded::write_diff(diff, out),
        DiffFormat::Html => html::write_diff(diff, selection, out),
    }
}
