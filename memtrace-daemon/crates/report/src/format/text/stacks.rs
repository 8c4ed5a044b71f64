//! The largest stacks of a domain.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, Write},
};

use memtrace_proto::{Counters, Resolution, Snapshot, Usage, resolution::Accuracy};

use super::{
    frames::{stack_rows, write_stack},
    layout::Layout,
    phrases::{count_in, kind_suffix, list_processes},
};
use crate::{
    display::{
        escape::printable,
        table,
        units::{bytes, count, duration},
    },
    model::{
        domain::{DomainKey, domain_of, is_of_pages},
        sum::{add_counters, add_resolutions},
        view::{Amount, View},
    },
    transform::group::Group,
};

/// One domain's figures, summed over all processes.
#[derive(Default)]
struct Totals<'a> {
    counters: Counters,
    estimated: bool,
    resolution: Resolution,
    live_bytes_by_kind: BTreeMap<&'a str, u64>,
}

impl<'a> Totals<'a> {
    fn new(snapshot: &'a Snapshot, key: DomainKey) -> Self {
        let mut totals = Self::default();
        let domains = snapshot.processes.iter().flat_map(|process| &process.domains);
        for domain in domains.filter(|it| DomainKey::of(it) == key) {
            add_counters(&mut totals.counters, domain.counters);
            totals.estimated |= domain.estimated;
            totals.resolution = add_resolutions(totals.resolution, domain.resolution.unwrap_or_default());
            for it in domain.kinds.iter().filter(|it| it.live_bytes > 0) {
                let sum = totals.live_bytes_by_kind.entry(&it.kind).or_default();
                *sum = sum.saturating_add(it.live_bytes);
            }
        }
        totals
    }

    /// Such as `heap: 3.00 MiB in 3 blocks; 1 call failed`.
    fn describe(&self, key: DomainKey, view: View) -> String {
        let size = |size| view.mark(self.estimated, Some(self.resolution), bytes(size));
        let total = view.of(self.counters);
        let name = key.title() + if self.estimated { ", estimated" } else { "" };
        let mut text =
            format!("{}: {} in {}", printable(&name), size(total.bytes), count_in(key, total.count));
        if view == View::Live && !self.live_bytes_by_kind.is_empty() {
            let kinds = self.live_bytes_by_kind.iter().map(|(kind, &live)| size(live) + &kind_suffix(kind));
            text += &format!("; {}", Vec::from_iter(kinds).join(", "));
        }
        if self.counters.failed_count > 0 {
            text += &format!("; {} failed", count(self.counters.failed_count, "call", "calls"));
        }
        text
    }
}

/// Writes a heading with the domain's totals, and then up to `limit` stacks or groups.
pub fn write(
    snapshot: &Snapshot,
    key: DomainKey,
    limit: usize,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Layout { view, paint, group, .. } = *layout;
    let totals = Totals::new(snapshot, key);
    let total = view.of(totals.counters);
    let is_empty = total == Amount::default() && totals.counters.failed_count == 0;
    if limit == 0 || is_empty && key.name != "heap" {
        return Ok(());
    }
    let heading = format!("Largest {}s by {}", group.noun(), view.measure());
    writeln!(out, "\n{} ({})", paint.bold(&heading), totals.describe(key, view))?;

    if is_of_pages(key.name) {
        let who = if key.name == "resident" { "first touched a page" } else { "mapped a range" };
        let caveat =
            format!("This is the code that {who}. If that is an allocator's, other code may hold it.");
        writeln!(out, "{}", paint.dim(&caveat))?;
    }

    let is_shown = |usage: &&Usage| {
        DomainKey::of_usage(snapshot, usage) == key && view.of(usage.counters) != Amount::default()
    };
    let mut usages: Vec<_> = snapshot.usages.iter().filter(is_shown).collect();
    usages.sort_by_key(|usage| Reverse(view.of(usage.counters)));
    if layout.has_pattern {
        let matched = usages.iter().map(|usage| view.of(usage.counters).bytes).fold(0, u64::saturating_add);
        let matched = view.mark(totals.estimated, Some(totals.resolution), bytes(matched));
        writeln!(out, "The filter leaves {matched} in {}.", group.count(usages.len()))?;
    }
    let mut rows = Vec::new();
    for (rank, usage) in (1..).zip(usages.iter().take(limit)) {
        let amount = view.of(usage.counters);
        if rank > 1 && amount.bytes < total.bytes / 100 * layout.min_percent {
            break;
        }
        let share = format!("{:.0}%", 100.0 * amount.bytes as f64 / total.bytes.max(1) as f64);
        let domain = domain_of(snapshot, usage);
        // That the domain may have been higher says nothing of one stack's share.
        let is_lower_bound = view.accuracy(domain.resolution) == Accuracy::AtLeast;
        let size = view.mark(domain.estimated || is_lower_bound, domain.resolution, bytes(amount.bytes));
        let size = paint.bold(&size) + &kind_suffix(&usage.kind);
        let blocks = if amount.count == 0 { "unseen blocks".into() } else { count_in(key, amount.count) };
        let process = list_processes(&[&snapshot.processes[usage.process as usize]]);
        if group == Group::Stack {
            let age = usage.live_age_ns.filter(|_| view == View::Live);
            // Blocks that are older than the trace have bytes, but no count and no known age.
            let age = age.filter(|_| View::Live.of(usage.counters).count > 0);
            let age = age.map(|age| format!(", mean age {}", duration(age))).unwrap_or_default();
            writeln!(out, "\n{rank}. {size} ({share}) in {blocks}{age}, {process}")?;
            write_stack(snapshot, usage.stack, layout, out)?;
        } else {
            // A group's stack has one frame, which fills the columns for a function and a location.
            let mut frame = stack_rows(snapshot, usage.stack, layout).swap_remove(0);
            frame.resize(2, String::new());
            rows.push([size, share, blocks].into_iter().chain(frame).chain([paint.dim(&process)]).collect());
        }
    }
    table::write(out, 2, ">>><<<", &rows)
}
