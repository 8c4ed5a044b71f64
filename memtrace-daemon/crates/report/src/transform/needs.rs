//! How an output format tells the transforms what to do for it.

use memtrace_proto::Snapshot;

use super::error::Error;

/// What an output format needs of its data. A [`Format`](crate::Format) or a [`DiffFormat`](crate::DiffFormat)
/// converts into it.
#[derive(Clone, Copy)]
pub struct Needs {
    /// Keep a single domain. A flame graph adds up all that it is given, and domains count the same bytes.
    pub(crate) one_domain: bool,
    /// Hide the frames that `--frames` doesn't ask for.
    pub(crate) folded_frames: bool,
    /// Leave `--top` to the format, which also sums the stacks that it doesn't show.
    pub(crate) every_stack: bool,
    /// Refuse `--merge-workers`. The addresses of several processes don't fit in one map of memory.
    pub(crate) separate_processes: bool,
    /// Record a gap if stacks may have been left out, since later reports will be made from the output.
    pub(crate) gap_if_filtered: bool,
    /// Look for findings, and put them in the header.
    pub(crate) findings: bool,
    /// Unless `--view` is given, rank the stacks of a job that has ended by its peak.
    pub(crate) opens_on_peak: bool,
    /// Give every stack samples, so that the reader can choose a window.
    pub(crate) samples: bool,
    /// The format's own check of the result, before anything is written.
    pub(crate) check: fn(&Snapshot) -> Result<(), Error>,
}

impl Needs {
    pub(crate) const NONE: Self = Self {
        one_domain: false,
        folded_frames: false,
        every_stack: false,
        separate_processes: false,
        gap_if_filtered: false,
        findings: false,
        opens_on_peak: false,
        samples: false,
        check: |_| Ok(()),
    };

    /// The same, without the work of looking for findings.
    pub fn without_findings(self) -> Self {
        Self { findings: false, ..self }
    }
}
