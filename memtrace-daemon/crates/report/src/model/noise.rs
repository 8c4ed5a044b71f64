//! What a report for people says briefly or last: wrappers, small helpers, and the options that the user chose.

use std::{cmp::Reverse, collections::BTreeMap};

use memtrace_proto::{Gap, Note, Process, process::State};

pub use super::gap::{is_choice, is_marked};
use super::{
    process::{has_exited, is_fork_before_exec, program, size},
    view::View,
};
use crate::display::units::count;

/// A process is small if it never held this much.
const SMALL_BYTES: u64 = 8 << 20;
/// And if the largest process held this many times as much.
const SMALL_RATIO: u64 = 10;
/// Fewer minor processes than this take no more room than the line that would stand for them.
const FEWEST_FOLDED: usize = 3;

/// Every heap has a little that is pinned, so less than this goes unsaid.
pub const NOTABLE_PINNED: u64 = 8 << 20;

const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "env"];

/// Whether there are processes, and none of them runs. What they held at their peak then says more than what they left.
pub fn job_has_ended(processes: &[Process]) -> bool {
    processes.iter().any(has_exited) && processes.iter().all(|it| it.state() != State::Running)
}

/// For each process, whether it is a wrapper or a small ended helper, which a list folds into [one line](describe_minor).
pub fn minor_processes(processes: &[Process]) -> Vec<bool> {
    let largest = processes.iter().map(|it| size(it, View::Peak)).max().unwrap_or(0);
    let is_minor = |process: &Process| {
        let size = size(process, View::Peak);
        let is_wrapper = process.state() == State::Execed || SHELLS.contains(&program(process));
        let has_failed = process.oom_killed || process.exit_signal.is_some_and(|signal| signal != SIGPIPE);
        let is_small =
            size < SMALL_BYTES && if is_wrapper { size < largest } else { size < largest / SMALL_RATIO };
        is_small && (is_wrapper || has_exited(process) && process.parent_id != 0) && !has_failed
    };
    let minor = Vec::from_iter(processes.iter().map(is_minor));
    let listed =
        processes.iter().zip(&minor).filter(|(process, minor)| **minor && !is_fork_before_exec(process));
    if listed.count() < FEWEST_FOLDED { vec![false; processes.len()] } else { minor }
}

/// Whether a note is only about the names of frames, and says nothing of the figures.
pub fn is_about_names(note: &Note) -> bool {
    matches!(&*note.kind, "missing_symbols" | "unnamed_jit")
}

/// It ends the first programs of many a healthy pipeline.
const SIGPIPE: u32 = 13;

/// Such as `29 wrappers and small helpers (bash ×20, sed ×5, env, …)`. The names are untrusted text.
pub fn describe_minor(minor: &[&Process]) -> String {
    const MAX_NAMES: usize = 4;
    fn without_title(process: &Process) -> &str {
        program(process).split(": ").next().unwrap_or_default()
    }
    let mut copies = BTreeMap::<_, u64>::new();
    minor.iter().for_each(|process| *copies.entry(without_title(process)).or_default() += 1);
    let mut copies = Vec::from_iter(copies);
    copies.sort_by_key(|&(_, copies)| Reverse(copies));
    let name = |&(name, copies): &(&str, u64)| {
        let name = crate::display::table::shorten(name, 20);
        if copies > 1 { format!("{name} ×{copies}") } else { name }
    };
    let more = (copies.len() > MAX_NAMES).then(|| "…".to_owned());
    let names = Vec::from_iter(copies.iter().take(MAX_NAMES).map(name).chain(more)).join(", ");
    format!(
        "{} ({names})",
        count(minor.len() as u64, "wrapper or small helper", "wrappers and small helpers")
    )
}

/// One gap, and all the processes that have it.
pub struct SharedGap<'a> {
    pub gap: &'a Gap,
    /// The largest first.
    pub processes: Vec<&'a Process>,
}

/// The gaps that the user didn't choose, those of the largest processes first. One of every kind comes before the second
/// of any, so that a limit hides no kind.
pub fn ranked_gaps(processes: &[Process]) -> Vec<SharedGap<'_>> {
    let mut largest_first = Vec::from_iter(processes);
    largest_first.sort_by_cached_key(|it| Reverse(size(it, View::Peak)));
    let mut gaps = Vec::<(usize, SharedGap)>::new();
    let mut places = BTreeMap::<_, BTreeMap<_, usize>>::new();
    for process in largest_first {
        for gap in process.gaps.iter().filter(|gap| !is_choice(gap)) {
            let of_kind = places.entry(&gap.kind).or_default();
            let rank_in_kind = of_kind.len();
            let place = *of_kind.entry(&gap.detail).or_insert_with(|| {
                gaps.push((rank_in_kind, SharedGap { gap, processes: Vec::new() }));
                gaps.len() - 1
            });
            gaps[place].1.processes.push(process);
        }
    }
    gaps.sort_by_key(|(rank_in_kind, _)| *rank_in_kind > 0);
    gaps.into_iter().map(|(_, gap)| gap).collect()
}

/// The options that the user chose and that leave something out, each once.
pub fn choices(processes: &[Process]) -> Vec<SharedGap<'_>> {
    let mut choices = BTreeMap::new();
    for process in processes {
        for gap in process.gaps.iter().filter(|gap| is_choice(gap)) {
            let shared = choices.entry(&gap.detail).or_insert(SharedGap { gap, processes: Vec::new() });
            shared.processes.push(process);
        }
    }
    choices.into_values().collect()
}
