//! A snapshot, with what `top` works out about it once.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap};
use memtrace_proto::Snapshot;

use memtrace_report::{
    Format, Group, Selection, View,
    leaks::{self, Shape},
    select::{domain_key, domain_of},
};

/// Growth is measured against a snapshot that is between one and two of these old.
const WINDOW_NS: u64 = 15_000_000_000;
const MIN_WINDOW_NS: u64 = 5_000_000_000;

pub struct Books {
    pub snapshot: Snapshot,
    /// Names each stack in every snapshot.
    pub stack_keys: Vec<u64>,
    /// For each usage: how fast its live bytes change, in bytes a minute.
    pub growth: Vec<f64>,
    /// For each usage: whether `leaks` would call it steady.
    pub steady: Vec<bool>,
    /// How long the growth was measured for. With one snapshot there is only the growth that `leaks` finds.
    pub window_ns: Option<u64>,
}

/// A usage's live bytes, and all the changes up and down that they have been seen to make.
#[derive(Clone, Copy, Default)]
struct Reading {
    live: f64,
    moved: f64,
}

/// When a snapshot was taken, and each of its usages.
type Baseline = (u64, HashMap<u64, Reading>);

/// Makes the books of one daemon's snapshots.
pub struct Keeper {
    selection: Selection,
    hasher: DefaultHashBuilder,
    started_unix_ns: u64,
    /// The oldest first.
    baselines: Vec<Baseline>,
    latest: HashMap<u64, Reading>,
}

impl Keeper {
    pub fn new(selection: &Selection) -> Self {
        let selection = Selection { group_by: Group::Stack, ..selection.clone() };
        Self {
            selection,
            hasher: DefaultHashBuilder::default(),
            started_unix_ns: 0,
            baselines: Vec::new(),
            latest: HashMap::new(),
        }
    }

    pub fn open(&mut self, mut snapshot: Snapshot) -> anyhow::Result<Books> {
        snapshot.details.clear();
        self.selection.apply(&mut snapshot, Format::Text)?;
        let info = snapshot.info.clone().unwrap_or_default();
        if std::mem::replace(&mut self.started_unix_ns, info.started_unix_ns) != info.started_unix_ns {
            self.baselines.clear();
        }
        let frame_keys: Vec<_> = snapshot.frames.iter().map(|frame| self.hasher.hash_one(frame)).collect();
        let stack_keys: Vec<_> = (snapshot.stacks.iter())
            .map(|it| {
                (Vec::from_iter(it.frames.iter().map(|&frame| frame_keys[frame as usize])), &it.truncation)
            })
            .map(|content| self.hasher.hash_one(content))
            .collect();

        let baseline =
            self.baselines.first().filter(|(taken, _)| info.taken_ns.saturating_sub(*taken) >= MIN_WINDOW_NS);
        let window_ns = baseline.map(|(taken, _)| info.taken_ns - taken);
        let mut growth = Vec::new();
        let mut steady = Vec::new();
        let mut now = HashMap::new();
        for usage in &snapshot.usages {
            let process = &snapshot.processes[usage.process as usize];
            let domain = domain_of(&snapshot, usage);
            let key = self.hasher.hash_one((
                process.id,
                domain_key(domain),
                stack_keys[usage.stack as usize],
                &usage.kind,
            ));
            let live = View::Live.of(usage.counters).0 as f64;
            let trend = leaks::trend(&snapshot, usage);
            let latest = self.latest.get(&key).copied().unwrap_or_default();
            let reading = Reading { live, moved: latest.moved + (live - latest.live).abs() };
            let measured = baseline.zip(window_ns).and_then(|((_, then), window)| {
                let then = then.get(&key).copied().unwrap_or_default();
                // What goes up and down would show a rate by chance.
                let is_one_way = (live - then.live).abs() >= (reading.moved - then.moved) * 0.75;
                is_one_way.then(|| (live - then.live) * 60e9 / window as f64)
            });
            growth.push(
                measured
                    .or(trend.filter(|it| it.shape != Shape::Idle).map(|it| it.bytes_per_minute))
                    .unwrap_or(0.0),
            );
            steady.push(trend.is_some_and(|it| it.shape == Shape::Steady));
            now.insert(key, reading);
        }
        if self.baselines.last().is_none_or(|(taken, _)| info.taken_ns.saturating_sub(*taken) >= WINDOW_NS) {
            self.baselines.drain(..self.baselines.len().saturating_sub(1));
            self.baselines.push((info.taken_ns, now.clone()));
        }
        self.latest = now;
        Ok(Books { snapshot, stack_keys, growth, steady, window_ns })
    }
}
