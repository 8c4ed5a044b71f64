//! Programs that call the driver themselves: on the stand-in, and on NVIDIA's own.

use std::path::PathBuf;

use serde_json::json;

use super::{MIB, Torch, process_json, squeezed, uuid, versions};
use crate::support::{Sandbox, Server, stdout, tool};

/// Runs driver_calls.c under memtraced, with its two GPUs swapped.
fn start(sandbox: &Sandbox, torch: &Torch, variables: &[(&str, &str)]) -> Server {
    let driver = torch.path("standin/libcuda.so.1");
    let library = sandbox.build("../cuda/collective.c", "libcollective.so", &["-shared", "-fPIC", &driver]);
    let program = sandbox.build("../cuda/driver_calls.c", "driver_calls", &[&library, &driver]);
    let mut traced = torch.over_stand_in(sandbox.traced(&["--heap=off"], &[&program]));
    traced
        .env("CUDA_VISIBLE_DEVICES", "1,0")
        .env("STANDIN_NVML", sandbox.path(""))
        .envs(variables.iter().copied());
    Server::spawn(traced.stderr(std::process::Stdio::null()))
}

#[test]
fn calls_go_to_their_contexts_device_and_handles_live_as_long_as_the_driver_says() {
    let sandbox = need!(Sandbox::new());
    let program = start(&sandbox, &need!(versions())[0], &[]);
    let process = process_json(&sandbox, &["snapshot"]);
    // The stand-in's NVML has its own books, and 300 MiB for a context.
    let gpu = |device: &str, index: u8, in_handles: u64, in_blocks: u64| {
        json!({
            "device": device, "index": index, "uuid": uuid(index),
            "counted_bytes": in_handles + in_blocks,
            "driver_bytes": in_handles + in_blocks + 300 * MIB,
            "context_and_unseen_bytes": 300 * MIB,
            "outside": [
                {"library": "libcollective.so", "module": sandbox.path("libcollective.so"), "bytes": in_handles},
                {"library": "driver_calls", "module": sandbox.path("driver_calls"), "bytes": in_blocks},
            ],
        })
    };
    assert_eq!(process["gpus"], json!([gpu("cuda:0", 1, 4 * MIB, 69), gpu("cuda:1", 0, 32 * MIB, 58)]));
    let text = squeezed(&stdout(&mut sandbox.ctl(&["snapshot", "--device=cuda:1"])));
    let row = "cuda:1 0 GPU-a0a0a0a0 32.0 MiB 332 MiB 300 MiB libcollective.so 32.0 MiB, driver_calls 58 B";
    assert!(text.contains(row) && !text.contains("GPU-a1"), "{text}");

    drop(program);
    let report = sandbox.report();
    let live = |name, device| report.processes[0].domain(name, device).counters.live_bytes;
    assert_eq!([live("pinned", None), live("cuda", Some("cuda:1"))], [64 * MIB, 32 * MIB + 58]);
    assert!(report.processes[0].domains.iter().all(|it| it.domain != "cuda" || it.device.is_some()));
    let ended = &process_json(&sandbox, &["report", "out.memtrace"])["gpus"][0];
    assert_eq!([&ended["uuid"], &ended["driver_bytes"]], [&json!(uuid(1)), &json!(null)]);
}

#[test]
fn an_nvml_that_hangs_costs_only_its_own_figures() {
    let sandbox = need!(Sandbox::new());
    let _program = start(&sandbox, &need!(versions())[0], &[("STANDIN_NVML_HANGS", "1")]);
    for _ in 0..2 {
        let gpu = &process_json(&sandbox, &["snapshot"])["gpus"][1];
        assert_eq!([&gpu["counted_bytes"], &gpu["driver_bytes"]], [&json!(32 * MIB + 58), &json!(null)]);
    }
}

#[test]
fn the_real_driver_is_probed_by_its_exports_and_by_what_it_hands_to_a_runtime() {
    let sandbox = need!(Sandbox::new());
    let driver: PathBuf = need!(tool("libcuda/cuda-compat/libcuda.so.1"));
    let run_path = format!("-Wl,-rpath,{}", driver.parent().unwrap().display());
    let program =
        sandbox.build("../cuda/real_driver.c", "real_driver", &[driver.to_str().unwrap(), &run_path]);
    let untraced = stdout(&mut sandbox.command(&program));
    for options in [&["--heap=off"][..], &["--heap=off", "--safe-returns"]] {
        let traced = stdout(&mut sandbox.traced(options, &[&program]));
        assert_eq!(traced.lines().count(), 32);
        for (traced, untraced) in traced.lines().zip(untraced.lines()) {
            assert!(traced.contains(" exported ") && traced != untraced, "it has no breakpoint: {traced}");
        }
        // With no GPU, every call fails.
        let report = sandbox.report();
        let domains =
            || report.processes[0].domains.iter().filter(|it| ["cuda", "pinned"].contains(&&*it.domain));
        let failed = |function| domains().map(|it| it.under(function).failed_count).sum::<u64>();
        assert_eq!([failed("by_export"), failed("by_address")], [11, 11]);
        assert_eq!(domains().map(|it| it.unknown_frees).sum::<u64>(), 10);
        assert_eq!(report.gap_kinds(), ["heap_off"]);
    }
}
