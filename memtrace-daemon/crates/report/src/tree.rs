//! Laying processes out as a tree.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Process, process::State};

use super::View;

/// Deeper generations are drawn at this depth, so that a long chain stays on the screen.
const MAX_DEPTH: usize = 12;

/// A process's index, and the lines that lead to it.
pub struct Row {
    pub index: usize,
    pub branches: String,
}

/// The largest of its domains. Address space that is only mapped says little, unless there is no other.
pub fn size(process: &Process, view: View) -> u64 {
    let counted = process.domains.iter().filter(|it| it.name != "mapped" || process.domains.len() == 1);
    counted.map(|it| view.of(it.counters).0).max().unwrap_or(0)
}

/// Whether the entry is only the moment between a fork and an exec.
pub fn is_prelude(process: &Process) -> bool {
    let is_small = size(process, View::Peak) < 1 << 20;
    process.state() == State::Execed && process.parent_id != 0 && is_small && process.gaps.is_empty()
}

/// The `limit` largest of the `eligible` processes, each under its nearest ancestor that is shown.
pub fn rows(
    processes: &[Process],
    limit: usize,
    size: impl Fn(&Process) -> u64,
    eligible: impl Fn(&Process) -> bool,
) -> Vec<Row> {
    // Parents come first. Insisting on that also keeps a damaged file from making a cycle.
    let mut index_of = HashMap::new();
    let mut parents = Vec::new();
    for (index, process) in processes.iter().enumerate() {
        parents.push(index_of.get(&process.parent_id).copied());
        index_of.insert(process.id, index);
    }
    let mut ranked: Vec<usize> = (0..processes.len()).filter(|&index| eligible(&processes[index])).collect();
    ranked.sort_by_key(|&index| Reverse((processes[index].parent_id == 0, size(&processes[index]))));
    let mut shown = vec![false; processes.len()];
    ranked.into_iter().take(limit).for_each(|index| shown[index] = true);

    let mut children: HashMap<Option<usize>, Vec<usize>> = HashMap::new();
    for index in 0..processes.len() {
        parents[index] = parents[index]
            .and_then(|parent: usize| if shown[parent] { Some(parent) } else { parents[parent] });
        if shown[index] {
            children.entry(parents[index]).or_default().push(index);
        }
    }

    let mut rows = Vec::new();
    let roots = children.remove(&None).unwrap_or_default();
    let mut pending: Vec<_> =
        roots.into_iter().rev().map(|index| (index, String::new(), String::new(), 0)).collect();
    while let Some((index, branches, trunk, depth)) = pending.pop() {
        rows.push(Row { index, branches });
        for (place, child) in children.remove(&Some(index)).into_iter().flatten().rev().enumerate() {
            let (branch, below) = if place == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let below = if depth < MAX_DEPTH { below } else { "" };
            pending.push((child, format!("{trunk}{branch}"), format!("{trunk}{below}"), depth + 1));
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(family: &[(u64, u64, u32)], limit: usize) -> Vec<String> {
        let process = |&(id, parent_id, pid)| Process { id, parent_id, pid, ..Process::default() };
        let processes: Vec<_> = family.iter().map(process).collect();
        let rows = rows(&processes, limit, |process| process.pid.into(), |_| true);
        rows.iter().map(|row| format!("{}{}", row.branches, processes[row.index].id)).collect()
    }

    #[test]
    fn a_child_of_a_hidden_process_hangs_from_its_grandparent() {
        let family = [(1, 0, 0), (2, 1, 5), (3, 2, 30), (4, 1, 20), (5, 99, 10)];
        assert_eq!(draw(&family, 9), ["1", "├─ 2", "│  └─ 3", "└─ 4", "5"]);
        assert_eq!(draw(&family, 3), ["1", "├─ 3", "└─ 4"]);
    }

    #[test]
    fn a_cycle_is_broken() {
        assert_eq!(draw(&[(1, 2, 0), (2, 1, 0), (3, 3, 0)], 9), ["1", "└─ 2", "3"]);
    }
}
