//! CUDA and PyTorch: the real allocator, over the stand-in libraries of tests/cuda.

mod driver;
mod hung;
mod kit;
mod pools;
mod viewers;

use std::{
    env,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::support::{
    Daemon, Frame, Report, Sandbox, Server, Stack, refused, repository, skip, stdout, succeed, tool,
};

/// A virtual environment with one version of PyTorch.
struct Torch(PathBuf);

fn versions() -> Option<Vec<Torch>> {
    let found = env::var_os("MEMTRACE_TEST_TORCHES").map(|list| env::split_paths(&list).map(Torch).collect());
    found.or_else(|| skip("it needs PyTorch, which `cargo xtask test` installs"))
}

fn file(name: &str) -> String {
    repository().join("tests/cuda").join(name).to_str().unwrap().into()
}

impl Torch {
    fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().into()
    }

    fn has_trace(&self) -> bool {
        !self.0.ends_with("torch-2.1.2")
    }

    fn over_stand_in(&self, mut command: Command) -> Command {
        command.env("LD_LIBRARY_PATH", self.path("standin"));
        command
    }

    fn traced(&self, sandbox: &Sandbox, options: &[&str], script: &str) -> Command {
        self.over_stand_in(sandbox.traced(options, &[&self.path("bin/python"), &file(script)]))
    }
}

const MIB: u64 = 1 << 20;

/// The UUID of one of the stand-in's GPUs.
fn uuid(index: u8) -> String {
    format!("GPU-{}", [4, 2, 2, 2, 6].map(|bytes| format!("a{index}").repeat(bytes)).join("-"))
}

/// The first process in what memtracectl prints.
fn process_json(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let mut report: Value =
        serde_json::from_str(&stdout(sandbox.ctl(arguments).arg("--format=json"))).unwrap();
    report["processes"][0].take()
}

/// Its domain of this name on this device.
fn domain_json<'a>(process: &'a Value, name: &str, device: &str) -> Option<&'a Value> {
    process["domains"].as_array().unwrap().iter().find(|it| it["domain"] == name && it["device"] == device)
}

/// The text with one space between its words, as the rows of a table are easier to compare.
fn squeezed(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// Whether the stack passes the line of `script` that is marked with `function`.
fn passes(frames: &[Frame], script: &str, function: &str) -> bool {
    let source = std::fs::read_to_string(file(script)).unwrap();
    let line =
        source.lines().position(|line| line.ends_with(&format!("# line: {function}"))).unwrap() as u32 + 1;
    frames.iter().any(|frame| frame.function.as_deref() == Some(function) && frame.line == Some(line))
}

fn live_under(stacks: &[Stack], script: &str, function: &str) -> u64 {
    stacks.iter().filter(|it| passes(&it.frames, script, function)).map(|it| it.counters.live_bytes).sum()
}

fn equals_pytorchs_own_account(torch: &Torch, setting: &str) {
    let sandbox = need!(Sandbox::new());
    succeed(torch.traced(&sandbox, &["--heap=off"], "allocator.py").env("PYTORCH_CUDA_ALLOC_CONF", setting));
    for output in [&["-o", "ours.json"][..], &["-o", "ours.pickle"], &["-o", "ours.trace", "--format=chrome"]]
    {
        succeed(sandbox.ctl(&["report", "out.memtrace"]).args(output));
    }
    succeed(sandbox.command(torch.path("bin/python")).arg(file("compare.py")));

    let report = sandbox.report();
    let process = &report.processes[0];
    let kinds = report.gap_kinds();
    assert!(
        !kinds.contains(&"probed_late") && kinds.contains(&"torch_degraded") != torch.has_trace(),
        "{kinds:?}"
    );
    let gpu = process.domain("torch", Some("cuda:0"));
    let [error] = &gpu.out_of_memory[..] else { panic!("{:?}", gpu.out_of_memory) };
    assert!(error.requested_bytes == 2000 << 20 && passes(&error.frames, "allocator.py", "too_much"));
    assert_eq!(error.stacks.iter().map(|stack| stack.live_bytes).sum::<u64>(), gpu.counters.live_bytes);
    assert!(live_under(&gpu.stacks, "allocator.py", "weights") > 33 << 20);
    assert_eq!(process.domain("torch", Some("cpu")).counters.live_bytes, 12_345 + 54_321);
    assert_eq!(process.domain("pinned", None).counters.live_bytes, 4096);

    let text = stdout(&mut sandbox.ctl(&["report", "out.memtrace", "--domain=torch"]));
    for words in
        ["LARGEST FREE", "Out of memory on cuda:0", "asked for 1.95 GiB", "too_much", "allocator.py:"]
    {
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn blocks_events_and_totals_equal_pytorchs_own() {
    for torch in need!(versions()) {
        equals_pytorchs_own_account(&torch, "expandable_segments:False");
    }
}

#[test]
fn the_same_with_expandable_segments() {
    for torch in need!(versions()).iter().filter(|torch| torch.has_trace()) {
        equals_pytorchs_own_account(torch, "expandable_segments:True");
    }
}

#[test]
fn an_error_among_free_pieces_is_fragmentation_and_expandable_segments_mend_it() {
    let torch = &need!(versions())[0];
    let sandbox = need!(Sandbox::new());
    let run = |setting: &str| {
        let mut traced = torch.traced(&sandbox, &["--heap=off"], "fragments.py");
        (stdout(traced.env("PYTORCH_CUDA_ALLOC_CONF", setting)), sandbox.report().findings)
    };
    let (printed, found) = run("");
    assert_eq!(printed, "failed\n");
    assert_eq!([&found[0].kind, &found[1].kind], ["out_of_memory", "gpu_fragmentation"]);
    assert_eq!(found[1].bytes, (8 * 98) << 20);
    assert!(found[1].text.contains("under keep_result (fragments.py:"), "{found:#?}");

    let (printed, found) = run("expandable_segments:True");
    assert!(printed.is_empty() && found.iter().all(|it| it.kind == "spike"), "{printed} {found:#?}");
}

#[test]
fn a_missing_no_grad_is_one_leak_that_names_the_call_of_the_model() {
    let torch = &need!(versions())[0];
    let sandbox = need!(Sandbox::new());
    succeed(torch.traced(&sandbox, &["--heap=off"], "kept_graphs.py").arg("6"));
    let found = sandbox.report().findings;
    let [leak] = &Vec::from_iter(found.iter().filter(|it| it.kind == "leak"))[..] else {
        panic!("{found:#?}")
    };
    assert!(passes(&leak.frames, "kept_graphs.py", "evaluate"), "{leak:#?}");
    assert!(leak.text.contains("evaluate (kept_graphs.py:") && leak.text.contains("no_grad"), "{leak:#?}");
    let listed = stdout(&mut sandbox.ctl(&["leaks", "out.memtrace", "--domain=torch"]));
    assert!(listed.contains("Growing (1 cause)"), "{listed}");
}

#[test]
fn a_training_loop_with_spawned_workers() {
    let sandbox = need!(Sandbox::new());
    for torch in need!(versions()) {
        let theirs: [u64; 3] =
            serde_json::from_str(&stdout(&mut torch.traced(&sandbox, &["--heap=off"], "training.py")))
                .unwrap();
        let report = sandbox.report();
        let gpu = report.processes[0].domain("torch", Some("cuda:0"));
        assert_eq!([gpu.counters.live_bytes, gpu.counters.peak_bytes, gpu.reserved_bytes.unwrap()], theirs);
        // Adam keeps two more of each weight.
        assert!(live_under(&gpu.stacks, "training.py", "train") >= 2 * 4 * 1024 * 512);
        let samples = |stacks: &[Stack]| -> u64 {
            let samples = stacks.iter().filter(|stack| passes(&stack.frames, "training.py", "__getitem__"));
            samples.map(|stack| stack.counters.allocated_bytes).sum()
        };
        let domains = report.processes[1..].iter().flat_map(|it| &it.domains);
        let workers = domains.filter(|it| it.domain == "torch").map(|it| samples(&it.stacks));
        assert_eq!(workers.filter(|&bytes| bytes > 0).collect::<Vec<_>>(), [32 * 4096; 2]);
    }
}

#[test]
fn after_a_late_attach_the_totals_are_right_and_the_unseen_part_is_shown() {
    let sandbox = need!(Sandbox::new());
    let grpcurl = need!(tool("grpcurl/bin/grpcurl"));
    for torch in need!(versions()) {
        let mut holder = Server::spawn(
            torch.over_stand_in(sandbox.command(torch.path("bin/python"))).arg(file("holder.py")),
        );
        let daemon = Daemon::start(&sandbox, &["--heap=off", "--follow-pid", &holder.pid]);
        let mut last = String::new();
        for round in 1..=2 {
            last = holder.order("");
            let theirs: [u64; 2] = serde_json::from_str(&last).unwrap();
            let report = daemon.snapshot();
            let gpu = report.processes[0].domain("torch", Some("cuda:0"));
            assert_eq!([gpu.counters.live_bytes, gpu.reserved_bytes.unwrap()], theirs);
            assert_eq!((gpu.unseen_bytes, gpu.largest_free_bytes), (Some(theirs[0] - round * 4096), None));
            assert!(report.gap_kinds().contains(&"unseen_blocks"));
        }
        succeed(&mut sandbox.ctl(&["snapshot", "-o", "late.pickle"]));
        let sums = "import pickle; all = pickle.load(open('late.pickle', 'rb'))['segments']; \
                    print([sum(it[key] for it in all) for key in ['allocated_size', 'total_size']])";
        assert_eq!(stdout(sandbox.command(torch.path("bin/python")).args(["-c", sums])).trim(), last);
        // How a pickle and the trace start, in base64.
        for (format, start) in [("torch", "\"gAJ9"), ("chrome", "\"eyJiYXNlVGltZU5h")] {
            let request = format!(r#"{{"format": "{format}"}}"#);
            let socket = format!("unix://{}", sandbox.path("socket").display());
            let reply = stdout(sandbox.command(&grpcurl).args([
                "-plaintext",
                "-d",
                &request,
                &socket,
                "memtrace.v1.Memtrace/Export",
            ]));
            assert!(reply.contains(start), "{reply}");
        }
    }
}

#[test]
fn a_library_that_nobody_foresaw_is_probed_once_it_is_mapped() {
    let sandbox = need!(Sandbox::new());
    let torch = need!(versions()).remove(0);
    let script = format!(
        "LD_LIBRARY_PATH={} exec {} {}",
        torch.path("standin"),
        torch.path("bin/python"),
        file("holder.py")
    );
    let mut holder =
        Server::spawn(sandbox.traced(&["--heap=off"], &["sh", "-c", &script]).stderr(Stdio::null()));
    let theirs: [u64; 2] = serde_json::from_str(&holder.order("")).unwrap();
    let report = Report::parse(&stdout(&mut sandbox.ctl(&["snapshot", "--format=json"])));
    assert_eq!(report.processes[1].domain("torch", Some("cuda:0")).counters.live_bytes, theirs[0]);
    assert!(report.gap_kinds().contains(&"probed_late"));
}

#[test]
fn a_back_end_with_no_cache_says_so_and_shows_in_the_cuda_domain() {
    let sandbox = need!(Sandbox::new());
    let torch = need!(versions()).remove(0);
    let script = "import os, torch\ntry: torch.empty(1 << 30, device='cuda')\nexcept RuntimeError: pass\n\
                  kept = torch.empty(1000, device='cuda'); os._exit(0)";
    let traced = sandbox.traced(&["--heap=off"], &[&torch.path("bin/python"), "-c", script]);
    succeed(torch.over_stand_in(traced).env("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"));
    let report = sandbox.report();
    assert_eq!(report.processes[0].domain("cuda", Some("cuda:0")).counters.live_bytes, 4000);
    assert_eq!(report.processes[0].domain("cuda", Some("cuda:0")).out_of_memory.len(), 1);
    assert!(report.gap_kinds().contains(&"torch_degraded"));
    refused(&mut sandbox.ctl(&["report", "out.memtrace", "-o", "x.pickle"]), 1, &["no process has used"]);
}

#[test]
fn each_call_to_cuda_is_counted_once_on_its_device() {
    let sandbox = need!(Sandbox::new());
    let torch = need!(versions()).remove(0);
    let [runtime, driver, folder] =
        ["standin/libcudart.so.13", "standin/libcuda.so.1", "standin"].map(|it| torch.path(it));
    let program = sandbox.build(
        "../cuda/calls.c",
        "calls",
        &[&runtime, "-Wl,--no-as-needed", &driver, &format!("-Wl,-rpath,{folder}")],
    );
    let report = sandbox.trace(&[&program]);
    let process = &report.processes[0];
    let figures = |name, device| {
        let domain = process.domain(name, device);
        let stacks = domain
            .stacks
            .iter()
            .map(|it| (it.functions()[0], it.counters.allocated_bytes, it.counters.live_bytes));
        let mut stacks: Vec<_> = stacks.collect();
        stacks.sort();
        (stacks, domain.unknown_frees)
    };
    assert_eq!(figures("cuda", Some("cuda:0")), (vec![("by_malloc", 1001, 1001), ("too_much", 0, 0)], 0));
    let on_second = [
        ("by_async", 1003, 1003),
        ("by_driver", 1006, 1006),
        ("by_malloc", 1001, 0),
        ("by_managed", 1002, 1002),
        ("by_pitch", 1536, 1536),
        ("by_volume", 7680, 7680),
    ];
    assert_eq!(figures("cuda", Some("cuda:1")), (on_second.into(), 0));
    assert_eq!(
        figures("pinned", None),
        (vec![("by_host", 1004, 0), ("by_host", 1004, 1004), ("by_register", 1005, 1005)], 0)
    );
    assert_eq!(process.domain("cuda", Some("cuda:0")).out_of_memory[0].requested_bytes, 1 << 40);
    // The driver calls malloc while the return probes on it and on the runtime are pending.
    assert!(process.heap().stacks.iter().any(|stack| stack.functions().contains(&"by_managed")));
    assert_eq!(report.gap_kinds(), [""; 0]);
}

#[test]
fn a_failing_call_in_the_real_runtime_is_counted_whether_shared_or_static() {
    let sandbox = need!(Sandbox::new());
    let torch = need!(versions()).remove(0);
    let run_path = format!("-Wl,-rpath,{}", torch.path("real-cu13"));
    for library in ["real-cu13/libcudart.so.13", "real-cu13/libcudart_static.a"] {
        let program =
            sandbox.build("../cuda/calls.c", "calls", &[&torch.path(library), &run_path, "-ldl", "-lstdc++"]);
        assert_eq!(
            stdout(&mut sandbox.traced(&[], &[&program])),
            "35\n",
            "this needs a machine with no driver"
        );
        let report = sandbox.report();
        let [stack] = &report.processes[0].domain("cuda", Some("cuda:0")).stacks[..] else {
            panic!("{report:?}")
        };
        assert_eq!(
            (stack.functions()[0], stack.counters.failed_count, stack.counters.allocated_count),
            ("by_malloc", 1, 0)
        );
    }
}

#[test]
fn a_cpp_program_on_the_real_allocator_can_still_catch_its_error() {
    let sandbox = need!(Sandbox::new());
    let torch = need!(versions()).remove(0);
    let packages = stdout(
        sandbox
            .command(torch.path("bin/python"))
            .args(["-c", "import site; print(site.getsitepackages()[0])"]),
    );
    let flags = format!(
        "-std=c++20 -I{0}/torch/include -I{0}/nvidia/cu13/include -L{0}/torch/lib -lc10_cuda -lc10 -Wl,-rpath,{0}/torch/lib,-rpath-link,{1}",
        packages.trim(),
        torch.path("standin")
    );
    let program = sandbox.build("../cuda/no_python.cpp", "no_python", &flags.split(' ').collect::<Vec<_>>());
    assert_eq!(stdout(&mut torch.over_stand_in(sandbox.traced(&[], &[&program]))), "3145728\n");
    let report = sandbox.report();
    let gpu = report.processes[0].domain("torch", Some("cuda:0"));
    assert_eq!(
        (gpu.counters.live_bytes, gpu.counters.peak_bytes, gpu.out_of_memory.len()),
        (3 << 20, 6 << 20, 1)
    );
    assert!(gpu.stacks[0].functions().contains(&"load_model"));
    assert_eq!(report.gap_kinds(), [""; 0]);
}
