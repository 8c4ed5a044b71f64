//! Snapshots that the daemon takes by itself, the events that announce them, and closer looks.

use std::env;

use super::{busy, event, json, report, watch};
use crate::support::{Daemon, Sandbox, refused, skip, stdout, succeed, tool, wait_until};

#[test]
fn a_threshold_saves_a_snapshot_and_the_stream_tells_the_story() {
    let sandbox = need!(Sandbox::new());
    let mut server = busy(&sandbox);
    let _daemon = Daemon::start(&sandbox, &["--state-dir=state", "--snapshot-at-rss=48MiB"]);
    let _events = watch(&sandbox, "events", sandbox.ctl(&["events"]));
    let pid = server.pid.clone();
    refused(&mut sandbox.ctl(&["snapshot", "--saved=latest"]), 1, &["saved no snapshot"]);
    succeed(&mut sandbox.ctl(&["follow", &pid]));
    server.order("ll");
    drop(server);
    for kind in ["started", "growth", "rss_threshold", "ended"] {
        assert_eq!(event(&sandbox, "events", kind)["process"]["pid"].to_string(), pid);
    }

    let name = event(&sandbox, "events", "rss_threshold")["saved_snapshot"].as_str().unwrap().to_owned();
    let listing = stdout(&mut sandbox.ctl(&["saved"]));
    assert!(
        listing.lines().count() == 2 && listing.contains(&name) && listing.contains("passed 48"),
        "{listing}"
    );
    let file = format!("state/{name}.memtrace");
    for command in [&["snapshot", "--saved", &name][..], &["report", &file]] {
        // The books are those of that moment, and not of the end.
        let blocks = report(&mut sandbox.ctl(command)).by("leak").live_count;
        assert!((40..100).contains(&blocks), "{blocks}");
    }
    refused(
        &mut sandbox.ctl(&["snapshot", "--saved", &format!("../{file}")]),
        1,
        &["no snapshot is saved as"],
    );
    refused(&mut sandbox.as_nobody(&sandbox.ctl(&["saved"])), 1, &["for root"]);
}

#[test]
fn a_full_gpu_saves_a_snapshot() {
    let sandbox = need!(Sandbox::new());
    let torch = env::var_os("MEMTRACE_TEST_TORCHES").and_then(|list| env::split_paths(&list).next());
    let folder =
        need!(torch.or_else(|| skip("it needs PyTorch, which `cargo xtask test` installs"))).join("standin");
    let [runtime, driver] =
        ["libcudart.so.13", "libcuda.so.1"].map(|it| folder.join(it).display().to_string());
    let flags = [&*runtime, "-Wl,--no-as-needed", &driver, &format!("-Wl,-rpath,{}", folder.display())];
    let program = sandbox.build("../cuda/calls.c", "calls", &flags);
    let _daemon = Daemon::start(&sandbox, &["--state-dir=state"]);
    let _events = watch(&sandbox, "events", sandbox.ctl(&["events", "--kind=cuda_out_of_memory"]));
    succeed(&mut sandbox.ctl(&["run", "--heap=off", &program]));

    let error = event(&sandbox, "events", "cuda_out_of_memory");
    assert!(error["detail"].as_str().unwrap().starts_with("cuda:0 had no room for 1"), "{error}");
    let saved = report(&mut sandbox.ctl(&["snapshot", "--saved", error["saved_snapshot"].as_str().unwrap()]));
    let gpu = saved.processes[0].domain("cuda", Some("cuda:0"));
    assert_eq!(gpu.under("by_malloc").live_bytes, 1001);
    assert_eq!(gpu.out_of_memory[0].frames[0].function.as_deref(), Some("too_much"));

    let mut grpcurl = sandbox.command(need!(tool("grpcurl/bin/grpcurl")));
    let request = format!(r#"{{"saved": {}}}"#, error["saved_snapshot"]);
    let socket = format!("unix://{}", sandbox.path("socket").display());
    let found =
        stdout(grpcurl.args(["-plaintext", "-d", &request, &socket, "memtrace.v1.Memtrace/GetFindings"]));
    assert!(found.contains("ran out of memory on cuda:0") && found.contains("too_much (calls.c:"), "{found}");
}

#[test]
fn leaks_judges_the_heap_over_the_closer_look_alone() {
    let sandbox = need!(Sandbox::new());
    let mut server = busy(&sandbox);
    let _daemon = Daemon::start(&sandbox, &["--heap=off", "--follow-pid", &server.pid]);
    let pause = |millis| std::thread::sleep(std::time::Duration::from_millis(millis));
    pause(3000);
    succeed(&mut sandbox.ctl(&["follow", &server.pid, "--heap=exact"]));
    for _ in 0..30 {
        server.order("o");
        pause(100);
    }
    succeed(&mut sandbox.ctl(&["follow", &server.pid, "--heap=off"]));
    pause(3000);
    let found = json(&mut sandbox.ctl(&["leaks", "--domain=heap"]));
    assert_eq!(found["leaks"][0]["trend"], "steady", "{found}");
}

#[test]
fn a_closer_look_ends_by_itself_and_its_figures_stay() {
    let sandbox = need!(Sandbox::new());
    let mut followed = busy(&sandbox);
    let mut other = crate::support::Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--heap=off", "--follow-pid", &followed.pid]);
    let pids = [followed.pid.clone(), other.pid.clone()];
    let look = |time| {
        for pid in &pids {
            succeed(&mut sandbox.ctl(&["follow", pid, "--heap=exact", "--for", time]));
        }
    };
    assert_eq!(followed.order("l"), "ok");
    look("1h");
    other.order("a");
    assert_eq!([followed.order("l"), other.order("t")], ["trapped"; 2]);
    assert!(json(&mut sandbox.ctl(&["status"]))["trees"][0]["remaining_ns"].is_u64());
    look("100ms");
    wait_until("the probes are off", || [followed.order(""), other.order("t")] == ["ok"; 2]);

    followed.order("l");
    let books = daemon.snapshot();
    let status = json(&mut sandbox.ctl(&["status"]));
    assert_eq!((books.by("leak").live_count, books.by("in_main").live_count), (64, 1));
    assert!(books.processes[0].domain("resident", None).under("leak").live_bytes > 160 << 20);
    assert_eq!(books.gap_kinds(), ["attached_late", "heap_off", "unfollowed"]);
    assert_eq!(status["followed_pids"].to_string(), format!("[{}]", followed.pid));
    assert!(status["trees"][0]["heap_mode"] == "off" && status["trees"][0]["remaining_ns"].is_null());
}
