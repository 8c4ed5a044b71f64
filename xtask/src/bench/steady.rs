//! Whether twenty runs of an unchanged pytest suite pass `memtracectl check` against a first one.

use std::{fs, process::Command};

use serde_json::Value;

use super::{Bench, verdict};
use crate::{
    shell::{Run, workspace},
    tools,
};

const RUNS: usize = 20;

pub fn run(bench: &Bench) -> anyhow::Result<()> {
    let python = tools::python_tools()?.join("python");
    let folder = bench.scratch.path();
    fs::copy(workspace().join("examples/pytest_suite/test_orders.py"), folder.join("test_orders.py"))?;
    let trace =
        || bench.traced(&["--fast"])?.arg(&python).args(["-m", "pytest", "-q"]).current_dir(folder).read();
    trace()?;
    let baseline = folder.join("baseline.memtrace");
    fs::copy(bench.last_file(), &baseline)?;

    let selections = ["", "test_import", "test_export", "test_totals", "test_round_trip"];
    let mut passes = 0;
    let mut widest: f64 = 0.0;
    for _ in 0..RUNS {
        trace()?;
        let mut has_passed = true;
        for name in selections {
            let mut check = Command::new(bench.programs.join("memtracectl"));
            check
                .args(["check", "--max-increase=5%", "--format=json", "--baseline"])
                .arg(&baseline)
                .arg(bench.last_file());
            let output = check.args((!name.is_empty()).then(|| format!("--match={name}"))).output()?;
            let result = &serde_json::from_slice::<Value>(&output.stdout)?["results"][0];
            let figure = |key: &str| result[key].as_f64().unwrap_or(f64::NAN);
            widest = widest.max((figure("bytes") / figure("baseline_bytes") - 1.0).abs());
            has_passed &= output.status.success();
        }
        passes += usize::from(has_passed);
    }
    println!(
        "{passes} of {RUNS} runs pass at 5%, as a whole and test by test. No figure moves by more than {:.2}%",
        100.0 * widest
    );
    verdict("every run passes", passes == RUNS);
    Ok(())
}
