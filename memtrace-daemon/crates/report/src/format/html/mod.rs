//! The report as one page that works offline. This side packs the data, and the scripts in `js` draw it.

mod diff;
mod document;
mod domains;
mod escape;
mod findings;
mod footprint;
mod frames;
mod gaps;
mod gpu;
mod moments;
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
    domains::Domains,
    rows::{Columns, Row},
    stacks::{MergeLevel, Stacks, Table},
};
use crate::{
    model::own::OwnCode,
    transform::{diff::Diff, selection::Selection},
};

/// What a page may hold, so that it can be mailed and opens at once.
#[derive(Clone, Copy)]
struct Budget {
    /// The size of the compressed data. The scripts and styles come on top.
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
    overview: &'a Value,
    #[serde(flatten)]
    table: &'a Table<'a>,
    rows: Columns<'a>,
    gpus: Vec<Value>,
    devices: Vec<Value>,
    errors: Vec<Value>,
    pins: Vec<Value>,
    /// What was merged or left out to meet the budget, in sentences.
    #[serde(rename = "merged")]
    notices: Vec<String>,
}

pub fn write(snapshot: &Snapshot, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    document::write(&pack_snapshot(snapshot, selection, BUDGET)?, out)
}

/// The same page, with the flame graph and the table of what changed.
pub fn write_diff(diff: &Diff, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let domains = diff::domains(diff);
    let overview = diff::overview(diff, &domains, selection);
    // The page lists no processes, and so none of their GPUs.
    let Snapshot { frames, stacks, .. } = &diff.snapshot;
    let only_stacks = Snapshot { frames: frames.clone(), stacks: stacks.clone(), ..Snapshot::default() };
    let own = OwnCode::of(&diff.snapshot, &selection.own);
    document::write(&pack(&only_stacks, &own, &domains, &overview, &diff::rows(diff), &[], BUDGET)?, out)
}

fn pack_snapshot(snapshot: &Snapshot, selection: &Selection, budget: Budget) -> io::Result<Packed> {
    let domains = Domains::of(snapshot);
    let mut notices = Vec::new();
    let overview = processes::overview(snapshot, &domains, selection, &mut notices);
    let own = OwnCode::of(snapshot, &selection.own);
    pack(snapshot, &own, &domains, &overview, &rows::of_snapshot(snapshot, &domains), &notices, budget)
}

/// Merges more and more of the small stacks, until the data fits.
fn pack(
    snapshot: &Snapshot,
    own: &OwnCode,
    domains: &Domains,
    overview: &Value,
    rows: &[Row],
    notices: &[String],
    budget: Budget,
) -> io::Result<Packed> {
    let mut weights = rows::weights(rows, snapshot.stacks.len());
    // The stacks of an out-of-memory error, and those that pin free pages, are the last to be merged.
    let of_pins = footprint::largest_pins(snapshot).filter_map(|pin| pin.stack);
    gpu::stacks_of_errors(snapshot).chain(of_pins).for_each(|stack| weights[stack as usize] = f64::INFINITY);
    let stacks = Stacks::new(snapshot, own, &weights);
    let mut level =
        MergeLevel { whole_stacks: snapshot.stacks.len().min(budget.rows), keeps_call_sites: true };
    loop {
        let table = stacks.table(level);
        let mut notices = notices.to_vec();
        notices.extend(rows::merge_notice(rows, &table, level));
        let data = Data {
            overview,
            table: &table,
            rows: Columns::new(rows, &table, &weights),
            gpus: gpu::pools(snapshot, domains, &table, &mut notices),
            devices: gpu::devices(snapshot),
            errors: gpu::errors(snapshot, domains, &table),
            pins: footprint::pins(snapshot, &table),
            notices,
        };
        let share = |used: usize, allowed: usize| used as f64 / allowed as f64;
        // Compressing is slow, so it waits until the cheaper limits are met.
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
