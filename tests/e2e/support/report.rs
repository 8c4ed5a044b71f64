//! The JSON report, read as a user's program would read it.

use std::collections::BTreeSet;

use serde::{Deserialize, Deserializer};

#[derive(Debug, Deserialize)]
pub struct Report {
    pub lost_events: u64,
    /// Empty in a listing, whose JSON has null.
    #[serde(deserialize_with = "or_empty")]
    pub findings: Vec<Finding>,
    pub window: Option<serde_json::Value>,
    pub folded: Folded,
    pub processes: Vec<Process>,
}

fn or_empty<'a, D: Deserializer<'a>>(json: D) -> Result<Vec<Finding>, D::Error> {
    Option::deserialize(json).map(Option::unwrap_or_default)
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub kind: String,
    pub processes: Vec<ProcessRef>,
    pub bytes: u64,
    pub text: String,
    pub frames: Vec<Frame>,
    pub own_frame: Option<usize>,
}

impl Finding {
    /// The function of the line that it names.
    pub fn own_function(&self) -> Option<&str> {
        self.frames[self.own_frame?].function.as_deref()
    }
}

#[derive(Debug, Deserialize)]
pub struct ProcessRef {
    pub pid: u32,
}

#[derive(Debug, Deserialize)]
pub struct Folded {
    pub processes: u64,
    pub gaps: Vec<Gap>,
    pub domains: Vec<Domain>,
}

#[derive(Debug, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub parent_pid: u32,
    pub command: Vec<String>,
    pub label: Option<String>,
    pub state: String,
    pub exited: bool,
    pub exit_code: Option<u32>,
    pub exit_signal: Option<u32>,
    pub heap_source: Option<String>,
    pub lost_events: u64,
    pub gaps: Vec<Gap>,
    pub notes: Vec<Gap>,
    pub domains: Vec<Domain>,
    pub peak_rss_bytes: Option<u64>,
    pub footprint: Option<Footprint>,
    pub cgroup: Option<String>,
    pub container_id: Option<String>,
    pub unit: Option<String>,
    pub job: Option<String>,
    #[serde(default)]
    pub oom_killed: bool,
}

#[derive(Debug, Deserialize)]
pub struct Footprint {
    pub rss_bytes: u64,
    pub pss_bytes: Option<u64>,
    pub heap_live_bytes: Option<u64>,
    pub heap_untouched_bytes: u64,
    pub allocator_unused_bytes: u64,
    pub pinned_bytes: Option<u64>,
    pub other_private_bytes: u64,
    pub inherited_bytes: u64,
    pub shared_bytes: u64,
    pub file_bytes: u64,
    pub unexplained_bytes: i64,
}

#[derive(Debug, Deserialize)]
pub struct Gap {
    pub kind: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Counters {
    pub live_bytes: u64,
    pub live_count: u64,
    pub peak_bytes: u64,
    pub allocated_bytes: u64,
    pub allocated_count: u64,
    pub temporary_bytes: u64,
    pub temporary_count: u64,
    pub failed_count: u64,
}

#[derive(Debug, Deserialize)]
pub struct Timeline {
    pub max_bytes: Vec<u64>,
    pub end_bytes: Vec<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Domain {
    pub domain: String,
    #[serde(flatten)]
    pub counters: Counters,
    pub estimated: bool,
    pub unknown_frees: u64,
    pub timeline: Option<Timeline>,
    pub stacks: Vec<Stack>,
    pub device: Option<String>,
    pub reserved_bytes: Option<u64>,
    pub unseen_bytes: Option<u64>,
    pub largest_free_bytes: Option<u64>,
    pub out_of_memory: Vec<OutOfMemory>,
    #[serde(default)]
    pub pins: Vec<Pin>,
}

#[derive(Debug, Deserialize)]
pub struct Pin {
    pub pinned_bytes: u64,
    pub live_bytes: u64,
    pub frames: Vec<Frame>,
}

#[derive(Debug, Deserialize)]
pub struct OutOfMemory {
    pub requested_bytes: u64,
    pub frames: Vec<Frame>,
    pub stacks: Vec<LiveStack>,
}

#[derive(Debug, Deserialize)]
pub struct LiveStack {
    pub live_bytes: u64,
}

#[derive(Debug, Deserialize)]
pub struct Stack {
    #[serde(flatten)]
    pub counters: Counters,
    pub timeline: Timeline,
    pub kind: Option<String>,
    pub by_frame_pointers: bool,
    pub truncated: bool,
    pub truncation: Option<String>,
    pub frames: Vec<Frame>,
}

#[derive(Debug, Deserialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: Option<String>,
    pub offset: Option<u64>,
    pub build_id: Option<String>,
    pub inlined: bool,
    pub internal: bool,
    pub kind: String,
}

fn sum<'a>(stacks: impl IntoIterator<Item = &'a Stack>) -> Counters {
    stacks.into_iter().map(|stack| stack.counters).fold(Counters::default(), |a, b| Counters {
        live_bytes: a.live_bytes + b.live_bytes,
        live_count: a.live_count + b.live_count,
        peak_bytes: a.peak_bytes + b.peak_bytes,
        allocated_bytes: a.allocated_bytes + b.allocated_bytes,
        allocated_count: a.allocated_count + b.allocated_count,
        temporary_bytes: a.temporary_bytes + b.temporary_bytes,
        temporary_count: a.temporary_count + b.temporary_count,
        failed_count: a.failed_count + b.failed_count,
    })
}

impl Report {
    /// Also checks what must hold in every report.
    pub fn parse(json: &str) -> Self {
        let report: Self = serde_json::from_str(json).unwrap();
        for domain in report.processes.iter().flat_map(|process| &process.domains) {
            assert_eq!(sum(&domain.stacks), domain.counters, "the stacks must sum to their domain");
            let timeline = domain.timeline.as_ref().unwrap();
            let highest = *timeline.max_bytes.iter().max().unwrap_or(&0);
            // An interval that lies across a window's edge has a maximum that is only a bound.
            let is_bound = report.window.is_some() && highest > domain.counters.peak_bytes;
            assert!(highest == domain.counters.peak_bytes || is_bound, "{highest} in {:?}", domain.counters);
            for stack in &domain.stacks {
                assert_eq!(stack.timeline.end_bytes.last().unwrap_or(&0), &stack.counters.live_bytes);
                let mut modules = stack.frames.iter().filter_map(|frame| frame.module.as_deref());
                assert!(!modules.any(|module| module.contains("libmemtrace_recorder")), "{stack:#?}");
            }
        }
        report
    }

    /// The heap's stacks, in any process, in which `function` called the allocator.
    pub fn stacks(&self, function: &str) -> Vec<&Stack> {
        self.processes.iter().flat_map(|process| process.stacks(function)).collect()
    }

    pub fn by(&self, function: &str) -> Counters {
        sum(self.stacks(function))
    }

    /// Each process's [`Process::source`].
    pub fn sources(&self) -> Vec<&str> {
        self.processes.iter().map(Process::source).collect()
    }

    pub fn gap_kinds(&self) -> Vec<&str> {
        let gaps = self.processes.iter().flat_map(|process| &process.gaps);
        gaps.map(|gap| &*gap.kind).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

impl Process {
    /// Its `heap_source`, or "null".
    pub fn source(&self) -> &str {
        self.heap_source.as_deref().unwrap_or("null")
    }

    pub fn heap(&self) -> &Domain {
        self.domain("heap", None)
    }

    pub fn domain(&self, name: &str, device: Option<&str>) -> &Domain {
        let found = self.domains.iter().find(|it| it.domain == name && it.device.as_deref() == device);
        found.unwrap_or_else(|| panic!("no domain {name} on {device:?}; the gaps are {:?}", self.gaps))
    }

    pub fn stacks(&self, function: &str) -> Vec<&Stack> {
        self.heap().stacks.iter().filter(|stack| stack.functions().first() == Some(&function)).collect()
    }

    pub fn by(&self, function: &str) -> Counters {
        sum(self.stacks(function))
    }
}

impl Domain {
    /// The stacks that pass through `function`.
    pub fn through(&self, function: &str) -> Vec<&Stack> {
        self.stacks.iter().filter(|stack| stack.functions().contains(&function)).collect()
    }

    pub fn under(&self, function: &str) -> Counters {
        sum(self.through(function))
    }
}

impl Stack {
    /// Innermost first.
    pub fn functions(&self) -> Vec<&str> {
        self.frames.iter().map(|frame| frame.function.as_deref().unwrap_or("?")).collect()
    }
}
