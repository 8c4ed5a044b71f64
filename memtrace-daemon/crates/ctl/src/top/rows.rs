//! Summing usages into the rows of the lower pane.

use hashbrown::HashMap;
use memtrace_proto::{Frame, Usage};
use memtrace_report::{Amount, Group, View};

use super::analysis::{Analysis, Growth};

/// Identifies a row across snapshots, so that the cursor can stay on it.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct RowKey {
    /// The line, function or module. `None` for a stack with no frames.
    pub frame: Option<Frame>,
    /// As in [`Usage::kind`].
    pub kind: String,
    /// Only when each stack has a row of its own.
    stack_hash: Option<u64>,
}

/// A line, function, module or stack.
#[derive(Default)]
pub struct Row {
    pub key: RowKey,
    pub amount: Amount,
    pub growth: Growth,
    /// Indexes into the snapshot's usages.
    pub usages: Vec<usize>,
}

/// Makes a row for each group that has any of the `wanted` usages.
pub fn sum_by_group(
    analysis: &Analysis,
    group: Group,
    view: View,
    wanted: impl Fn(&Usage) -> bool,
) -> Vec<Row> {
    let Analysis { snapshot, own, stack_hashes, growth, .. } = analysis;
    let mut rows = Vec::<Row>::new();
    // Making a key copies a frame's names, so that is done once for each call site.
    let mut row_of_site = HashMap::new();
    let mut row_of_key = HashMap::new();
    for (index, usage) in snapshot.usages.iter().enumerate().filter(|(_, usage)| wanted(usage)) {
        let site = group.site(&snapshot.stacks[usage.stack as usize], &snapshot.frames, own);
        let stack_hash = (group == Group::Stack).then(|| stack_hashes[usage.stack as usize]);
        let row_index = *row_of_site.entry((site, stack_hash, &usage.kind)).or_insert_with(|| {
            let frame = site.map(|at| group.key(&snapshot.frames[at as usize]));
            let key = RowKey { frame, kind: usage.kind.clone(), stack_hash };
            *row_of_key.entry(key.clone()).or_insert_with(|| {
                rows.push(Row { key, ..Row::default() });
                rows.len() - 1
            })
        });
        let row = &mut rows[row_index];
        row.amount = row.amount.saturating_add(view.of(usage.counters));
        row.growth.bytes_per_minute += growth[index].bytes_per_minute;
        row.growth.is_steady |= growth[index].is_steady;
        row.usages.push(index);
    }
    rows
}
