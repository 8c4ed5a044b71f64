//! `follow` and `unfollow`: telling the daemon which running processes to trace.

use std::time::Duration;

use memtrace_proto::{FollowRequest, HeapMode};
use memtrace_report::units::count;

use crate::{args::Address, client::Client, destination::print};

pub fn follow(
    daemon: &Address,
    pid: u32,
    heap: Option<HeapMode>,
    duration: Option<Duration>,
) -> anyhow::Result<()> {
    let request = FollowRequest {
        fast: false,
        pid,
        heap_mode: heap.map_or("", HeapMode::name).into(),
        duration_ns: duration.map_or(0, |it| it.as_nanos().try_into().unwrap_or(u64::MAX)),
        launching: Vec::new(),
    };
    let newly_followed = Client::connect(daemon)?.follow(request)?.processes;
    let how = heap.map_or(String::new(), |heap| format!(", with the heap {}", heap.name()))
        + &duration.map_or(String::new(), |it| format!(", for {}", humantime::format_duration(it)));
    let processes = count(newly_followed.into(), "process", "processes");
    print(|out| match (newly_followed, heap) {
        (0, None) => writeln!(out, "Process {pid} is followed already."),
        (0, Some(_)) => writeln!(out, "Still following pid {pid}{how}."),
        _ => writeln!(out, "Following {processes} from pid {pid}{how}."),
    })
}

pub fn unfollow(daemon: &Address, pid: u32) -> anyhow::Result<()> {
    let stopped = count(Client::connect(daemon)?.unfollow(pid)?.into(), "process", "processes");
    print(|out| writeln!(out, "Stopped following {stopped} from pid {pid}."))
}
