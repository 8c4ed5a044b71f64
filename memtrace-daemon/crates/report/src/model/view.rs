//! Choosing among a stack's counters.

use memtrace_proto::{Counters, Resolution, resolution::Accuracy};

/// An amount of memory. Amounts are ordered by their bytes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount {
    /// Its size.
    pub bytes: u64,
    /// How many blocks it has, or pages or ranges: see [`DomainKey::unit`](crate::domain::DomainKey::unit).
    pub count: u64,
}

impl Amount {
    /// The sum, which stops at the largest number in place of overflowing.
    pub fn saturating_add(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), count: self.count.saturating_add(other.count) }
    }
}

/// Which of a stack's figures a report is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum View {
    /// Allocated and not yet freed
    #[default]
    Live,
    /// Live at the moment when its process had the most
    Peak,
    /// Ever allocated
    Allocated,
    /// Freed almost at once
    Temporary,
}

impl View {
    /// Every view, in the order in which they are offered.
    pub const ALL: [Self; 4] = [Self::Live, Self::Peak, Self::Allocated, Self::Temporary];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Peak => "peak",
            Self::Allocated => "allocated",
            Self::Temporary => "temporary",
        }
    }

    /// What it measures, for use in a sentence.
    pub fn measure(self) -> &'static str {
        match self {
            Self::Live => "live bytes",
            Self::Peak => "bytes at each process's peak",
            Self::Allocated => "bytes allocated",
            Self::Temporary => "temporary bytes",
        }
    }

    /// How this view's figures for a window relate to the truth.
    pub(crate) fn accuracy(self, resolution: Option<Resolution>) -> Accuracy {
        let it = resolution.unwrap_or_default();
        match self {
            Self::Live => it.live(),
            Self::Peak => it.peak(),
            Self::Allocated | Self::Temporary => it.allocated(),
        }
    }

    /// Puts a mark before one of this view's figures if it is an estimate, or a bound.
    pub(crate) fn mark(self, estimated: bool, resolution: Option<Resolution>, figure: String) -> String {
        match self.accuracy(resolution) {
            Accuracy::Unspecified if !estimated => figure,
            Accuracy::AtLeast if !estimated => format!("≥{figure}"),
            Accuracy::AtMost if !estimated => format!("≤{figure}"),
            _ => format!("~{figure}"),
        }
    }

    /// Picks this view's figures. Absent counters count as 0.
    pub fn of(self, counters: impl Into<Option<Counters>>) -> Amount {
        let it = counters.into().unwrap_or_default();
        match self {
            Self::Live => Amount { bytes: it.live_bytes, count: it.live_count },
            Self::Peak => Amount { bytes: it.peak_bytes, count: it.peak_count },
            Self::Allocated => Amount { bytes: it.allocated_bytes, count: it.allocated_count },
            Self::Temporary => Amount { bytes: it.temporary_bytes, count: it.temporary_count },
        }
    }
}
