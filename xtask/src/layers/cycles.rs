//! Finding cycles among sibling modules.
//!
//! When `a::x` names something in `b::y`, that is an edge from `a` to `b`: the children of their nearest common
//! ancestor. So one graph covers the folders of a crate and the files of each folder. A module and its own
//! descendants have no edge, and may use each other freely.

use petgraph::{algo::astar, graphmap::DiGraphMap};

use super::{
    modules::{ModuleId, ModuleTree},
    resolve,
};

/// Each edge has the paths that cause it, with their files and lines.
type Graph = DiGraphMap<ModuleId, Vec<String>>;

/// The siblings that contain `from` and `to`, unless one contains the other or they are parts of one file.
fn siblings(tree: &ModuleTree, from: ModuleId, to: ModuleId) -> Option<(ModuleId, ModuleId)> {
    let (from, to) = tree.ancestry(from).into_iter().zip(tree.ancestry(to)).find(|(from, to)| from != to)?;
    (tree[from].file != tree[to].file).then_some((from, to))
}

fn graph(tree: &ModuleTree) -> Graph {
    let mut graph = Graph::new();
    for (id, module) in tree.modules() {
        for path in &module.paths.all {
            let dependencies = resolve::dependencies(tree, id, path);
            for (from, to) in dependencies.into_iter().filter_map(|used| siblings(tree, id, used)) {
                let cause = format!("{}: {path}", module.location_of(path));
                match graph.edge_weight_mut(from, to) {
                    Some(causes) if causes.contains(&cause) => {}
                    Some(causes) => causes.push(cause),
                    None => _ = graph.add_edge(from, to, vec![cause]),
                }
            }
        }
    }
    graph
}

/// The edges of a shortest cycle.
fn shortest_cycle(graph: &Graph) -> Option<Vec<(ModuleId, ModuleId)>> {
    let through_edge = |(from, to, _)| {
        let (_, way_back) = astar(graph, to, |module| module == from, |_| 1, |_| 0)?;
        Some(Vec::from_iter([from].into_iter().chain(way_back.clone()).zip(way_back)))
    };
    graph.all_edges().filter_map(through_edge).min_by_key(Vec::len)
}

/// Describes enough cycles that breaking each at its least used edge would leave none.
pub fn find(tree: &ModuleTree) -> Vec<String> {
    let mut graph = graph(tree);
    let mut descriptions = Vec::new();
    while let Some(cycle) = shortest_cycle(&graph) {
        let mut description = String::from("a cycle:");
        for &(from, to) in &cycle {
            description +=
                &format!("\n  {} -> {}, at {}", tree[from].name, tree[to].name, graph[(from, to)][0]);
        }
        descriptions.push(description);
        if let Some((from, to)) = cycle.into_iter().min_by_key(|&edge| graph[edge].len()) {
            graph.remove_edge(from, to);
        }
    }
    descriptions
}
