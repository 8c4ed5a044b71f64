//! Writing a diff.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Info, Process};
use serde::Serialize;

use super::{Change, Diff, DomainDiff, Pair};
use crate::{
    Selection, folded, frames, json, printable, table,
    text::{self, Layout, remarks},
    units::{about, bytes, count, signed_bytes},
};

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

impl Diff {
    pub fn write(&self, format: DiffFormat, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
        match format {
            DiffFormat::Text => self.write_text(&Layout::report(selection), out),
            DiffFormat::Json => self.write_json(out),
            DiffFormat::Folded => self.write_folded(out),
            DiffFormat::Html => crate::html::write_diff(self, selection, out),
        }
    }

    fn sides(&self) -> [(&'static str, &Info, &[Process]); 2] {
        let (before, after) = self.processes();
        [("Before", &self.before, before), ("After", &self.after, after)]
    }

    /// The processes that have the stack in the later snapshot, or else in the earlier.
    fn owners(&self, change: &Change) -> Vec<&Process> {
        let (before, after) = change
            .processes
            .split_at(change.processes.partition_point(|&it| (it as usize) < self.first_after));
        if after.is_empty() { before } else { after }
            .iter()
            .map(|&it| &self.snapshot.processes[it as usize])
            .collect()
    }

    fn write_text(&self, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
        let sides = self.sides().map(|(name, info, processes)| {
            let processes = count(processes.len() as u64, "process", "processes");
            vec![layout.paint.bold(name), format!("{}, {processes}", text::moment(info))]
        });
        table::write(out, 0, "<<", &sides)?;
        let mut rows = vec![layout.paint.header(&["DOMAIN", "BEFORE", "AFTER", "CHANGE"])];
        for domain in &self.domains {
            let [before, after] =
                [domain.totals.before, domain.totals.after].map(|it| bytes(self.view.of(Some(it)).0));
            let figures = [before, after, signed_bytes(domain.totals.growth(self.view).0)];
            rows.push(
                [domain.title()].into_iter().chain(figures.map(|it| about(domain.estimated, it))).collect(),
            );
        }
        writeln!(out, "\n{}", layout.paint.bold(&format!("Totals of {}", self.view.measure())))?;
        table::write(out, 0, "<>>>", &rows)?;
        for (name, info, processes) in self.sides() {
            remarks::write_gaps(&format!("Gaps {}", name.to_lowercase()), info, processes, layout, out)?;
        }
        let has_heap = self.domains.iter().any(|it| it.name == "heap");
        let mut changed = false;
        for domain in &self.domains {
            for (verb, sign) in [("Grew", 1), ("Shrank", -1)] {
                let changes =
                    domain.changes.iter().filter(|it| it.figures.growth(self.view).0.signum() == sign);
                let changes: Vec<_> = changes.collect();
                if !changes.is_empty() {
                    changed = true;
                    let sum =
                        changes.iter().map(|it| it.figures.growth(self.view).0).fold(0, i64::saturating_add);
                    let sum = about(domain.estimated, signed_bytes(sum));
                    let entries = layout.entries(changes.len());
                    writeln!(
                        out,
                        "\n{}",
                        layout.paint.bold(&format!("{verb} ({}: {sum} in {entries})", domain.title()))
                    )?;
                    let shown = &changes[..changes.len().min(layout.stacks_of(&domain.name, has_heap))];
                    self.write_changes(domain, shown, layout, out)?;
                }
            }
        }
        if changed { Ok(()) } else { writeln!(out, "\nNo stack's {} changed.", self.view.measure()) }
    }

    fn write_changes(
        &self,
        domain: &DomainDiff,
        changes: &[&Change],
        layout: &Layout,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        for (rank, change) in (1..).zip(changes) {
            let Pair { before, after } = change.figures;
            let (growth, _) = change.figures.growth(self.view);
            let before = self.view.of(Some(before));
            let after = self.view.of(Some(after));
            let amount = about(domain.estimated, signed_bytes(growth));
            writeln!(
                out,
                "\n{rank}. {}{}, from {} in {} to {} in {}, {}",
                if growth > 0 { layout.paint.bad(&amount) } else { layout.paint.good(&amount) },
                text::kind(&change.kind),
                bytes(before.0),
                text::pieces(&domain.name, before.1),
                bytes(after.0),
                text::pieces(&domain.name, after.1),
                text::owners(&self.owners(change)),
            )?;
            text::write_stack(&self.snapshot, change.stack, layout, out)?;
        }
        Ok(())
    }

    fn write_folded(&self, out: &mut dyn Write) -> io::Result<()> {
        let names = folded::Names::new(&self.snapshot);
        let mut lines = BTreeMap::<String, [u64; 2]>::new();
        for domain in &self.domains {
            for change in &domain.changes {
                let line = names.line(&domain.name, domain.estimated, change.stack, &change.kind);
                let figures =
                    [change.figures.before, change.figures.after].map(|it| self.view.of(Some(it)).0);
                if figures != [0, 0] {
                    let sums = lines.entry(line).or_default();
                    *sums = [0, 1].map(|side| sums[side].saturating_add(figures[side]));
                }
            }
        }
        lines.iter().try_for_each(|(line, [before, after])| writeln!(out, "{line} {before} {after}"))
    }

    fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let figures = |pair: &Pair| {
            let (change_bytes, change_count) = pair.growth(self.view);
            Figures { change_bytes, change_count, before: pair.before, after: pair.after }
        };
        let domains = self.domains.iter().map(|domain| Domain {
            domain: &domain.name,
            device: domain.device.as_deref(),
            estimated: domain.estimated,
            figures: figures(&domain.totals),
            stacks: (domain.changes.iter())
                .filter(|change| change.figures.growth(self.view) != (0, 0))
                .map(|change| Stack {
                    figures: figures(&change.figures),
                    processes: self.owners(change).into_iter().map(json::Owner::new).collect(),
                    calls: json::Calls::new(&self.snapshot, change.stack, &change.kind),
                })
                .collect(),
        });
        let [before, after] = self.sides().map(|(_, info, processes)| json::Report::new(info, processes));
        json::write_value(&Json { view: self.view.name(), before, after, domains: domains.collect() }, out)
    }
}

impl DomainDiff {
    fn title(&self) -> String {
        printable(&frames::domain_title((&self.name, self.device.as_deref()))).into_owned()
    }
}

#[derive(Serialize)]
struct Json<'a> {
    view: &'static str,
    before: json::Report<'a>,
    after: json::Report<'a>,
    domains: Vec<Domain<'a>>,
}

#[derive(Serialize)]
struct Figures {
    change_bytes: i64,
    change_count: i64,
    #[serde(with = "json::Counters")]
    before: memtrace_proto::Counters,
    #[serde(with = "json::Counters")]
    after: memtrace_proto::Counters,
}

#[derive(Serialize)]
struct Domain<'a> {
    domain: &'a str,
    device: Option<&'a str>,
    estimated: bool,
    #[serde(flatten)]
    figures: Figures,
    stacks: Vec<Stack<'a>>,
}

#[derive(Serialize)]
struct Stack<'a> {
    #[serde(flatten)]
    figures: Figures,
    processes: Vec<json::Owner<'a>>,
    #[serde(flatten)]
    calls: json::Calls<'a>,
}
