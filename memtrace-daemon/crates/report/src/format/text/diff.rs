//! A diff: the totals, and then the stacks that grew and shrank most.

use std::io::{self, Write};

use super::{
    frames::write_stack,
    layout::Layout,
    phrases::{count_in, headline, kind_suffix, list_processes},
    remarks::write_gaps,
    window::describe_window,
};
use crate::{
    display::{
        escape::printable,
        table,
        units::{bytes, count, mark_estimate, signed_bytes},
    },
    transform::{
        diff::{Change, Diff, DomainDiff},
        selection::Selection,
    },
};

pub fn write_diff(diff: &Diff, selection: &Selection, out: &mut dyn Write) -> io::Result<()> {
    let layout = Layout::new(selection, &diff.snapshot);
    let sides = [("Before", diff.before()), ("After", diff.after())];
    let headlines = sides.each_ref().map(|(name, side)| {
        let processes = count(side.processes.len() as u64, "process", "processes");
        vec![layout.paint.bold(name), format!("{}, {processes}", headline(side.info))]
    });
    table::write(out, 0, "<<", &headlines)?;
    for (name, side) in &sides {
        describe_window(side.info, side.processes)
            .iter()
            .try_for_each(|text| writeln!(out, "{name}: {text}"))?;
    }
    write_totals(diff, &layout, out)?;
    for (name, side) in sides {
        write_gaps(&format!("Gaps {}", name.to_lowercase()), side.info, side.processes, &layout, out)?;
    }

    let growth = |change: &Change| change.figures.growth(diff.view).bytes;
    if diff.domains.iter().flat_map(|it| &it.changes).all(|change| growth(change) == 0) {
        return writeln!(out, "\nNo stack's {} changed.", diff.view.measure());
    }
    let has_heap = diff.domains.iter().any(|it| it.name == "heap");
    for domain in &diff.domains {
        for (verb, sign) in [("Grew", 1), ("Shrank", -1)] {
            let changes: Vec<_> = domain.changes.iter().filter(|it| growth(it).signum() == sign).collect();
            if changes.is_empty() {
                continue;
            }
            let sum = changes.iter().map(|it| growth(it)).fold(0, i64::saturating_add);
            let sum = mark_estimate(domain.estimated, signed_bytes(sum));
            let heading =
                format!("{verb} ({}: {sum} in {})", title(domain), layout.group.count(changes.len()));
            writeln!(out, "\n{}", layout.paint.bold(&heading))?;
            for (rank, change) in (1..).zip(changes).take(layout.max_stacks_in(&domain.name, has_heap)) {
                write_change(diff, domain, rank, change, &layout, out)?;
            }
        }
    }
    Ok(())
}

fn title(domain: &DomainDiff) -> String {
    printable(&domain.key().title()).into_owned()
}

fn write_totals(diff: &Diff, layout: &Layout, out: &mut dyn Write) -> io::Result<()> {
    let mut rows = vec![layout.paint.header(&["DOMAIN", "BEFORE", "AFTER", "CHANGE"])];
    for domain in &diff.domains {
        rows.push(vec![
            title(domain),
            mark_estimate(domain.estimated, bytes(diff.view.of(domain.totals.before).bytes)),
            mark_estimate(domain.estimated, bytes(diff.view.of(domain.totals.after).bytes)),
            mark_estimate(domain.estimated, signed_bytes(domain.totals.growth(diff.view).bytes)),
        ]);
    }
    writeln!(out, "\n{}", layout.paint.bold(&format!("Totals of {}", diff.view.measure())))?;
    table::write(out, 0, "<>>>", &rows)
}

fn write_change(
    diff: &Diff,
    domain: &DomainDiff,
    rank: u32,
    change: &Change,
    layout: &Layout,
    out: &mut dyn Write,
) -> io::Result<()> {
    let growth = change.figures.growth(diff.view).bytes;
    let before = diff.view.of(change.figures.before);
    let after = diff.view.of(change.figures.after);
    let size = mark_estimate(domain.estimated, signed_bytes(growth));
    writeln!(
        out,
        "\n{rank}. {}{}, from {} in {} to {} in {}, {}",
        if growth > 0 { layout.paint.bad(&size) } else { layout.paint.good(&size) },
        kind_suffix(&change.kind),
        bytes(before.bytes),
        count_in(domain.key(), before.count),
        bytes(after.bytes),
        count_in(domain.key(), after.count),
        list_processes(&diff.processes_of(change)),
    )?;
    write_stack(&diff.snapshot, change.stack, layout, out)
}
