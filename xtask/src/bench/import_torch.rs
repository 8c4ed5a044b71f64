//! What tracing costs `import torch`, which allocates under deep stacks and mostly from call sites that run once.

use std::{cell::RefCell, collections::BTreeSet, fs, process::Command};

use anyhow::Context;

use super::{Bench, Variant, at_most, attached::Attached, compare_over, items, median, row, verdict};
use crate::{shell::Run, tools};

const ROUNDS: usize = 3;

/// It writes its time to the file that it is given.
const SCRIPT: &str = "import pathlib, sys, time; start = time.time(); import torch; \
                      pathlib.Path(sys.argv[1]).write_text(str(time.time() - start))";

/// What the traced imports of one variant have taken besides time.
#[derive(Default)]
struct Costs {
    daemon_megabytes: Vec<f64>,
    file_megabytes: Vec<f64>,
    /// The kinds of gap in any of them.
    gaps: BTreeSet<String>,
}

impl Costs {
    /// Prints them, and returns the medians of the daemon's memory and the file's size.
    fn print(&mut self, variant: &str) -> [f64; 2] {
        let medians = [median(&mut self.daemon_megabytes), median(&mut self.file_megabytes)];
        println!("{}", row(&format!("{variant}: the daemon's most MB"), &self.daemon_megabytes));
        println!("{}", row(&format!("{variant}: the file's MB"), &self.file_megabytes));
        println!("  {variant}: gaps {:?}", self.gaps);
        medians
    }
}

struct Import<'a> {
    bench: &'a Bench,
    command: Vec<String>,
}

impl<'a> Import<'a> {
    fn new(bench: &'a Bench) -> anyhow::Result<Self> {
        let prefix = tools::torches(false)?.remove(0);
        // Through env, since sudo drops that variable.
        let command = vec![
            "env".into(),
            format!("LD_LIBRARY_PATH={}", prefix.join("standin").display()),
            prefix.join("bin/python").display().to_string(),
            "-c".into(),
            SCRIPT.into(),
            bench.scratch.path().join("seconds").display().to_string(),
        ];
        Ok(Self { bench, command })
    }

    /// Takes the time that the last import has written.
    fn seconds(&self) -> anyhow::Result<f64> {
        let file = self.bench.scratch.path().join("seconds");
        let seconds = fs::read_to_string(&file).context("the import has failed")?.parse()?;
        fs::remove_file(file)?;
        Ok(seconds)
    }

    fn untraced(&self) -> anyhow::Result<f64> {
        Command::new(&self.command[0]).args(&self.command[1..]).read()?;
        self.seconds()
    }

    fn traced(&self, options: &[&str], costs: &RefCell<Costs>) -> anyhow::Result<f64> {
        let file = self.bench.last_file();
        let output = format!("--output={}", file.display());
        let command = Vec::from_iter(self.command.iter().map(String::as_str));
        let daemon = Attached::start(self.bench, &[options, &[&output, "--"], &command].concat())?;
        let mut costs = costs.borrow_mut();
        costs.daemon_megabytes.push(daemon.most_megabytes_until_it_exits()?);
        costs.file_megabytes.push(file.metadata()?.len() as f64 / 1e6);
        let report = self.bench.report()?;
        let gaps = items(&report["processes"]).flat_map(|process| items(&process["gaps"]));
        costs.gaps.extend(gaps.filter_map(|gap| gap["kind"].as_str()).map(String::from));
        self.seconds()
    }
}

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let import = Import::new(bench)?;
    let costs: [RefCell<Costs>; 3] = Default::default();
    let variants: [Variant; 4] = [
        ("untraced", &|| import.untraced()),
        ("exact", &|| import.traced(&["--heap=exact"], &costs[0])),
        ("sampled", &|| import.traced(&["--heap=sampled"], &costs[1])),
        ("off", &|| import.traced(&["--heap=off"], &costs[2])),
    ];
    let [_, exact, sampled, _] = compare_over(ROUNDS, "Seconds to import PyTorch", 0, variants)?;
    let costs = costs.map(RefCell::into_inner);
    let is_whole = costs.iter().all(|costs| !costs.gaps.contains("lost_events"));
    for (variant, mut costs) in ["exact", "sampled", "off"].into_iter().zip(costs) {
        costs.print(variant);
    }
    at_most(1.6, ("exact", exact), ("sampled", sampled));
    verdict("no event lost", is_whole);
    Ok(())
}

pub fn fast(bench: &Bench) -> anyhow::Result<()> {
    let import = Import::new(bench)?;
    let costs = RefCell::default();
    let recorded = || {
        let seconds = import.traced(&["--fast"], &costs)?;
        bench.recorded_heap().map(|_| seconds)
    };
    let variants: [Variant; 2] = [("untraced", &|| import.untraced()), ("--fast", &recorded)];
    let [untraced, fast] = compare_over(ROUNDS, "Seconds to import PyTorch", 0, variants)?;
    let mut costs = costs.into_inner();
    let [daemon, file] = costs.print("--fast");
    at_most(1.8, ("--fast", fast), ("untraced", untraced));
    verdict("the daemon under 400 MB", daemon < 400.0);
    verdict("a file under 15 MB", file < 15.0);
    verdict("no gap", costs.gaps.is_empty());
    Ok(())
}
