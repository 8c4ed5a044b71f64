//! Writing the suspects.

use std::io::{self, Write};

use serde::Serialize;

use super::{Leaks, MIN_WATCHED_NS, Shape, Suspect, is_brief};
use crate::{
    Selection, View, frames, json, printable,
    select::is_of_pages,
    text::{self, Layout, remarks},
    timeline::{bars, resample},
    tree,
    units::{about, bytes, count, duration},
};

impl Shape {
    pub fn name(self) -> &'static str {
        match self {
            Self::Steady => "steady",
            Self::Recent => "recent",
            Self::Slowing => "slowing",
            Self::Idle => "idle",
        }
    }
}

impl Leaks<'_> {
    pub fn write_text(&self, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
        let snapshot = self.snapshot;
        let layout = Layout::report(selection);
        let info = snapshot.info.clone().unwrap_or_default();
        writeln!(out, "{}", text::moment(&info))?;
        remarks::write_gaps("Gaps", &info, &snapshot.processes, &layout, out)?;
        remarks::write_notes(&snapshot.processes, out)?;
        let brief = snapshot.processes.iter().filter(|it| is_brief(snapshot, it));
        if let brief @ 1.. = brief.filter(|it| !tree::is_prelude(it)).count() {
            let brief = count(brief as u64, "process", "processes");
            let least = duration(MIN_WATCHED_NS);
            writeln!(
                out,
                "\nNot judged: {brief} traced for under {least}. `memtracectl report` shows what was not freed."
            )?;
        }
        if snapshot.processes.iter().all(|it| is_brief(snapshot, it)) {
            return if snapshot.processes.is_empty() {
                writeln!(out, "\nNo process is followed.")
            } else {
                Ok(())
            };
        }
        let in_heap = self.domains.iter().any(|(key, suspects)| key.0 == "heap" && !suspects.is_empty());
        for (key, suspects) in &self.domains {
            let name = printable(&frames::domain_title(*key)).into_owned();
            if suspects.is_empty() {
                if !is_of_pages(key.0) || !in_heap {
                    let is_part =
                        snapshot.processes.iter().flat_map(|it| &it.gaps).any(|gap| gap.kind == "filtered");
                    let among = if is_part { ", among the stacks that were saved" } else { "" };
                    writeln!(out, "\nNothing keeps growing in {name}{among}.")?;
                }
                continue;
            }
            writeln!(out, "\n{} ({name}: {})", layout.paint.bold("Growing"), layout.entries(suspects.len()))?;
            for (rank, suspect) in (1..).zip(suspects.iter().take(layout.stacks_of(key.0, in_heap))) {
                self.write_suspect(rank, suspect, key.0, &layout, out)?;
            }
        }
        Ok(())
    }

    fn write_suspect(
        &self,
        rank: u32,
        suspect: &Suspect,
        domain: &str,
        layout: &Layout,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let Suspect { usage, trend, processes, estimated, .. } = suspect;
        let rate = about(
            *estimated,
            format!(
                "+{} a minute{}",
                bytes(trend.bytes_per_minute.round() as u64),
                if usage.kind.is_empty() { String::new() } else { format!(" ({})", printable(&usage.kind)) }
            ),
        );
        let span = duration(trend.to_ns.saturating_sub(trend.from_ns));
        let (rate, shape) = match trend.shape {
            Shape::Steady => (layout.paint.bad(&rate), format!("steadily for {span}")),
            Shape::Recent => (layout.paint.warning(&rate), format!("only for the last {span}")),
            Shape::Slowing => (layout.paint.bold(&rate), "and slowing".into()),
            Shape::Idle => (layout.paint.bold(&rate), format!("for {span}, until the process fell idle")),
        };
        writeln!(out, "\n{rank}. {rate}, {shape}, {}", text::owners(processes))?;
        let (from, to) = suspect.span;
        let chart = usage.timeline.as_ref().map(|it| bars(&resample(it, from, to, 24))).unwrap_or_default();
        let (live, blocks) = View::Live.of(usage.counters);
        let most = usage.timeline.iter().flat_map(|it| &it.max_bytes).copied().max().unwrap_or(0);
        let holding = if live < most / 2 && processes.iter().all(|it| it.ended_ns.is_some()) {
            format!("reached {}, and {} was left at the end", about(*estimated, bytes(most)), bytes(live))
        } else {
            let age =
                usage.live_age_ns.map(|age| format!(", mean age {}", duration(age))).unwrap_or_default();
            format!("{} live in {}{age}", about(*estimated, bytes(live)), text::pieces(domain, blocks))
        };
        writeln!(out, "   {}  {holding}", layout.paint.dim(&chart))?;
        text::write_stack(self.snapshot, usage.stack, layout, out)
    }

    pub fn write_json(&self, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
        let snapshot = self.snapshot;
        let info = self.snapshot.info.clone().unwrap_or_default();
        let leaks = self.domains.iter().flat_map(|&((domain, device), ref suspects)| {
            suspects.iter().take(selection.top.unwrap_or(usize::MAX)).map(move |it| Leak {
                domain,
                device,
                estimated: it.estimated,
                trend: it.trend.shape.name(),
                bytes_per_minute: it.trend.bytes_per_minute.round() as u64,
                from_ns: it.trend.from_ns,
                to_ns: it.trend.to_ns,
                processes: it.processes.iter().map(|it| json::Owner::new(it)).collect(),
                stack: json::stack(snapshot, &it.usage),
            })
        });
        let not_judged =
            snapshot.processes.iter().filter(|it| is_brief(snapshot, it)).map(json::Owner::new).collect();
        json::write_value(
            &Json {
                report: json::Report::new(&info, &snapshot.processes),
                not_judged,
                leaks: leaks.collect(),
            },
            out,
        )
    }
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    report: json::Report<'a>,
    not_judged: Vec<json::Owner<'a>>,
    leaks: Vec<Leak<'a>>,
}

#[derive(Serialize)]
struct Leak<'a> {
    domain: &'a str,
    device: Option<&'a str>,
    estimated: bool,
    trend: &'static str,
    bytes_per_minute: u64,
    from_ns: u64,
    to_ns: u64,
    processes: Vec<json::Owner<'a>>,
    #[serde(flatten)]
    stack: json::Stack<'a>,
}
