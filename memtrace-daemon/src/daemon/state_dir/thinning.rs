//! Choosing the snapshots that a history gives up, so that those that stay are further apart the older they are.

/// A snapshot goes once its neighbours are closer together than this part of their age: 20 minutes after 8 hours.
const AGE_PER_GAP: f64 = 24.0;
/// The last snapshot of a daemon has what a restart has wiped, so it counts as if it filled this many times its gap.
const SHUTDOWN_WEIGHT: f64 = 8.0;
/// Thirty days.
const MAX_AGE_NS: u64 = 30 * 24 * 3600 * 1_000_000_000;

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub time_ns: u64,
    pub bytes: u64,
    pub is_of_shutdown: bool,
}

/// What a history may take.
#[derive(Clone, Copy)]
pub struct Room {
    pub count: usize,
    pub bytes: u64,
}

/// The index of the next of the `entries`, oldest first, to remove. Short of room, the thinning goes on evenly, so that the
/// history still reaches as far back.
pub fn next_to_go(entries: &[Entry], now_ns: u64, room: Room) -> Option<usize> {
    if now_ns.saturating_sub(entries.first()?.time_ns) > MAX_AGE_NS && entries.len() > 1 {
        return Some(0);
    }
    // The clock may have been set back. What seems to lie ahead then thins out like the past.
    let age = |entry: &Entry| now_ns.abs_diff(entry.time_ns).max(1) as f64;
    let newest = (0..entries.len()).min_by_key(|&at| now_ns.abs_diff(entries[at].time_ns))?;
    // Giving up the others would make no room for it.
    if entries[newest].bytes > room.bytes {
        return Some(newest);
    }
    let worth = |at: usize| {
        let (before, after) = (&entries[at - 1], &entries[at + 1]);
        let weight = if entries[at].is_of_shutdown { SHUTDOWN_WEIGHT } else { 1.0 };
        weight * (after.time_ns - before.time_ns) as f64 / age(before).min(age(after))
    };
    let inner = (1..entries.len() - 1).filter(|&at| at != newest);
    let least = inner.map(|at| (at, worth(at))).min_by(|a, b| a.1.total_cmp(&b.1));
    let fits = entries.len() <= room.count && entries.iter().map(|it| it.bytes).sum::<u64>() <= room.bytes;
    match least {
        Some((at, worth)) => (!fits || worth <= 1.0 / AGE_PER_GAP).then_some(at),
        None if fits => None,
        None => (0..entries.len()).find(|&at| at != newest).or(Some(newest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: u64 = 60_000_000_000;
    const WEEK: u64 = 7 * 24 * 60;
    const AMPLE: Room = Room { count: usize::MAX, bytes: u64::MAX };

    /// The ages in minutes, oldest first, of what is left of snapshots of one byte that were taken at these minutes.
    fn ages(minutes: impl IntoIterator<Item = u64>, room: Room) -> Vec<u64> {
        let mut entries = Vec::new();
        let mut now_ns = 0;
        for minute in minutes {
            now_ns = minute * MINUTE;
            entries.push(Entry { name: String::new(), time_ns: now_ns, bytes: 1, is_of_shutdown: false });
            entries.sort_by_key(|it| it.time_ns);
            while let Some(at) = next_to_go(&entries, now_ns, room) {
                entries.remove(at);
            }
        }
        entries.iter().map(|it| now_ns.abs_diff(it.time_ns) / MINUTE).collect()
    }

    #[test]
    fn a_week_keeps_under_200_and_no_gap_passes_a_24th_of_its_age() {
        let ages = ages((0..=WEEK).step_by(10), AMPLE);
        assert!(ages.len() < 200 && ages[0] == WEEK, "{ages:?}");
        assert!(ages.windows(2).all(|pair| pair[0] - pair[1] <= (pair[1] / 24).max(10)), "{ages:?}");
    }

    #[test]
    fn short_of_room_it_still_reaches_back_and_stays_finest_at_the_end() {
        for room in [Room { count: 20, ..AMPLE }, Room { bytes: 20, ..AMPLE }] {
            let ages = ages((0..=WEEK).step_by(10), room);
            assert_eq!((ages.len(), ages[0], &ages[18..]), (20, WEEK, &[10, 0][..]));
            assert!(ages.iter().any(|age| (240..960).contains(age)), "{ages:?}");
        }
        assert_eq!(ages(0..9, Room { count: 1, ..AMPLE }), [0]);
        assert_eq!(ages(0..9, Room { bytes: 0, ..AMPLE }), [0; 0]);
    }

    #[test]
    fn a_snapshot_that_cannot_fit_costs_no_other() {
        let entry = |time_ns, bytes| Entry { name: String::new(), time_ns, bytes, is_of_shutdown: false };
        let entries = [entry(0, 1), entry(MINUTE, 1), entry(2 * MINUTE, 70)];
        assert_eq!(next_to_go(&entries, 2 * MINUTE, Room { bytes: 64, ..AMPLE }), Some(2));
    }

    #[test]
    fn nothing_stays_for_over_thirty_days() {
        assert!((29 * 24 * 60..=30 * 24 * 60).contains(&ages((0..10 * WEEK).step_by(120), AMPLE)[0]));
    }

    #[test]
    fn snapshots_from_before_the_clock_was_set_back_do_not_crowd_out_the_new() {
        let ages = ages((WEEK..WEEK + 50).chain(0..50), Room { count: 20, ..AMPLE });
        assert!(ages.iter().filter(|&&age| age < 50).count() > 15, "{ages:?}");
    }
}
