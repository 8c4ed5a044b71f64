//! Laying processes out as a tree.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::Process;

use crate::model::process::parent_indexes;

/// Deeper generations are drawn at this depth, so that a long chain stays on the screen.
const MAX_DEPTH: usize = 12;

/// One line of a tree of processes.
pub struct TreeRow {
    /// The process's index.
    pub index: usize,
    /// What is drawn before its name, such as `│  └─ `.
    pub branches: String,
}

/// A row whose children are still to be laid out.
struct Pending {
    row: TreeRow,
    /// What is drawn before its children's own branches.
    indent: String,
    depth: usize,
}

/// Lays out up to `limit` of the `eligible` processes, preferring the roots and then the largest. Each goes under its
/// nearest ancestor that is shown.
pub fn process_tree(
    processes: &[Process],
    limit: usize,
    size: impl Fn(&Process) -> u64,
    eligible: impl Fn(&Process) -> bool,
) -> Vec<TreeRow> {
    let mut parents = parent_indexes(processes);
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
    let root =
        |index| Pending { row: TreeRow { index, branches: String::new() }, indent: String::new(), depth: 0 };
    let mut pending: Vec<_> = roots.into_iter().rev().map(root).collect();
    while let Some(Pending { row, indent, depth }) = pending.pop() {
        // The last child is pushed first, so that it is drawn last.
        for (from_last, index) in children.remove(&Some(row.index)).into_iter().flatten().rev().enumerate() {
            let (branch, below) = if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            let below = if depth < MAX_DEPTH { below } else { "" };
            let row = TreeRow { index, branches: format!("{indent}{branch}") };
            pending.push(Pending { row, indent: format!("{indent}{below}"), depth: depth + 1 });
        }
        rows.push(row);
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(family: &[(u64, u64, u32)], limit: usize) -> Vec<String> {
        let process = |&(id, parent_id, pid)| Process { id, parent_id, pid, ..Process::default() };
        let processes: Vec<_> = family.iter().map(process).collect();
        let rows = process_tree(&processes, limit, |process| process.pid.into(), |_| true);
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
