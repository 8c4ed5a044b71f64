//! A job that makes no call after the attach, and the export once it has made some.

use serde_json::{Value, json};

use super::{MIB, Torch, domain_json, file, uuid, versions, viewers};
use crate::support::{Daemon, Sandbox, Server, stdout, succeed};

/// The job and its forked worker, after a check of the job's totals against its answer to `order`.
fn processes_after(sandbox: &Sandbox, job: &mut Server, order: &str) -> [Value; 2] {
    let theirs: Value = serde_json::from_str(&job.order(order)).unwrap();
    let report: Value =
        serde_json::from_str(&stdout(&mut sandbox.ctl(&["snapshot", "--format=json"]))).unwrap();
    let processes: [Value; 2] = serde_json::from_value(report["processes"].clone()).unwrap();
    let totals = |device| {
        domain_json(&processes[0], "torch", device).map(|it| [&it["live_bytes"], &it["reserved_bytes"]])
    };
    assert_eq!(json!([totals("cuda:0"), totals("cuda:1")]), theirs);
    processes
}

/// Leaves the export in `pickle`.
fn attach(sandbox: &Sandbox, torch: &Torch, setting: &str, pickle: &str) -> [Value; 2] {
    let mut command = torch.over_stand_in(sandbox.command(torch.path("bin/python")));
    command.arg(file("hung.py")).env("PYTORCH_CUDA_ALLOC_CONF", setting).env("CUDA_VISIBLE_DEVICES", "1,0");
    let mut job = Server::spawn(command.env("STANDIN_NVML", sandbox.path("")));
    let mut daemon = torch.over_stand_in(sandbox.memtraced());
    daemon.args(["--heap=off", "--follow-pid", &job.pid]).env("STANDIN_NVML", sandbox.path(""));
    let _daemon = Daemon::spawn(sandbox, daemon.stderr(std::process::Stdio::null()));
    let while_hung = processes_after(sandbox, &mut job, "");
    succeed(&mut sandbox.ctl(&["snapshot", "-o", "hung.pickle"]));
    processes_after(sandbox, &mut job, "work");
    let text = stdout(&mut sandbox.ctl(&["snapshot", "--domain=torch"]));
    assert!(!text.contains("code with no stack") && !text.contains("unseen blocks, mean age"), "{text}");
    succeed(&mut sandbox.ctl(&["snapshot", "-o", pickle]));
    while_hung
}

#[test]
fn a_hung_job_shows_its_totals_beside_the_drivers_and_its_exports_open_in_pytorchs_visualizer() {
    let sandbox = need!(Sandbox::new());
    let torches = need!(versions());
    for older in &torches[1..] {
        attach(&sandbox, older, "", "older.pickle");
    }
    for (setting, pickle) in [("", "plain.pickle"), ("expandable_segments:True", "expandable.pickle")] {
        let [job, worker] = attach(&sandbox, &torches[0], setting, pickle);
        for (gpu, index) in [(&job["gpus"][0], 1), (&job["gpus"][1], 0)] {
            let found = ["index", "uuid", "context_and_unseen_bytes"].map(|key| &gpu[key]);
            assert_eq!(json!(found), json!([index, uuid(index), 300 * MIB]));
        }
        let pool = domain_json(&job, "torch", "cuda:0").unwrap();
        assert_eq!([&pool["unseen_bytes"], &pool["private_pool_bytes"]], [&pool["live_bytes"], &json!(null)]);
        // It has a copy of its parent's figures, and none of the memory.
        assert_eq!((domain_json(&worker, "torch", "cuda:0"), &worker["gpus"]), (None, &json!([])));
    }
    let steps =
        need!(viewers::play_in_visualizer(&sandbox, &["hung.pickle", "plain.pickle", "expandable.pickle"]));
    assert!(steps[0] == 0 && steps[1..].iter().all(|&steps| steps >= 10), "{steps:?}");
}
