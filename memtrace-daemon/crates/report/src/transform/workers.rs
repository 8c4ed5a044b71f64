//! `--merge-workers`: showing identical workers as one process.

use hashbrown::HashMap;
use memtrace_proto::{Process, Snapshot, detail::Kind};

use super::compact::dedup_usages;
use crate::model::{
    process::command_line,
    sum::{add_domains, add_footprints, add_timelines},
};

fn extend_unique<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// Adds `more` to `sum`. Returns the index in `sum` of each of `more`'s domains.
fn add_process(sum: &mut Process, more: Process) -> Vec<u32> {
    sum.copies = sum.copies.max(1).saturating_add(more.copies.max(1));
    sum.started_ns = sum.started_ns.min(more.started_ns);
    sum.ended_ns = sum.ended_ns.zip(more.ended_ns).map(|(a, b)| a.max(b));
    sum.lost_events = sum.lost_events.saturating_add(more.lost_events);
    sum.rss = add_timelines(&sum.rss, &more.rss);
    // Their peaks need not coincide, so that of the sum is read from its timeline.
    sum.peak_rss_bytes = None;
    sum.footprint = sum.footprint.zip(more.footprint).map(|(a, b)| add_footprints(a, b));
    // Each rank has GPUs of its own, under the same numbers.
    sum.gpus.clear();
    sum.uid = sum.uid.filter(|_| sum.uid == more.uid);
    for (ours, theirs) in [
        (&mut sum.cgroup, &more.cgroup),
        (&mut sum.container_id, &more.container_id),
        (&mut sum.unit, &more.unit),
        (&mut sum.namespace, &more.namespace),
        (&mut sum.pod, &more.pod),
        (&mut sum.container, &more.container),
        (&mut sum.job, &more.job),
    ] {
        if ours != theirs {
            ours.clear();
        }
    }
    extend_unique(&mut sum.gaps, more.gaps);
    extend_unique(&mut sum.notes, more.notes);
    add_domains(&mut sum.domains, &more.domains)
}

/// Where a process and its domains are after the merge.
struct NewIndexes {
    process: u32,
    domains: Vec<u32>,
}

/// Sums processes that have the same parent and state, and whose command lines differ only in their digits. Parents
/// that have been summed count as the same. A sum has the id and pid of its first process.
pub fn merge_workers(snapshot: &mut Snapshot) {
    let mut merged = Vec::<Process>::new();
    let mut new_indexes = Vec::new();
    let mut index_of_key = HashMap::new();
    let mut new_ids = HashMap::new();
    for mut process in snapshot.processes.drain(..) {
        process.parent_id = new_ids.get(&process.parent_id).copied().unwrap_or(process.parent_id);
        let name = command_line(&process).replace(|c: char| c.is_ascii_digit(), "");
        let state = (process.state, process.exit_code, process.exit_signal, process.oom_killed);
        let old_id = process.id;
        let index = *index_of_key.entry((process.parent_id, name, state)).or_insert(merged.len());
        let domains = match merged.get_mut(index) {
            Some(first) => add_process(first, process),
            None => {
                merged.push(process);
                (0..merged[index].domains.len() as u32).collect()
            }
        };
        new_ids.insert(old_id, merged[index].id);
        new_indexes.push(NewIndexes { process: index as u32, domains });
    }
    let reindex = |process: &mut u32, domain: &mut u32| {
        let new = &new_indexes[*process as usize];
        *process = new.process;
        *domain = new.domains[*domain as usize];
    };
    snapshot.usages.iter_mut().for_each(|it| reindex(&mut it.process, &mut it.domain));
    snapshot.details.iter_mut().for_each(|it| reindex(&mut it.process, &mut it.domain));
    // The segments and blocks of several processes would overlap, so a sum keeps only its errors and pins.
    snapshot.details.retain(|it| {
        merged[it.process as usize].copies == 0
            || matches!(it.kind(), Kind::Error | Kind::LiveAtError | Kind::Pin)
    });
    let sums = snapshot.usages.iter_mut().filter(|it| merged[it.process as usize].copies > 0);
    sums.for_each(|usage| usage.samples = Vec::new());
    snapshot.processes = merged;
    dedup_usages(snapshot);
}
