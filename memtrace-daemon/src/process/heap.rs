//! The ways in which a process's heap can be traced.

use memtrace_common::maps::heap;

/// Cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum HeapMode {
    /// No probes on malloc
    Off,
    /// Estimates from some of the calls
    Sampled,
    /// Every call, with its stack
    Exact,
    /// Probes whose programs do nothing: the floor that the benchmark measures against
    #[value(hide = true)]
    Floor,
}

impl HeapMode {
    /// One of [`heap`].
    pub fn code(self) -> u32 {
        match self {
            Self::Off => heap::OFF,
            Self::Sampled => heap::SAMPLED,
            Self::Exact | Self::Floor => heap::EXACT,
        }
    }

    pub fn from_code(code: u32) -> Self {
        match code {
            heap::EXACT => Self::Exact,
            heap::SAMPLED => Self::Sampled,
            _ => Self::Off,
        }
    }

    pub fn is_on(self) -> bool {
        self != Self::Off
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Sampled => "sampled",
            Self::Exact => "exact",
            Self::Floor => "floor",
        }
    }
}
