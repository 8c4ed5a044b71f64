//! Showing identical workers as one process.

use hashbrown::HashMap;
use memtrace_proto::{Domain, Footprint, Pool, Process, Snapshot, Timeline, detail::Kind};

use super::{fold::add, frames, select::domain_key, timeline};

/// As many as the daemon keeps for a domain.
const POINTS: usize = 512;

/// A sum is known only if both of its parts are.
fn add_known(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    Some(a?.saturating_add(b?))
}

fn add_timelines(a: &Option<Timeline>, b: &Option<Timeline>) -> Option<Timeline> {
    timeline::sum(&Vec::from_iter(a.iter().chain(b)), POINTS)
}

fn add_pools(a: Pool, b: Pool) -> Pool {
    Pool {
        unseen_bytes: a.unseen_bytes.saturating_add(b.unseen_bytes),
        free_bytes: a.free_bytes.saturating_add(b.free_bytes),
        largest_free_bytes: a.largest_free_bytes.zip(b.largest_free_bytes).map(|(a, b)| a.max(b)),
        outside_bytes: add_known(a.outside_bytes, b.outside_bytes),
        dropped_events: a.dropped_events.saturating_add(b.dropped_events),
        reported_bytes: a.reported_bytes.saturating_add(b.reported_bytes),
    }
}

fn add_footprints(a: Footprint, b: Footprint) -> Footprint {
    Footprint {
        rss_bytes: a.rss_bytes.saturating_add(b.rss_bytes),
        pss_bytes: add_known(a.pss_bytes, b.pss_bytes),
        heap_live_bytes: add_known(a.heap_live_bytes, b.heap_live_bytes),
        heap_is_exact: a.heap_is_exact && b.heap_is_exact,
        heap_untouched_bytes: a.heap_untouched_bytes.saturating_add(b.heap_untouched_bytes),
        allocator_unused_bytes: a.allocator_unused_bytes.saturating_add(b.allocator_unused_bytes),
        other_private_bytes: a.other_private_bytes.saturating_add(b.other_private_bytes),
        shared_bytes: a.shared_bytes.saturating_add(b.shared_bytes),
        file_bytes: a.file_bytes.saturating_add(b.file_bytes),
        unexplained_bytes: a.unexplained_bytes.saturating_add(b.unexplained_bytes),
        swapped_bytes: add_known(a.swapped_bytes, b.swapped_bytes),
    }
}

/// Adds each of `more` to the domain of the same name and device, and returns that one's index.
pub fn add_domains(sums: &mut Vec<Domain>, more: &[Domain]) -> Vec<u32> {
    let add_one = |more: &Domain| {
        let Some(index) = sums.iter().position(|sum| domain_key(sum) == domain_key(more)) else {
            sums.push(more.clone());
            return sums.len() as u32 - 1;
        };
        let sum = &mut sums[index];
        add(sum.counters.get_or_insert_default(), more.counters.unwrap_or_default());
        sum.estimated |= more.estimated;
        sum.reserved_bytes = add_known(sum.reserved_bytes, more.reserved_bytes);
        sum.unknown_frees = sum.unknown_frees.saturating_add(more.unknown_frees);
        sum.timeline = add_timelines(&sum.timeline, &more.timeline);
        let highest = sum.timeline.as_ref().and_then(|it| it.max_bytes.iter().zip(&it.start_ns).max());
        sum.peak_ns = highest.map_or(sum.peak_ns, |(_, &time)| time);
        sum.pool = sum.pool.zip(more.pool).map(|(a, b)| add_pools(a, b));
        for kind in &more.kinds {
            match sum.kinds.iter_mut().find(|it| it.kind == kind.kind) {
                Some(it) => it.live_bytes = it.live_bytes.saturating_add(kind.live_bytes),
                None => sum.kinds.push(kind.clone()),
            }
        }
        index as u32
    };
    more.iter().map(add_one).collect()
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// Returns where each of `more`'s domains went.
fn absorb(sum: &mut Process, more: Process) -> Vec<u32> {
    sum.copies = sum.copies.max(1).saturating_add(more.copies.max(1));
    sum.started_ns = sum.started_ns.min(more.started_ns);
    sum.ended_ns = sum.ended_ns.zip(more.ended_ns).map(|(a, b)| a.max(b));
    sum.lost_events = sum.lost_events.saturating_add(more.lost_events);
    sum.rss = add_timelines(&sum.rss, &more.rss);
    sum.footprint = sum.footprint.zip(more.footprint).map(|(a, b)| add_footprints(a, b));
    sum.uid = sum.uid.filter(|_| sum.uid == more.uid);
    for (ours, theirs) in [
        (&mut sum.cgroup, &more.cgroup),
        (&mut sum.container_id, &more.container_id),
        (&mut sum.unit, &more.unit),
    ] {
        if ours != theirs {
            ours.clear();
        }
    }
    add_new(&mut sum.gaps, more.gaps);
    add_new(&mut sum.notes, more.notes);
    add_domains(&mut sum.domains, &more.domains)
}

/// Workers have one parent, or parents that are workers, and differ only in the numbers in their command lines.
/// The first stands for all. Their usages are not yet joined.
pub fn join(snapshot: &mut Snapshot) {
    let mut joined = Vec::<Process>::new();
    let mut moves = Vec::new();
    let mut place_of = HashMap::new();
    let mut stand_in = HashMap::new();
    for mut process in snapshot.processes.drain(..) {
        process.parent_id = stand_in.get(&process.parent_id).copied().unwrap_or(process.parent_id);
        let name = frames::command_line(&process).replace(|c: char| c.is_ascii_digit(), "");
        let fate = (process.state, process.exit_code, process.exit_signal, process.oom_killed);
        let id = process.id;
        let place = *place_of.entry((process.parent_id, name, fate)).or_insert(joined.len());
        let domains = match joined.get_mut(place) {
            Some(first) => absorb(first, process),
            None => {
                joined.push(process);
                (0..joined[place].domains.len() as u32).collect()
            }
        };
        stand_in.insert(id, joined[place].id);
        moves.push((place as u32, domains));
    }
    let follow = |process: &mut u32, domain: &mut u32| {
        let (place, domains) = &moves[*process as usize];
        (*process, *domain) = (*place, domains[*domain as usize]);
    };
    snapshot.usages.iter_mut().for_each(|it| follow(&mut it.process, &mut it.domain));
    snapshot.details.iter_mut().for_each(|it| follow(&mut it.process, &mut it.domain));
    // The addresses of several processes don't make one map.
    snapshot.details.retain(|it| {
        joined[it.process as usize].copies == 0 || matches!(it.kind(), Kind::Error | Kind::LiveAtError)
    });
    snapshot.processes = joined;
}
