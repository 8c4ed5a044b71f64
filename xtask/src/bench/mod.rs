//! The benchmarks. Each alternates its variants within one run, and prints medians with their range.

mod attach;
mod attached;
mod history;
mod import_torch;
mod launches;
mod leaks;
mod load;
mod page;
mod pairs;
mod programs;
mod python;
mod scale;
mod shutdown;
mod soak;
mod steady;
mod torch;

use std::{ffi::OsString, path::PathBuf, process::Command};

use anyhow::{Context, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    setup,
    shell::{Run, as_root, build_release},
};

const ROUNDS: usize = 7;

type Benchmark = fn(&Bench) -> anyhow::Result<()>;

const BENCHMARKS: &[(&str, Benchmark)] = &[
    ("pairs", pairs::run),
    ("python", python::run),
    ("torch", torch::run),
    ("programs", programs::run),
    ("fast-pairs", pairs::fast),
    ("fast-programs", programs::fast),
    ("fast-python", python::fast),
    ("fast-objects-parse", |bench| python::fast_objects(bench, "parse")),
    ("fast-objects-walk", |bench| python::fast_objects(bench, "walk")),
    ("fast-torch", import_torch::fast),
    ("flat-out", load::flat_out),
    ("replay", load::replay),
    ("scale", scale::run),
    ("attach", attach::run),
    ("attach-torch", torch::attach),
    ("import-torch", import_torch::run),
    ("idle", attach::idle),
    ("launches", launches::run),
    ("history", history::run),
    ("leaks", leaks::run),
    ("steady", steady::run),
    ("page", page::run),
    ("shutdown", shutdown::run),
    ("soak", soak::run),
];

pub fn run(names: &[OsString]) -> anyhow::Result<()> {
    let known: Vec<_> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    ensure!(
        names.iter().all(|name| known.iter().any(|it| name == it)),
        "the benchmarks are: {}",
        known.join(", ")
    );
    setup::build_tools()?;
    let bench = Bench { programs: build_release()?, scratch: tempfile::tempdir()? };
    // These two take ten minutes each, and have to be asked for.
    let is_chosen = |name: &str| {
        names.iter().any(|it| it == name) || (names.is_empty() && !["leaks", "soak"].contains(&name))
    };
    let mut chosen = BENCHMARKS.iter().filter(|(name, _)| is_chosen(name));
    chosen.try_for_each(|(_, benchmark)| benchmark(&bench))
}

pub struct Bench {
    programs: PathBuf,
    scratch: TempDir,
}

impl Bench {
    /// memtraced with `options`, up to the place for its command.
    fn traced(&self, options: &[&str]) -> anyhow::Result<Command> {
        let mut daemon = as_root(self.programs.join("memtraced"))?;
        daemon.arg("--socket").arg(self.scratch.path().join("socket"));
        daemon.arg("--output").arg(self.last_file()).args(options).arg("--");
        Ok(daemon)
    }

    /// heaptrack, up to the place for its command.
    fn heaptrack(&self) -> anyhow::Result<Command> {
        setup::apt_install(&["heaptrack"])?;
        let mut heaptrack = Command::new("heaptrack");
        heaptrack.arg("--output").arg(self.scratch.path().join("heaptrack"));
        Ok(heaptrack)
    }

    /// The snapshot file of the last traced run.
    fn last_file(&self) -> PathBuf {
        self.scratch.path().join("last.memtrace")
    }

    fn report(&self) -> anyhow::Result<Value> {
        let mut report = Command::new(self.programs.join("memtracectl"));
        report.args(["report", "--format=json", "--view=allocated", "--top=5"]).arg(self.last_file());
        Ok(serde_json::from_str(&report.read()?)?)
    }

    /// The report of the last traced run. A result counts only if nothing is missing from it.
    fn exact_report(&self) -> anyhow::Result<Value> {
        let report = self.report()?;
        ensure!(report["lost_events"] == 0, "{} events were lost", report["lost_events"]);
        Ok(report)
    }

    /// The busiest heap of the last run with `--fast`. It counts only if it is whole, and the recorder's work.
    fn recorded_heap(&self) -> anyhow::Result<Value> {
        let report = self.exact_report()?;
        let (process, heap) = busiest_heap(&report)?;
        ensure!(process["heap_source"] == "recorder", "the heap's source was {}", process["heap_source"]);
        Ok(heap.clone())
    }
}

/// The elements of a JSON array.
fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// The process that has allocated most often, and its heap.
fn busiest_heap(report: &Value) -> anyhow::Result<(&Value, &Value)> {
    let heaps = items(&report["processes"])
        .filter_map(|process| Some((process, items(&process["domains"]).find(|it| it["domain"] == "heap")?)));
    heaps.max_by_key(|(_, heap)| heap["allocated_count"].as_u64()).context("no process has a heap")
}

/// The number that a workload prints.
fn figure(command: &mut Command) -> anyhow::Result<f64> {
    let printed = command.read()?;
    printed
        .lines()
        .find_map(|line| line.parse().ok())
        .with_context(|| format!("the workload printed {printed:?}"))
}

/// A name, and how to measure it once.
type Variant<'a> = (&'a str, &'a dyn Fn() -> anyhow::Result<f64>);

/// Prints a table with each median's ratio to that of the variant `base`, and returns the medians.
fn compare<const N: usize>(title: &str, base: usize, variants: [Variant; N]) -> anyhow::Result<[f64; N]> {
    compare_over(ROUNDS, title, base, variants)
}

fn compare_over<const N: usize>(
    rounds: usize,
    title: &str,
    base: usize,
    variants: [Variant; N],
) -> anyhow::Result<[f64; N]> {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..rounds {
        // Each takes its turn at being first.
        for index in (0..N).map(|index| (index + round) % N) {
            samples[index].push(variants[index].1()?);
        }
    }
    let medians = samples.each_mut().map(|samples| median(samples));
    println!("\n{title}: median (range) of {rounds} rounds");
    for ((name, _), (samples, median)) in variants.iter().zip(samples.iter().zip(medians)) {
        println!("{}{:.2} x {}", row(name, samples), median / medians[base], variants[base].0);
    }
    Ok(medians)
}

/// Measures several figures at once, `rounds` times, prints them and returns their medians.
fn survey<const N: usize>(
    title: &str,
    rounds: usize,
    names: [&str; N],
    mut measure: impl FnMut() -> anyhow::Result<[f64; N]>,
) -> anyhow::Result<[f64; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..rounds {
        samples.iter_mut().zip(measure()?).for_each(|(samples, figure)| samples.push(figure));
    }
    let medians = samples.each_mut().map(|samples| median(samples));
    println!("\n{title}: median (range) of {rounds} rounds");
    names.iter().zip(&samples).for_each(|(name, samples)| println!("{}", row(name, samples)));
    Ok(medians)
}

/// This sorts them.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn row(name: &str, sorted: &[f64]) -> String {
    let least = sorted[0];
    let median = sorted[sorted.len() / 2];
    let most = sorted[sorted.len() - 1];
    let digits = if median < 1.0 { 2 } else { usize::from(median < 100.0) };
    format!("  {name:36}{median:8.digits$} {:18}", format!("({least:.digits$}-{most:.digits$})"))
}

fn verdict(target: &str, met: bool) {
    println!("  target, {target}: {}", if met { "met" } else { "MISSED" });
}

/// The verdict on a target such as "exact at most 1.6 x untraced", given the two sides' names and figures.
fn at_most(factor: f64, (name, figure): (&str, f64), (base_name, base): (&str, f64)) {
    let ratio = figure / base;
    verdict(&format!("{name} at most {factor} x {base_name} ({ratio:.2})"), ratio <= factor);
}
