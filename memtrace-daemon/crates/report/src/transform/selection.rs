//! The options that all reports share, and the order in which they are applied.

use std::cmp::Reverse;

use hashbrown::HashMap;
use memtrace_proto::{Gap, Process, Snapshot, resolution::Accuracy};
use regex_lite::Regex;

use super::{
    compact::drop_unused_stacks,
    error::{Error, Reason},
    filter::{Filter, drop_matching, keep_matching},
    findings,
    fold::{Frames, fold},
    group::Group,
    needs::Needs,
    window::{Times, apply_window, sample_for_page},
    workers::merge_workers,
};
use crate::{
    display::paint::Paint,
    model::{
        domain::{DomainKey, primary_domain},
        frame,
        noise::job_has_ended,
        view::View,
    },
};

/// Which part of a snapshot a report shows, and how. The default is all of it, ranked by live bytes.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct Selection {
    /// Only this process (repeatable)
    #[arg(long, value_name = "PID")]
    pub pid: Vec<u32>,

    /// Only processes of this host, among merged files
    #[arg(long, value_name = "HOST")]
    pub host: Option<String>,

    /// Only processes of this Kubernetes pod
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub pod: Option<String>,

    /// Only this domain: heap, torch, cuda, pinned, resident or mapped
    #[arg(long, value_name = "DOMAIN")]
    pub domain: Option<String>,

    /// Only memory on this device, such as cuda:0 or cpu
    #[arg(long, value_name = "DEVICE")]
    pub device: Option<String>,

    /// A moment or a window
    #[command(flatten)]
    pub times: Times,

    /// The figure by which stacks are ranked [default: live; in text and HTML, peak for a window or once the job has ended]
    #[arg(long, value_name = "VIEW")]
    pub view: Option<View>,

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

    /// Your own code is in the files, modules or functions that match, in place of the guess (repeatable)
    #[arg(long, value_name = "REGEX", value_parser = Regex::new)]
    pub own: Vec<Regex>,

    /// Sum the stacks of each line of your own code, or of each line, function or module that allocated
    #[arg(long, value_name = "WHAT", default_value = "stack")]
    pub group_by: Group,

    /// Show identical workers as one process
    #[arg(long)]
    pub merge_workers: bool,

    /// In text, don't shorten stacks or names
    #[arg(long)]
    pub whole_stacks: bool,

    /// Whether text is coloured
    #[arg(skip)]
    pub paint: Paint,
}

impl Selection {
    /// Prepares a snapshot for a [`Format`](crate::Format). It drops what was not asked for, and sorts the usages,
    /// largest first. The totals of the remaining domains still include the stacks that were dropped.
    pub fn apply(&self, snapshot: &mut Snapshot, format: impl Into<Needs>) -> Result<(), Error> {
        let needs = format.into();
        self.filter(snapshot, needs)?;
        if needs.gap_if_filtered && (self.top.is_some() || self.has_pattern()) {
            add_filtered_gap(snapshot);
        }
        if needs.samples {
            sample_for_page(snapshot);
        }
        if needs.one_domain {
            // These formats have one figure, and one mark for it.
            for domain in snapshot.processes.iter_mut().flat_map(|it| &mut it.domains) {
                domain.estimated |= self.view().accuracy(domain.resolution) != Accuracy::Unspecified;
            }
        }
        if self.merge_workers {
            if needs.separate_processes {
                return Err(Reason::CannotMergeWorkers.into());
            }
            merge_workers(snapshot);
        }
        if needs.folded_frames || self.group_by != Group::Stack {
            self.fold_and_group(snapshot);
        }
        let view = if needs.opens_on_peak { self.opening_view(&snapshot.processes) } else { self.view() };
        snapshot
            .usages
            .sort_by_key(|usage| Reverse((view.of(usage.counters), View::Allocated.of(usage.counters))));
        if let Some(top) = self.top.filter(|_| !needs.every_stack) {
            truncate_each_domain(snapshot, top);
        }
        drop_unused_stacks(snapshot);
        (needs.check)(snapshot)
    }

    /// The view that was asked for, or else the live bytes.
    pub fn view(&self) -> View {
        self.view.unwrap_or_default()
    }

    /// The same in a report for people, which opens on the peak of a window, or of a job that has ended.
    pub fn opening_view(&self, processes: &[Process]) -> View {
        let is_over = self.times.at.is_none() && (self.times.is_set() || job_has_ended(processes));
        self.view.unwrap_or(if is_over { View::Peak } else { View::Live })
    }

    /// Drops the processes, domains and stacks that were not asked for. Findings are about the chosen processes as a
    /// whole, since one domain or a few stacks could not show them.
    pub(super) fn filter(&self, snapshot: &mut Snapshot, needs: Needs) -> Result<(), Error> {
        let asked = Filter {
            pids: &self.pid,
            host: self.host.as_deref(),
            pod: self.pod.as_deref(),
            domain: self.domain.as_deref(),
            device: self.device.as_deref(),
        };
        asked.check(snapshot)?;
        let is_found = |pattern| snapshot.frames.iter().any(|it| frame::matches(it, pattern));
        if !self.own.is_empty() && !self.own.iter().any(is_found) {
            return Err(Reason::NoOwnCode(self.own[0].to_string()).into());
        }
        if let Some(window) = self.times.window(snapshot)? {
            Filter { domain: None, device: None, ..asked }.apply(snapshot);
            apply_window(snapshot, window)?;
            if snapshot.processes.is_empty() {
                return Err(Reason::NobodyRan.into());
            }
        }
        if needs.findings {
            Filter { domain: None, device: None, ..asked }.apply(snapshot);
            let found = findings::find(snapshot, &self.own);
            snapshot.info.get_or_insert_default().findings = Some(found);
        } else if let Some(info) = &mut snapshot.info {
            info.findings = None;
        }
        if needs.one_domain && asked.domain.is_none() {
            let domains = snapshot.processes.iter().flat_map(|process| &process.domains);
            let primary = primary_domain(domains.filter(|it| asked.keeps_domain(it))).map(str::to_owned);
            let narrower = Filter { domain: primary.as_deref(), ..asked };
            if narrower.device.is_some() {
                // The chosen processes may have the device only in another domain.
                narrower.check(snapshot)?;
            }
            narrower.apply(snapshot);
        } else {
            asked.apply(snapshot);
        }
        if let Some(pattern) = &self.matching {
            keep_matching(snapshot, pattern)?;
        }
        if let Some(pattern) = &self.exclude {
            drop_matching(snapshot, pattern);
        }
        Ok(())
    }

    /// Applies `--frames` and `--group-by`.
    pub(super) fn fold_and_group(&self, snapshot: &mut Snapshot) {
        fold(snapshot, self.frames);
        self.group_by.apply(snapshot, &self.own);
    }

    /// Whether `--match` or `--exclude` is given.
    pub(crate) fn has_pattern(&self) -> bool {
        self.matching.is_some() || self.exclude.is_some()
    }
}

fn add_filtered_gap(snapshot: &mut Snapshot) {
    let detail = "this file was saved with --top, --match or --exclude, so some of its stacks may be missing";
    let gap = Gap { kind: "filtered".into(), detail: detail.into() };
    for process in snapshot.processes.iter_mut().filter(|it| !it.gaps.contains(&gap)) {
        process.gaps.push(gap.clone());
    }
}

/// Keeps the first `limit` usages of each domain, over all processes.
fn truncate_each_domain(snapshot: &mut Snapshot, limit: usize) {
    let mut usages = std::mem::take(&mut snapshot.usages);
    let mut counts = HashMap::<_, usize>::new();
    usages.retain(|usage| {
        let count = counts.entry(DomainKey::of_usage(snapshot, usage)).or_default();
        *count += 1;
        *count <= limit
    });
    drop(counts);
    snapshot.usages = usages;
}

#[cfg(test)]
mod tests {
    use memtrace_proto::sample::sample;

    use super::*;
    use crate::model::view::Amount;

    fn select(selection: Selection) -> Result<Snapshot, Error> {
        let mut snapshot = sample();
        selection.apply(&mut snapshot, Needs::NONE)?;
        snapshot.validate().unwrap();
        Ok(snapshot)
    }

    #[test]
    fn keeps_the_largest_stack_of_one_process_and_its_totals() {
        let snapshot = select(Selection { pid: vec![11], top: Some(1), ..Selection::default() }).unwrap();
        assert_eq!(snapshot.processes, sample().processes[1..]);
        assert_eq!(snapshot.frames, sample().frames[..3]);
        let [usage] = &snapshot.usages[..] else { panic!() };
        assert_eq!((usage.process, View::Live.of(usage.counters)), (0, Amount { bytes: 2 << 20, count: 1 }));
        assert_eq!(snapshot.stacks[usage.stack as usize].frames, [0, 1, 2]);
    }

    #[test]
    fn refuses_what_is_not_there() {
        let refusal = |selection| select(selection).unwrap_err().to_string();
        assert!(refusal(Selection { pid: vec![12], ..Selection::default() }).contains("process 12 is not"));
        let own = vec![Regex::new("my_app").unwrap()];
        assert!(refusal(Selection { own, ..Selection::default() }).contains("\"my_app\" matches no frame"));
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
