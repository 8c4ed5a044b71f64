//! Narrowing a snapshot to what the user asked for.

use std::{cmp::Reverse, collections::BTreeSet};

use anyhow::bail;
use memtrace_proto::{Counters, Domain, Frame, Gap, Process, Snapshot, Usage};
use regex_lite::Regex;

use super::{
    Format, Group, Paint, devices,
    fold::{Frames, fold, join_usages},
    frames, workers,
};

/// Which of a stack's figures a report is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum View {
    /// Allocated and not yet freed
    #[default]
    Live,
    /// Live at the moment when its process had the most
    Peak,
    /// Ever allocated
    Allocated,
    /// Freed almost at once
    Temporary,
}

impl View {
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::Peak => "peak",
            Self::Allocated => "allocated",
            Self::Temporary => "temporary",
        }
    }

    pub fn measure(self) -> &'static str {
        match self {
            Self::Live => "live bytes",
            Self::Peak => "bytes at each process's peak",
            Self::Allocated => "bytes allocated",
            Self::Temporary => "temporary bytes",
        }
    }

    /// Bytes and blocks.
    pub fn of(self, counters: Option<Counters>) -> (u64, u64) {
        let it = counters.unwrap_or_default();
        match self {
            Self::Live => (it.live_bytes, it.live_count),
            Self::Peak => (it.peak_bytes, it.peak_count),
            Self::Allocated => (it.allocated_bytes, it.allocated_count),
            Self::Temporary => (it.temporary_bytes, it.temporary_count),
        }
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct Selection {
    /// Only this process (repeatable)
    #[arg(long, value_name = "PID")]
    pub pid: Vec<u32>,

    /// Only processes of this host, among merged files
    #[arg(long, value_name = "HOST")]
    pub host: Option<String>,

    /// Only this domain: heap, torch, cuda, pinned, resident or mapped
    #[arg(long, value_name = "DOMAIN")]
    pub domain: Option<String>,

    /// Only memory on this device, such as cuda:0 or cpu
    #[arg(long, value_name = "DEVICE")]
    pub device: Option<String>,

    /// The figure by which stacks are ranked
    #[arg(long, value_name = "VIEW", default_value = "live")]
    pub view: View,

    /// Only the N largest stacks of each domain [default: 10 in text, otherwise all]
    #[arg(long, value_name = "N")]
    pub top: Option<usize>,

    /// Which frames are shown; JSON and snapshot files keep all
    #[arg(long, value_name = "WHICH", default_value = "merged")]
    pub frames: Frames,

    /// Only stacks with a frame whose function, file:line or module matches this regular expression
    #[arg(long = "match", value_name = "REGEX", value_parser = Regex::new)]
    pub matching: Option<Regex>,

    /// Only stacks with no such frame
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    pub exclude: Option<Regex>,

    /// Sum the stacks of each line, function or module
    #[arg(long, value_name = "WHAT", default_value = "stack")]
    pub group_by: Group,

    /// Show identical workers as one process
    #[arg(long)]
    pub merge_workers: bool,

    /// In text, don't shorten stacks or names
    #[arg(long)]
    pub whole_stacks: bool,

    #[arg(skip)]
    pub paint: Paint,
}

/// What tells a domain from the others in any process.
pub type DomainKey<'a> = (&'a str, Option<&'a str>);

pub fn domain_key(domain: &Domain) -> DomainKey<'_> {
    (&domain.name, domain.device.as_deref())
}

/// The domain that stands for the others where there is room for only one.
pub fn leading_domain<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    names.min_by_key(|name| domain_rank(name)).cloned()
}

/// The order in which reports show the domains.
pub fn domain_rank(name: &str) -> usize {
    ["heap", "torch", "cuda", "pinned", "resident", "mapped"]
        .iter()
        .position(|it| *it == name)
        .unwrap_or(usize::MAX)
}

/// The same, with GPUs before the CPU.
pub fn domain_order(key: DomainKey<'_>) -> (usize, bool, DomainKey<'_>) {
    (domain_rank(key.0), key.1 == Some("cpu"), key)
}

/// Each domain that any of the processes has, in order.
pub fn domain_keys(processes: &[Process]) -> Vec<DomainKey<'_>> {
    let ordered: BTreeSet<_> =
        processes.iter().flat_map(|it| &it.domains).map(domain_key).map(domain_order).collect();
    ordered.into_iter().map(|(.., key)| key).collect()
}

/// Whether the domain is of the kernel's pages, which lie under the blocks of the others.
pub fn is_of_pages(name: &str) -> bool {
    matches!(name, "resident" | "mapped")
}

/// Whether the pattern is found in the frame's function, its file and line, or its module.
pub fn is_match(pattern: &Regex, frame: &Frame) -> bool {
    let line = frame.file.as_ref().zip(frame.line).map(|(file, line)| format!("{file}:{line}"));
    [&frame.function, &frame.file, &line, &frame.module]
        .into_iter()
        .flatten()
        .any(|text| pattern.is_match(text))
}

pub fn domain_of<'a>(snapshot: &'a Snapshot, usage: &Usage) -> &'a Domain {
    &snapshot.processes[usage.process as usize].domains[usage.domain as usize]
}

/// Keeps the items that are `wanted`, and returns each old index's new one.
fn retain<T>(items: &mut Vec<T>, mut wanted: impl FnMut(usize, &T) -> bool) -> Vec<Option<u32>> {
    let mut moves = Vec::new();
    let mut kept = 0..;
    items.retain(|item| {
        let index = wanted(moves.len(), item).then(|| kept.next()).flatten();
        moves.push(index);
        index.is_some()
    });
    moves
}

impl Selection {
    /// Drops what was not asked for, and puts the usages in order, largest first. Totals stay as they are.
    pub fn apply(&self, snapshot: &mut Snapshot, format: Format) -> anyhow::Result<()> {
        // A flame graph adds up all that it is given, and domains are layers over the same bytes.
        self.narrow(snapshot, matches!(format, Format::Folded | Format::Pprof))?;
        if format == Format::Snapshot && (self.top.is_some() || self.is_filtered()) {
            let detail =
                "this file was saved with --top, --match or --exclude, so some of its stacks may be missing";
            let gap = Gap { kind: "filtered".into(), detail: detail.into() };
            snapshot
                .processes
                .iter_mut()
                .filter(|it| !it.gaps.contains(&gap))
                .for_each(|it| it.gaps.push(gap.clone()));
        }
        if self.merge_workers {
            if matches!(format, Format::Torch | Format::Chrome) {
                bail!("this format shows each process's own addresses. Leave out --merge-workers");
            }
            workers::join(snapshot);
            join_usages(snapshot);
        }
        if matches!(format, Format::Text | Format::Folded | Format::Pprof | Format::Html)
            || self.group_by != Group::Stack
        {
            self.simplify(snapshot);
        }
        snapshot
            .usages
            .sort_by_key(|usage| Reverse((self.view.of(usage.counters), View::Allocated.of(usage.counters))));
        // Text has its own limit, and sums what a filter leaves.
        if let Some(top) = self.top.filter(|_| format != Format::Text) {
            let mut usages = std::mem::take(&mut snapshot.usages);
            let mut seen = hashbrown::HashMap::new();
            usages.retain(|usage| {
                *seen.entry(domain_key(domain_of(snapshot, usage))).and_modify(|n| *n += 1).or_insert(1)
                    <= top
            });
            drop(seen);
            snapshot.usages = usages;
        }
        drop_unused_stacks(snapshot);
        if format == Format::Torch {
            super::torch::check(snapshot)?;
        }
        Ok(())
    }

    /// Drops the processes, domains and stacks that were not asked for; with `one_domain`, all domains but one.
    pub fn narrow(&self, snapshot: &mut Snapshot, one_domain: bool) -> anyhow::Result<()> {
        self.check(snapshot)?;
        let is_chosen = |process: &Process| {
            (self.pid.is_empty() || self.pid.contains(&process.pid))
                && self.host.as_ref().is_none_or(|host| host == frames::host(snapshot, process))
        };
        let chosen: Vec<_> = snapshot.processes.iter().map(is_chosen).collect();
        if !self.pid.is_empty() && !chosen.contains(&true) {
            bail!("that host has no such process. Leave out --pid to see those that it has");
        }
        let on_device = |domain: &&Domain| self.device.is_none() || self.device == domain.device;
        let names = snapshot
            .processes
            .iter()
            .flat_map(|process| &process.domains)
            .filter(on_device)
            .map(|it| &it.name);
        let name = self.domain.clone().or_else(|| leading_domain(names).filter(|_| one_domain));
        let wanted = |domain: &Domain| {
            name.as_ref().is_none_or(|name| *name == domain.name)
                && (self.device.is_none() || self.device == domain.device)
        };
        let mut theirs = snapshot.processes.iter().filter(|it| is_chosen(it)).flat_map(|it| &it.domains);
        if (self.domain.is_some() || self.device.is_some()) && !theirs.any(wanted) {
            bail!(
                "the chosen processes have no such domain or device. Leave out --domain and --device to see theirs"
            );
        }
        let domains: Vec<_> = snapshot
            .processes
            .iter_mut()
            .map(|it| retain(&mut it.domains, |_, domain| wanted(domain)))
            .collect();
        let processes = retain(&mut snapshot.processes, |index, _| chosen[index]);
        let follow = |process: &mut u32, domain: &mut u32| {
            let moved = processes[*process as usize].zip(domains[*process as usize][*domain as usize]);
            moved.inspect(|&indexes| (*process, *domain) = indexes).is_some()
        };
        snapshot.usages.retain_mut(|it| follow(&mut it.process, &mut it.domain));
        snapshot.details.retain_mut(|it| follow(&mut it.process, &mut it.domain));
        if let Some(info) = &mut snapshot.info {
            let everyone = self.pid.is_empty() && self.host.is_none();
            info.folded_domains.retain(|domain| everyone && wanted(domain));
            info.folded_gaps.retain(|_| everyone);
            info.folded_processes *= u64::from(everyone);
        }

        for (pattern, wanted) in [(&self.matching, true), (&self.exclude, false)] {
            let Some(pattern) = pattern else { continue };
            let hits: Vec<_> = snapshot.frames.iter().map(|frame| is_match(pattern, frame)).collect();
            let has_hit = |usage: &Usage| {
                snapshot.stacks[usage.stack as usize].frames.iter().any(|&it| hits[it as usize])
            };
            snapshot.usages.retain(|usage| has_hit(usage) == wanted);
            if wanted && snapshot.usages.is_empty() {
                bail!("no stack has a frame that matches \"{pattern}\"");
            }
        }
        Ok(())
    }

    /// Chooses the frames, and groups the stacks.
    pub fn simplify(&self, snapshot: &mut Snapshot) {
        fold(snapshot, self.frames);
        self.group_by.apply(snapshot);
    }

    pub fn is_filtered(&self) -> bool {
        self.matching.is_some() || self.exclude.is_some()
    }

    /// An empty report for a mistyped name would look like a healthy one.
    fn check(&self, snapshot: &Snapshot) -> anyhow::Result<()> {
        if let Some(pid) =
            self.pid.iter().find(|&&pid| snapshot.processes.iter().all(|process| process.pid != pid))
        {
            bail!("process {pid} is not in the snapshot. Leave out --pid to see those that are");
        }
        let domains = || snapshot.processes.iter().flat_map(|process| &process.domains);
        let names: BTreeSet<_> = domains().map(|domain| &*domain.name).collect();
        let devices: BTreeSet<_> = domains().filter_map(|domain| domain.device.as_deref()).collect();
        let hosts: BTreeSet<_> = snapshot.processes.iter().map(|it| frames::host(snapshot, it)).collect();
        for (what, asked, found) in
            [("host", &self.host, hosts), ("domain", &self.domain, names), ("device", &self.device, devices)]
        {
            if let Some(asked) = asked.as_deref().filter(|asked| !found.contains(asked)) {
                let found = if found.is_empty() { "none".into() } else { Vec::from_iter(found).join(", ") };
                let is_of_gpu = what == "device" || ["torch", "cuda", "pinned"].contains(&asked);
                let hint = if is_of_gpu { devices::late_hint(snapshot) } else { "" };
                bail!("the snapshot has no {what} \"{asked}\". It has: {found}{hint}");
            }
        }
        Ok(())
    }
}

/// A file that is made for one process should not tell what the others ran.
fn drop_unused_stacks(snapshot: &mut Snapshot) {
    let mut used = vec![false; snapshot.stacks.len()];
    let of_details = snapshot.details.iter_mut().filter_map(|detail| detail.stack.as_mut());
    let references: Vec<_> =
        snapshot.usages.iter_mut().map(|usage| &mut usage.stack).chain(of_details).collect();
    references.iter().for_each(|stack| used[**stack as usize] = true);
    let stacks = retain(&mut snapshot.stacks, |index, _| used[index]);
    references.into_iter().for_each(|stack| *stack = stacks[*stack as usize].unwrap_or_default());

    let mut used = vec![false; snapshot.frames.len()];
    snapshot.stacks.iter().flat_map(|stack| &stack.frames).for_each(|&frame| used[frame as usize] = true);
    let frames = retain(&mut snapshot.frames, |index, _| used[index]);
    for frame in snapshot.stacks.iter_mut().flat_map(|stack| &mut stack.frames) {
        *frame = frames[*frame as usize].unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::sample;

    #[test]
    fn a_file_that_lacks_stacks_says_so() {
        let kinds = |top, format| {
            let mut snapshot = sample();
            Selection { top, ..Selection::default() }.apply(&mut snapshot, format).unwrap();
            snapshot.processes[0].gaps.iter().any(|gap| gap.kind == "filtered")
        };
        assert!(
            kinds(Some(1), Format::Snapshot)
                && !kinds(None, Format::Snapshot)
                && !kinds(Some(1), Format::Json)
        );
    }

    fn select(selection: Selection) -> anyhow::Result<Snapshot> {
        let mut snapshot = sample();
        selection.apply(&mut snapshot, Format::Json)?;
        snapshot.validate().unwrap();
        Ok(snapshot)
    }

    #[test]
    fn keeps_the_largest_stack_of_one_process_and_its_totals() {
        let snapshot = select(Selection { pid: vec![11], top: Some(1), ..Selection::default() }).unwrap();
        assert_eq!(snapshot.processes, sample().processes[1..]);
        assert_eq!(snapshot.frames, sample().frames[..3]);
        let [usage] = &snapshot.usages[..] else { panic!() };
        assert_eq!((usage.process, View::Live.of(usage.counters)), (0, (2 << 20, 1)));
        assert_eq!(snapshot.stacks[usage.stack as usize].frames, [0, 1, 2]);
    }

    #[test]
    fn refuses_what_is_not_there() {
        let refusal = |selection| select(selection).unwrap_err().to_string();
        assert!(refusal(Selection { pid: vec![12], ..Selection::default() }).contains("process 12 is not"));
        assert!(
            refusal(Selection { domain: Some("hep".into()), ..Selection::default() })
                .ends_with("It has: heap")
        );
        assert!(
            refusal(Selection { device: Some("cuda:0".into()), ..Selection::default() })
                .contains("It has: none. After an attach")
        );
    }
}
