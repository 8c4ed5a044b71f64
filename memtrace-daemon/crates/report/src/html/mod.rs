//! The report as one page that works offline. This side packs the data, and the scripts in `js` draw it.

mod comparison;
mod document;
mod gpu;
mod processes;
mod rows;
mod series;
mod stacks;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use memtrace_proto::Snapshot;
use serde::Serialize;
use serde_json::Value;

use self::{
    document::Packed,
    processes::Domains,
    rows::{Columns, Row},
    stacks::{Level, Stacks, Table},
};
use super::{Selection, diff::Diff, printable};

/// What a page may hold, so that it can be mailed and opens at once.
#[derive(Clone, Copy)]
struct Budget {
    /// Of the data in the file. The scripts and styles come on top.
    packed_bytes: usize,
    unpacked_bytes: usize,
    rows: usize,
    /// The sum of the stacks' depths.
    calls: usize,
}

const BUDGET: Budget =
    Budget { packed_bytes: 9_500_000, unpacked_bytes: 40_000_000, rows: 250_000, calls: 12_000_000 };

/// `Packed` in js/types.d.ts describes it.
#[derive(Serialize)]
struct Data<'a> {
    #[serde(flatten)]
    about: &'a Value,
    #[serde(flatten)]
    table: &'a Table<'a>,
    rows: Columns<'a>,
    gpus: Vec<Value>,
    errors: Vec<Value>,
    /// What was merged or left out to meet the budget, in sentences.
    merged: Vec<String>,
}

/// The snapshot has been narrowed by `selection`, and its frames chosen.
pub fn write(snapshot: &Snapshot, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    document::write(&pack_snapshot(snapshot, selection, BUDGET)?, out)
}

/// The same page, with the flame graph and the table of what changed.
pub fn write_diff(diff: &Diff, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let domains = comparison::domains(diff);
    let about = comparison::about(diff, &domains, selection);
    // The page lists no processes, and so none of their GPUs.
    let Snapshot { frames, stacks, .. } = &diff.snapshot;
    let only_stacks = Snapshot { frames: frames.clone(), stacks: stacks.clone(), ..Snapshot::default() };
    document::write(&pack(&only_stacks, &domains, &about, &comparison::rows(diff), &[], BUDGET)?, out)
}

fn pack_snapshot(snapshot: &Snapshot, selection: &Selection, budget: Budget) -> io::Result<Packed> {
    let domains = Domains::of(snapshot);
    let mut merged = Vec::new();
    let about = processes::describe(snapshot, &domains, selection, &mut merged);
    pack(snapshot, &domains, &about, &rows::of_snapshot(snapshot, &domains), &merged, budget)
}

/// Merges more and more of the small stacks, until the data fits.
fn pack(
    snapshot: &Snapshot,
    domains: &Domains,
    about: &Value,
    rows: &[Row],
    merged: &[String],
    budget: Budget,
) -> io::Result<Packed> {
    let mut weights = rows::weights(rows, snapshot.stacks.len());
    gpu::stacks_of_errors(snapshot).for_each(|stack| weights[stack as usize] = f64::INFINITY);
    let stacks = Stacks::new(snapshot, &weights);
    let mut level = Level { whole: snapshot.stacks.len().min(budget.rows), lines: true };
    loop {
        let table = stacks.table(level);
        let mut merged = merged.to_vec();
        merged.extend(rows::what_is_merged(rows, &table, level));
        let data = Data {
            about,
            table: &table,
            rows: Columns::new(rows, &table, &weights),
            gpus: gpu::pools(snapshot, domains, &table, &mut merged),
            errors: gpu::errors(snapshot, domains, &table),
            merged,
        };
        let share = |used: usize, allowed: usize| used as f64 / allowed as f64;
        let mut load = share(data.rows.len(), budget.rows).max(share(table.calls, budget.calls));
        if load <= 1.0 || level.is_last() {
            let packed = Packed::new(&data)?;
            load = share(packed.text.len(), budget.packed_bytes)
                .max(share(packed.unpacked_bytes, budget.unpacked_bytes));
            if load <= 1.0 || level.is_last() {
                return Ok(packed);
            }
        }
        level = level.reduced(load);
    }
}

/// Untrusted text with its control characters spelled out, cut to a length that a page can show.
fn shown(text: &str) -> String {
    const LONGEST: usize = 2000;
    let end = text.floor_char_boundary(LONGEST);
    printable(&text[..end]).into_owned() + if end < text.len() { "…" } else { "" }
}
