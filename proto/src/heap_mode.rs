//! The names that the fields `heap_mode` and the option `--heap` can hold.

/// How a process's heap is traced, cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum HeapMode {
    /// No probes on malloc
    Off,
    /// Estimates from some of the calls
    Sampled,
    /// Every call, with its stack
    Exact,
}

impl HeapMode {
    /// Whether malloc is probed.
    pub fn is_on(self) -> bool {
        self != Self::Off
    }

    /// Its name in messages and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Sampled => "sampled",
            Self::Exact => "exact",
        }
    }

    /// The mode that has this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Off, Self::Sampled, Self::Exact].into_iter().find(|mode| mode.name() == name)
    }
}
