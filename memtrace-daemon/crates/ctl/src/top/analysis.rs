//! Working out, once for each snapshot, how fast each stack grows.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap};
use memtrace_proto::Snapshot;
use memtrace_report::{
    Format, Group, Needs, OwnCode, Selection, View,
    domain::DomainKey,
    leaks::{self, Shape},
};

/// A new baseline is kept this often. Growth is measured from the one before the newest, so over once or twice this.
const BASELINE_INTERVAL_NS: u64 = 15_000_000_000;
/// Growth is not measured over less time than this.
const MIN_WINDOW_NS: u64 = 5_000_000_000;
/// The share of a usage's movement that must be in one direction for it to have a rate. What goes up and down would
/// show one by chance.
const ONE_WAY_SHARE: f64 = 0.75;

/// A snapshot, with what `top` shows besides its figures.
pub struct Analysis {
    pub snapshot: Snapshot,
    pub own: OwnCode,
    /// For each stack, a hash of its frames. Unlike its index, that is the same in every snapshot.
    pub stack_hashes: Vec<u64>,
    /// One for each usage.
    pub growth: Vec<Growth>,
    /// How long the growth was measured for. `None` until there is a baseline, when there is only the growth that
    /// `leaks` finds in the timelines.
    pub window_ns: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Growth {
    /// How fast the live bytes change.
    pub bytes_per_minute: f64,
    /// Whether `leaks` would call it steady.
    pub is_steady: bool,
}

/// One usage in one snapshot.
#[derive(Clone, Copy, Default)]
struct Reading {
    live_bytes: f64,
    /// The sum of all the changes that it has been seen to make, whether up or down.
    moved_bytes: f64,
}

impl Reading {
    /// In bytes a minute. `None` if it has gone both up and down.
    fn rate_since(self, earlier: Self, window_ns: u64) -> Option<f64> {
        let change = self.live_bytes - earlier.live_bytes;
        let is_one_way = change.abs() >= (self.moved_bytes - earlier.moved_bytes) * ONE_WAY_SHARE;
        is_one_way.then(|| change * 60e9 / window_ns as f64)
    }
}

/// By a hash of the usage's process, domain, stack and kind.
type Readings = HashMap<u64, Reading>;

/// An earlier snapshot to measure growth from.
struct Baseline {
    taken_ns: u64,
    readings: Readings,
}

/// Analyzes one daemon's snapshots in turn, and remembers what it needs of the earlier ones.
pub struct Analyzer {
    selection: Selection,
    hasher: DefaultHashBuilder,
    /// When the daemon started. If that changes, it has been restarted and the baselines no longer apply.
    started_unix_ns: u64,
    /// At most two, the older first.
    baselines: Vec<Baseline>,
    latest: Readings,
}

impl Analyzer {
    pub fn new(selection: &Selection) -> Self {
        // Keep whole stacks, since the user can change the grouping at any time.
        let selection = Selection { group_by: Group::Stack, ..selection.clone() };
        Self {
            selection,
            hasher: DefaultHashBuilder::default(),
            started_unix_ns: 0,
            baselines: Vec::new(),
            latest: HashMap::new(),
        }
    }

    pub fn analyze(&mut self, mut snapshot: Snapshot) -> anyhow::Result<Analysis> {
        snapshot.details.clear();
        self.selection.apply(&mut snapshot, Needs::from(Format::Text).without_findings())?;
        let info = snapshot.info.clone().unwrap_or_default();
        if std::mem::replace(&mut self.started_unix_ns, info.started_unix_ns) != info.started_unix_ns {
            self.baselines.clear();
        }
        let frame_hashes: Vec<_> = snapshot.frames.iter().map(|frame| self.hasher.hash_one(frame)).collect();
        let stack_hashes: Vec<_> = (snapshot.stacks.iter())
            .map(|it| {
                (Vec::from_iter(it.frames.iter().map(|&frame| frame_hashes[frame as usize])), &it.truncation)
            })
            .map(|content| self.hasher.hash_one(content))
            .collect();

        let age_ns = |baseline: &Baseline| info.taken_ns.saturating_sub(baseline.taken_ns);
        let baseline = self.baselines.first().filter(|it| age_ns(it) >= MIN_WINDOW_NS);
        let window_ns = baseline.map(age_ns);
        let mut growth = Vec::new();
        let mut readings = Readings::new();
        for usage in &snapshot.usages {
            let key = self.hasher.hash_one((
                snapshot.processes[usage.process as usize].id,
                DomainKey::of_usage(&snapshot, usage),
                stack_hashes[usage.stack as usize],
                &usage.kind,
            ));
            let reading_in = |readings: &Readings| readings.get(&key).copied().unwrap_or_default();
            let live_bytes = View::Live.of(usage.counters).bytes as f64;
            let latest = reading_in(&self.latest);
            let moved_bytes = latest.moved_bytes + (live_bytes - latest.live_bytes).abs();
            let reading = Reading { live_bytes, moved_bytes };
            let measured = baseline.and_then(|it| reading.rate_since(reading_in(&it.readings), age_ns(it)));
            let trend = leaks::trend(&snapshot, usage).filter(|it| it.shape != Shape::Idle);
            growth.push(Growth {
                bytes_per_minute: measured.or(trend.map(|it| it.bytes_per_minute)).unwrap_or(0.0),
                is_steady: trend.is_some_and(|it| it.shape == Shape::Steady),
            });
            readings.insert(key, reading);
        }
        if self.baselines.last().is_none_or(|it| age_ns(it) >= BASELINE_INTERVAL_NS) {
            self.baselines.drain(..self.baselines.len().saturating_sub(1));
            self.baselines.push(Baseline { taken_ns: info.taken_ns, readings: readings.clone() });
        }
        self.latest = readings;
        let own = OwnCode::of(&snapshot, &self.selection.own);
        Ok(Analysis { snapshot, own, stack_hashes, growth, window_ns })
    }
}
