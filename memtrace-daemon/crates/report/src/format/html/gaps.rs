//! Gaps, and the options that the user chose, in the order in which the page lists them.

use hashbrown::HashMap;
use memtrace_proto::{Info, Process};
use serde::Serialize;

use super::escape::page_text;
use crate::{
    display::units::count,
    model::{
        noise::{self, SharedGap},
        process::{pid_list, program},
    },
};

/// `SharedRemark` in js/types.d.ts describes it.
#[derive(Serialize)]
pub struct Remark {
    kind: String,
    detail: String,
    processes: Vec<usize>,
    who: String,
}

impl Remark {
    /// One that no listed process has.
    fn of_trace(kind: &str, detail: &str) -> Self {
        Self { kind: page_text(kind), detail: page_text(detail), processes: Vec::new(), who: String::new() }
    }
}

#[derive(Serialize)]
pub struct Gaps {
    /// Those of the largest processes come first.
    gaps: Vec<Remark>,
    choices: Vec<Remark>,
}

impl Gaps {
    pub fn of(info: &Info, processes: &[Process]) -> Self {
        let indexes: HashMap<_, _> = processes.iter().enumerate().map(|(index, it)| (it.id, index)).collect();
        let shared = |SharedGap { gap, processes }| Remark {
            processes: processes.iter().map(|it| indexes[&it.id]).collect(),
            who: page_text(&who(&processes)),
            ..Remark::of_trace(&gap.kind, &gap.detail)
        };
        let mut gaps = Vec::from_iter(noise::ranked_gaps(processes).into_iter().map(shared));
        let choices = Vec::from_iter(noise::choices(processes).into_iter().map(shared));
        if info.lost_events > 0 {
            let lost = format!("{} lost in all.", count(info.lost_events, "event", "events"));
            gaps.insert(0, Remark::of_trace("lost_events", &lost));
        }
        // The daemon rewords the gaps of the processes that it no longer lists, so only the kind tells a choice.
        let folded = info.folded_gaps.iter().filter(|gap| choices.iter().all(|it| it.kind != gap.kind));
        gaps.extend(folded.map(|gap| Remark::of_trace(&gap.kind, &gap.detail)));
        Self { gaps, choices }
    }
}

/// Such as `python3 and others, pid 10, 11`. The first process is the largest.
fn who(processes: &[&Process]) -> String {
    let name = processes.first().map_or("", |it| program(it));
    let others = if processes.iter().all(|it| program(it) == name) { "" } else { " and others" };
    format!("{name}{others}, {}", pid_list(processes))
}
