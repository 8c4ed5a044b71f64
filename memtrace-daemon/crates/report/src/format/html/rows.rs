//! The figures of each stack, in each domain of each process.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use memtrace_proto::{Counters, Sample, Snapshot, Timeline};
use serde::Serialize;

use super::{
    domains::Domains,
    escape::page_text,
    moments::samples,
    series::Series,
    stacks::{MergeLevel, Table},
};
use crate::{
    display::units::number,
    model::{domain::domain_of, sum::sum_samples, view::View},
};

/// Only this many of the largest rows bring their timelines.
const MAX_TIMELINES: usize = 5000;
/// The most points in one of those.
const MAX_POINTS: usize = 32;

/// The page knows a view by its index in [`View::ALL`].
const VIEWS: usize = View::ALL.len();

/// The bytes of each view, and then the count of each.
pub type Figures = [u64; 2 * VIEWS];

pub fn figures(counters: Option<Counters>) -> Figures {
    let amounts = View::ALL.map(|view| view.of(counters));
    std::array::from_fn(|at| if at < VIEWS { amounts[at].bytes } else { amounts[at - VIEWS].count })
}

/// A usage or, in a diff, a change.
pub struct Row<'a> {
    pub process: u32,
    pub domain: usize,
    pub stack: u32,
    pub kind: &'a str,
    pub figures: Figures,
    /// Only in a diff.
    pub before: Option<Figures>,
    pub timeline: Option<&'a Timeline>,
    pub samples: &'a [Sample],
}

impl Row<'_> {
    /// Its bytes in each view or, in a diff, how much they changed.
    fn sizes(&self) -> [f64; VIEWS] {
        let before = self.before.unwrap_or_default();
        std::array::from_fn(|view| self.figures[view].abs_diff(before[view]) as f64)
    }
}

pub fn of_snapshot<'a>(snapshot: &'a Snapshot, domains: &Domains) -> Vec<Row<'a>> {
    let rows = snapshot.usages.iter().map(|usage| Row {
        process: usage.process,
        domain: domains.index(domain_of(snapshot, usage)),
        stack: usage.stack,
        kind: &usage.kind,
        figures: figures(usage.counters),
        before: None,
        timeline: usage.timeline.as_ref(),
        samples: &usage.samples,
    });
    rows.collect()
}

/// How much each stack matters: the sum, over its rows, of the largest share of a domain that the row has in any view.
pub fn weights(rows: &[Row], stacks: usize) -> Vec<f64> {
    let mut totals = HashMap::<_, [f64; VIEWS]>::new();
    for row in rows {
        totals
            .entry(row.domain)
            .or_default()
            .iter_mut()
            .zip(row.sizes())
            .for_each(|(sum, size)| *sum += size);
    }
    let mut weights = vec![0.0; stacks];
    for row in rows {
        let shares =
            row.sizes().into_iter().zip(totals[&row.domain]).map(|(size, total)| size / total.max(1.0));
        weights[row.stack as usize] += shares.fold(0.0, f64::max);
    }
    weights
}

/// Tells the reader how many stacks were merged, if any were.
pub fn merge_notice(rows: &[Row], table: &Table, level: MergeLevel) -> Option<String> {
    let merged = rows.iter().filter(|row| !table.is_whole(row.stack)).count();
    let kept = if level.keeps_call_sites {
        "They keep their own line, the line that allocated, and the outer frames that they share with larger stacks"
    } else {
        "They keep only the outer frames that they share with larger stacks"
    };
    let merged = (merged > 0).then(|| number(merged as u64))?;
    let all = number(rows.len() as u64);
    Some(format!(
        "The smallest {merged} of {all} stacks are merged. {kept}. All their bytes are counted, but a search and the totals with callees miss their other frames."
    ))
}

/// The rows, column by column, which compresses best. Rows whose stacks were merged into one are summed.
#[derive(Default, Serialize)]
pub struct Columns<'a> {
    process: Vec<u32>,
    domain: Vec<usize>,
    stack: Vec<u32>,
    #[serde(serialize_with = "as_page_text")]
    kind: Vec<&'a str>,
    figures: [Vec<u64>; 2 * VIEWS],
    before: [Vec<u64>; 2 * VIEWS],
    timelines: BTreeMap<usize, Vec<Series>>,
    samples: BTreeMap<usize, Vec<u64>>,
}

fn as_page_text<S: serde::Serializer>(texts: &[&str], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(texts.iter().map(|text| page_text(text)))
}

impl<'a> Columns<'a> {
    pub fn new(rows: &[Row<'a>], table: &Table, weights: &[f64]) -> Self {
        let key = |row: &Row<'a>| (row.process, row.domain, table.index_of(row.stack), row.kind);
        let mut rows = Vec::from_iter(rows);
        rows.sort_by(|a, b| weights[b.stack as usize].total_cmp(&weights[a.stack as usize]));
        let mut ranked = Vec::from_iter(rows.into_iter().enumerate());
        ranked.sort_by_key(|(_, row)| key(row));

        let mut columns = Self::default();
        for same in ranked.chunk_by(|(_, a), (_, b)| key(a) == key(b)) {
            let series = |&(rank, row): &(usize, &Row)| {
                Series::of(row.timeline.filter(|_| rank < MAX_TIMELINES), MAX_POINTS)
            };
            if let Some(timelines) = same.iter().map(series).collect() {
                columns.timelines.insert(columns.len(), timelines);
            }
            let sum = samples(&sum_samples(&Vec::from_iter(same.iter().map(|(_, row)| row.samples))));
            if !sum.is_empty() {
                columns.samples.insert(columns.len(), sum);
            }
            let (process, domain, stack, kind) = key(same[0].1);
            columns.process.push(process);
            columns.domain.push(domain);
            columns.stack.push(stack);
            columns.kind.push(kind);
            for at in 0..2 * VIEWS {
                let rows = same.iter().map(|(_, row)| row);
                columns.figures[at]
                    .extend(rows.clone().map(|row| row.figures[at]).reduce(u64::saturating_add));
                columns.before[at]
                    .extend(rows.filter_map(|row| Some(row.before?[at])).reduce(u64::saturating_add));
            }
        }
        columns
    }

    pub fn len(&self) -> usize {
        self.stack.len()
    }
}
