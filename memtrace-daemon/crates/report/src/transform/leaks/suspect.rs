//! One entry for each cause of growth, however many lines, domains and processes show it, and their ranking.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use memtrace_proto::{Domain, Process, Snapshot, Usage, resolution::Accuracy};

use super::{
    evidence::is_python_arena,
    growth::Growth,
    lines::{LineId, Lines},
    search::in_process,
    trend::{Shape, Trend},
    usage::{rise, usage_span},
};
use crate::model::{
    domain::{DomainKey, domain_of, domain_rank},
    sum::sum_usages,
    timeline::{TimeSpan, most_at_once},
};

/// Less growth than this is noise.
const NOISE_BYTES: u64 = 128 << 10;
/// The same for figures from samples, which come in steps of 128 KiB or more.
const ESTIMATE_NOISE_BYTES: u64 = 2 << 20;
/// The least step that is worth telling, in bytes and as a part of its domain's peak.
const STEP_BYTES: u64 = 8 << 20;
const STEP_SHARE: u64 = 20;

/// One cause of growth, in the domain that shows it best.
pub struct Suspect {
    /// The growth of each of its lines in each process, with the most at stake first.
    pub parts: Vec<Growth>,
    /// The sum of their usages, under the first one's stack.
    pub usage: Usage,
    /// Their combined growth.
    pub trend: Trend,
    /// Indexes into the snapshot, the most affected first.
    pub processes: Vec<u32>,
    /// The name of the domain.
    pub domain: String,
    /// The first is that of the first part.
    pub devices: Vec<Option<String>>,
    /// The titles of the other domains in which it shows.
    pub also_in: Vec<String>,
    /// When its domain was traced in any of the processes.
    pub traced: TimeSpan,
    pub estimated: bool,
    /// How many lines it has.
    pub lines: usize,
    /// If those are several, the frame that has called the PyTorch model whose graph they belong to.
    pub model_call: Option<u32>,
    /// What ranks it.
    pub stake: f64,
}

/// What is the same for all that one entry stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Line(Option<LineId>),
    /// The tensors of one call of a model, named by the frame that makes the call.
    Graph(u32),
    Unknown,
}

/// The order in which domains are preferred: that which is nearest to what the program asked for comes first.
fn preference(domain: &Domain) -> (u8, bool) {
    let order = ["torch", "pinned", "cuda", "heap", "mapped"].iter().position(|it| *it == domain.name);
    (order.map_or(u8::MAX, |at| at as u8), domain.device.as_deref() == Some("cpu"))
}

/// A kept graph holds tensors from each line of a model, and the inputs and the loss from the lines around its call.
/// This gives the growth of all of those in one process a common cause.
fn causes(lines: &Lines, found: &[Growth]) -> Vec<Cause> {
    let snapshot = lines.snapshot;
    let is_graphs = |it: &&Growth| lines.are_own() && it.trend.shape != Shape::Step && it.has_holder();
    let tensors = found.iter().filter(is_graphs).filter(|it| domain_of(snapshot, &it.usage).name == "torch");
    let mut calls = Vec::from_iter(tensors.filter_map(|it| Some((it, lines.model_call(it.usage.stack)?))));
    calls.sort_by_key(|(it, _)| std::cmp::Reverse(it.trend.grown_bytes));
    let function = |frame: u32| {
        let frame = &snapshot.frames[frame as usize];
        (&frame.file, &frame.function)
    };
    let graph = |growth: &Growth| {
        let stack = growth.usage.stack;
        let caller = lines.model_call(stack).or(lines.site(stack))?;
        let is_in_step = |other: &Growth| {
            let span = other.trend.span;
            span.from_ns.abs_diff(growth.trend.span.from_ns) <= span.duration_ns() / 4
        };
        calls
            .iter()
            .find(|(other, call)| function(*call) == function(caller) && is_in_step(other))
            .map(|it| it.1)
    };
    let graphs: HashMap<_, _> =
        found.iter().filter(is_graphs).filter_map(|it| Some((it.line, graph(it)?))).collect();
    let cause = |it: &Growth| match (it.line, graphs.get(&it.line)) {
        (None, _) => Cause::Unknown,
        (_, Some(&call)) => Cause::Graph(call),
        (Some(line), None) => Cause::Line(line),
    };
    found.iter().map(cause).collect()
}

/// Whether the growth of pages with no known holder is news: that of no line, and not of malloc's heap if that is traced.
fn is_unexplained(snapshot: &Snapshot, pages: &Growth, found: &[Growth], usages: &[&Usage]) -> bool {
    let process: &Process = &snapshot.processes[pages.usage.process as usize];
    let heap_is_traced = process.domains.iter().any(|it| it.name == "heap" && it.stopped_ns.is_none())
        && process.gaps.iter().all(|gap| gap.kind != "allocator_not_probed");
    if domain_of(snapshot, &pages.usage).name != "resident"
        || heap_is_traced && process.notes.iter().all(|note| note.kind != "outside_heap")
    {
        return false;
    }
    let is_of_host =
        |it: &&Growth| domain_of(snapshot, &it.usage).device.as_deref().is_none_or(|it| it == "cpu");
    let mut by_domain = BTreeMap::<_, f64>::new();
    for growth in found.iter().filter(|it| it.has_holder()).filter(is_of_host) {
        *by_domain.entry(growth.usage.domain).or_default() += growth.trend.grown_bytes as f64;
    }
    let is_arena = |it: &&Usage| domain_of(snapshot, it).name == "mapped" && is_python_arena(snapshot, it);
    let python = sum_usages(&Vec::from_iter(usages.iter().copied().filter(is_arena)));
    let explained =
        by_domain.into_values().fold(0.0, f64::max) + rise(python.timeline.as_ref(), pages.trend.span);
    pages.trend.grown_bytes as f64 > 2.0 * explained
}

/// Splits one cause's growth in one process into that of the domain that shows it best, and the rest.
fn best_domain(snapshot: &Snapshot, parts: Vec<Growth>) -> (Vec<Growth>, Vec<Growth>) {
    let layer = |it: &Growth| (preference(domain_of(snapshot, &it.usage)), it.usage.kind.clone());
    let mut stakes = BTreeMap::<_, f64>::new();
    parts.iter().for_each(|it| *stakes.entry(layer(it)).or_default() += it.stake(snapshot));
    let most = stakes.values().copied().fold(0.0, f64::max);
    let best = stakes.into_iter().find(|(_, stake)| *stake >= most / 4.0).map(|(layer, _)| layer);
    parts.into_iter().partition(|it| Some(layer(it)) == best)
}

/// The causes of growth and of steps in the domains that are `wanted`, with the most at stake first. If `resident` or
/// `mapped` is wanted without the others, its pages with no known holder are listed even if another domain explains them.
pub fn suspects(lines: &Lines, wanted: Option<&dyn Fn(&Domain) -> bool>) -> Vec<Suspect> {
    let snapshot = lines.snapshot;
    let mut of_process = vec![Vec::new(); snapshot.processes.len()];
    snapshot.usages.iter().for_each(|usage| of_process[usage.process as usize].push(usage));
    let mut entries = BTreeMap::<_, (Vec<Growth>, Vec<Growth>)>::new();
    for usages in of_process {
        let found = in_process(lines, &usages);
        let is_listed = |it: &Growth| match wanted {
            Some(wanted) => wanted(domain_of(snapshot, &it.usage)),
            None => it.has_holder() || is_unexplained(snapshot, it, &found, &usages),
        };
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for (growth, cause) in found.iter().zip(causes(lines, &found)).filter(|(it, _)| is_listed(it)) {
            by_cause.entry(cause).or_default().push(growth.clone());
        }
        for (cause, mut parts) in by_cause {
            let is_step = parts.iter().all(|it| it.trend.shape == Shape::Step);
            parts.retain(|it| is_step || it.trend.shape != Shape::Step);
            let (best, others) = best_domain(snapshot, parts);
            let Some(first) = best.first() else { continue };
            let program =
                (cause == Cause::Unknown).then(|| &snapshot.processes[first.usage.process as usize].command);
            let layer = (preference(domain_of(snapshot, &first.usage)), first.usage.kind.clone());
            let entry = entries.entry((cause, is_step, layer, program)).or_default();
            entry.0.extend(best);
            entry.1.extend(others);
        }
    }
    let all = entries
        .into_iter()
        .map(|((cause, ..), (parts, others))| Suspect::new(snapshot, cause, parts, &others));
    let mut suspects = Vec::from_iter(all.filter(|it| !it.is_noise(snapshot)));
    suspects.sort_by(|a, b| b.stake.total_cmp(&a.stake));
    suspects
}

fn distinct<T: PartialEq>(all: impl Iterator<Item = T>) -> Vec<T> {
    all.fold(Vec::new(), |mut kept, it| {
        if !kept.contains(&it) {
            kept.push(it);
        }
        kept
    })
}

impl Suspect {
    /// There is at least one part.
    fn new(snapshot: &Snapshot, cause: Cause, mut parts: Vec<Growth>, others: &[Growth]) -> Self {
        parts.sort_by(|a, b| b.stake(snapshot).total_cmp(&a.stake(snapshot)));
        let first = &parts[0];
        let usages = Vec::from_iter(parts.iter().map(|it| &it.usage));
        let trends = || parts.iter().map(|it| it.trend);
        let span = trends().map(|it| it.span).fold(first.trend.span, TimeSpan::union);
        // The rate is taken over the whole span, so that the rates of workers that ran one after another don't add up.
        let grown: f64 = trends().map(|it| it.bytes_per_minute * it.span.duration_ns() as f64).sum();
        let trend = Trend {
            bytes_per_minute: grown / span.duration_ns().max(1) as f64,
            grown_bytes: most_at_once(
                parts.iter().map(|it| (usage_span(snapshot, &it.usage), it.trend.grown_bytes)),
            )
            .1,
            span,
            ..first.trend
        };
        let domain = domain_of(snapshot, &first.usage);
        let mut also_in = Vec::from_iter(others.iter().map(|it| DomainKey::of_usage(snapshot, &it.usage)));
        also_in.retain(|it| *it != DomainKey::of(domain));
        also_in.sort_by_key(|it| domain_rank(it.name));
        let lines = BTreeSet::from_iter(parts.iter().map(|it| it.line)).len();
        Self {
            usage: sum_usages(&usages),
            trend,
            processes: distinct(usages.iter().map(|it| it.process)),
            domain: domain.name.clone(),
            devices: distinct(usages.iter().map(|it| domain_of(snapshot, it).device.clone())),
            also_in: distinct(also_in.into_iter().map(DomainKey::title)),
            traced: usages
                .iter()
                .map(|it| usage_span(snapshot, it))
                .reduce(TimeSpan::union)
                .unwrap_or_default(),
            estimated: usages
                .iter()
                .map(|it| domain_of(snapshot, it))
                .any(|it| it.estimated || it.resolution.is_some_and(|it| it.live() != Accuracy::Unspecified)),
            lines,
            model_call: if let (Cause::Graph(call), 2..) = (cause, lines) { Some(call) } else { None },
            stake: parts.iter().map(|it| it.stake(snapshot)).sum(),
            parts,
        }
    }

    fn is_noise(&self, snapshot: &Snapshot) -> bool {
        let peak = domain_of(snapshot, &self.usage).counters.unwrap_or_default().peak_bytes;
        match self.trend.shape {
            Shape::Step => self.parts[0].trend.grown_bytes < STEP_BYTES.max(peak / STEP_SHARE),
            _ if domain_of(snapshot, &self.usage).estimated => self.trend.grown_bytes < ESTIMATE_NOISE_BYTES,
            _ => self.trend.grown_bytes < NOISE_BYTES,
        }
    }

    /// Whether its stack holds the memory. If not, it only touched or mapped an allocator's pages.
    pub fn has_holder(&self) -> bool {
        self.parts[0].has_holder()
    }

    /// Its domain, on its first device.
    pub fn key(&self) -> DomainKey<'_> {
        DomainKey { name: &self.domain, device: self.devices[0].as_deref() }
    }

    /// Such as `heap` or `torch on cuda:0, cuda:1`.
    pub fn title(&self) -> String {
        match BTreeSet::from_iter(self.devices.iter().flatten().map(String::as_str)) {
            devices if devices.len() > 1 => {
                format!("{} on {}", self.domain, Vec::from_iter(devices).join(", "))
            }
            _ => self.key().title(),
        }
    }

    /// How many stacks it has in the process that has the most.
    pub fn stacks(&self) -> usize {
        let in_process = |process: &u32| {
            self.parts.iter().filter(|it| it.usage.process == *process).map(|it| it.stacks).sum()
        };
        self.processes.iter().map(in_process).max().unwrap_or(0)
    }
}
