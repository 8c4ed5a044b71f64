//! Findings: the few plain sentences that a report opens with.
//!
//! Each kind has a file with a function `find`, which reads a [`Digest`]. A wrong finding is worse than none, so each
//! file's tests have healthy programs that look alike.

mod copy_on_write;
mod fragmentation;
mod gpu_fragmentation;
mod holders;
mod leak;
mod out_of_memory;
mod python_objects;
mod sentence;
mod shares;
mod spike;
mod unnamed;

use std::{cmp::Reverse, collections::BTreeSet};

use memtrace_proto::{self as proto, Findings, Packed, Snapshot};
use regex_lite::Regex;

pub use self::unnamed::hint as jit_hint;
use super::{digest::Digest, leaks::MIN_TRACED_NS};
use crate::model::{domain::is_of_pages, process::program};

/// The most that a report opens with.
const MAX_FINDINGS: usize = 5;

/// The function that looks for each kind.
const FINDERS: &[fn(&Digest) -> Vec<Finding>] = &[
    out_of_memory::find,
    leak::find,
    python_objects::find,
    fragmentation::find,
    copy_on_write::find,
    gpu_fragmentation::find,
    spike::find,
];

/// What a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    OutOfMemory,
    Leak,
    PythonObjects,
    Fragmentation,
    CopyOnWrite,
    GpuFragmentation,
    Spike,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::OutOfMemory => "out_of_memory",
            Self::Leak => "leak",
            Self::PythonObjects => "python_objects",
            Self::Fragmentation => "fragmentation",
            Self::CopyOnWrite => "copy_on_write",
            Self::GpuFragmentation => "gpu_fragmentation",
            Self::Spike => "spike",
        }
    }
}

/// One thing that stands out. Its indexes are into the digest.
#[derive(Clone, Debug)]
struct Finding {
    kind: Kind,
    /// At least one, the most affected first.
    processes: Vec<u32>,
    /// The domain of the first process that shows it best.
    domain: Option<u32>,
    /// What is at stake.
    bytes: u64,
    /// The size, the process, the line and a next step. It has untrusted names, as they are.
    text: String,
    /// The stack whose own line the text names.
    stack: Option<u32>,
}

impl Finding {
    /// A failure comes first. Then size decides, but what grows will come to more, and a spike is over.
    fn importance(&self) -> (bool, u64) {
        let weight = match self.kind {
            // One that names its line is the more useful, and often the cause of one that can't.
            Kind::Leak | Kind::PythonObjects if self.stack.is_none() => 16,
            Kind::Leak | Kind::PythonObjects => 64,
            Kind::OutOfMemory | Kind::Fragmentation | Kind::CopyOnWrite | Kind::GpuFragmentation => 8,
            Kind::Spike => 1,
        };
        (self.kind == Kind::OutOfMemory, self.bytes.saturating_mul(weight))
    }

    /// Whether it only tells part of what `other` does about the same line. A table that doubles makes a spike each
    /// time, and is the lesser part of the objects that it keeps.
    fn repeats(&self, other: &Self, digest: &Digest) -> bool {
        let is_part = matches!(
            (self.kind, other.kind),
            (Kind::Spike, Kind::Leak | Kind::PythonObjects | Kind::Fragmentation)
                | (Kind::Leak, Kind::PythonObjects)
        );
        let line = |it: &Self| it.stack.map(|stack| holders::line_of(digest, stack));
        is_part
            && self.bytes / 2 <= other.bytes
            && other.processes.contains(&self.processes[0])
            // What a spike has freed is pinned by the blocks of another line.
            && (other.kind == Kind::Fragmentation || line(self).is_some_and(|own| Some(own) == line(other)))
    }

    /// `hints` are those that have been given so far.
    fn into_message(self, digest: &Digest, hints: &mut BTreeSet<String>) -> proto::Finding {
        let snapshot = &digest.snapshot;
        let processes = Vec::from_iter(self.processes.iter().map(|&it| &snapshot.processes[it as usize]));
        let domain = self.domain.map(|it| &processes[0].domains[it as usize]);
        let frames = self.stack.map_or(&[][..], |it| &snapshot.stacks[it as usize].frames);
        let named =
            |it: &&proto::Process| proto::ProcessRef { id: it.id, pid: it.pid, program: program(it).into() };
        let hint = unnamed::hint(processes[0], frames.iter().map(|&it| &snapshot.frames[it as usize]));
        let hint = hint.filter(|it| hints.insert(it.clone()));
        proto::Finding {
            kind: self.kind.name().into(),
            processes: processes.iter().map(named).collect(),
            bytes: self.bytes,
            text: hint.into_iter().fold(self.text, |text, hint| text + " " + &hint),
            frames: frames.iter().map(|&it| snapshot.frames[it as usize].clone()).collect(),
            own_frame: digest.own.place(frames).map(|at| at as u32),
            domain: domain.map(|it| it.name.clone()),
            device: domain.and_then(|it| it.device.clone()),
        }
    }
}

/// What stands out in a snapshot. `own` has the patterns of `--own`, if any.
pub fn find(snapshot: &Snapshot, own: &[Regex]) -> Findings {
    of_digest(&Digest::of(snapshot, own))
}

/// The same for a packed snapshot, of which little is unpacked at a time.
pub fn find_in_packed(snapshot: &Packed, own: &[Regex]) -> Findings {
    of_digest(&Digest::of_packed(snapshot, own))
}

/// Only the leaks, for a gate that must not pass one because the run was short or another was larger. `domain` and
/// `device` are those that were asked for.
pub(crate) fn find_leaks(
    snapshot: &Snapshot,
    own: &[Regex],
    domain: Option<&str>,
    device: Option<&str>,
) -> Vec<proto::Finding> {
    let digest = Digest::of(snapshot, own);
    // Whatever leaks on the host takes pages, and the domain that holds it knows its line.
    let takes_pages = domain.is_some_and(is_of_pages);
    let is_wanted = |it: &proto::Domain| {
        let is_of_host = it.device.as_deref().is_none_or(|it| it == "cpu");
        let has_name = if takes_pages { is_of_host } else { domain.is_none_or(|name| name == it.name) };
        has_name && (device.is_none() || device == it.device.as_deref())
    };
    let is_narrowed = (domain.is_some() && !takes_pages) || device.is_some();
    let leaks = leak::lasting(&digest, MIN_TRACED_NS, is_narrowed.then_some(&is_wanted));
    let found = leaks.iter().map(|it| leak::finding(&digest, it)).chain(python_objects::find(&digest));
    let is_in_wanted = |it: &Finding| {
        let process = &digest.snapshot.processes[it.processes[0] as usize];
        it.domain.is_none_or(|at| is_wanted(&process.domains[at as usize]))
    };
    most_important(found.filter(is_in_wanted).collect(), &digest)
}

fn most_important(found: Vec<Finding>, digest: &Digest) -> Vec<proto::Finding> {
    let mut distinct =
        Vec::from_iter(found.iter().filter(|it| !found.iter().any(|other| it.repeats(other, digest))));
    distinct.sort_by_key(|it| Reverse(it.importance()));
    let mut hints = BTreeSet::new();
    distinct.into_iter().take(MAX_FINDINGS).map(|it| it.clone().into_message(digest, &mut hints)).collect()
}

pub(crate) fn of_digest(digest: &Digest) -> Findings {
    let findings = most_important(FINDERS.iter().flat_map(|find| find(digest)).collect(), digest);
    let all_clear = if findings.is_empty() { sentence::all_clear(&digest.snapshot) } else { String::new() };
    Findings { findings, all_clear }
}
