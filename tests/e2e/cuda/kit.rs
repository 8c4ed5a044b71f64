//! The folder of `cargo xtask gpu-kit`, on the stand-ins.

use std::{fs, path::Path};

use super::{squeezed, versions};
use crate::support::{Sandbox, skip, stdout, text};

/// Runs these cases, and returns the exit status and the table.
fn run(sandbox: &Sandbox, cases: &[&str], variables: &[(&str, &str)]) -> Option<(i32, String)> {
    let torch = &versions()?[0];
    let script = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("gpu-kit").join("run.py");
    if !script.exists() {
        return skip("it needs the kit, which `cargo xtask test` builds");
    }
    let mut kit = torch.over_stand_in(sandbox.command(torch.path("bin/python")));
    kit.arg(script).args(["--out=results", "--at-once=2", "--seconds=1000"]).args(cases);
    let output = kit.env("STANDIN_NVML", sandbox.path("")).envs(variables.iter().copied()).output().unwrap();
    Some((output.status.code().unwrap(), text(&output.stdout) + &text(&output.stderr)))
}

#[test]
fn the_kit_passes_all_that_the_stand_ins_can_serve() {
    let sandbox = need!(Sandbox::new());
    let cases = "doctor plain expandable graphs asynchronous pinned out_of_memory attach jax timing";
    let (status, table) = need!(run(&sandbox, &Vec::from_iter(cases.split(' ')), &[]));
    let count = |result| table.lines().filter(|line| line.starts_with(result)).count();
    assert_eq!((status, count("pass"), count("skip")), (0, 16, 1), "{table}");
    assert_eq!(fs::read_dir(sandbox.path("results")).unwrap().count(), 1);
}

#[test]
fn the_kit_keeps_the_snapshots_and_logs_of_a_case_that_fails() {
    let sandbox = need!(Sandbox::new());
    // NVML then knows of no process.
    let (status, table) = need!(run(&sandbox, &["doctor", "plain"], &[("STANDIN_NVML", "/nonexistent")]));
    assert!(
        status == 1 && squeezed(&table).contains("FAIL total against NVML NVML has no figure"),
        "{table}"
    );
    let kept = stdout(sandbox.command("tar").args(["-tzf", "results/failed.tar.gz"]));
    assert!(
        ["plain/1.memtrace", "plain/1.theirs", "plain/job.log"].iter().all(|it| kept.contains(it)),
        "{kept}"
    );
    assert!(!kept.contains("doctor"), "{kept}");
}
