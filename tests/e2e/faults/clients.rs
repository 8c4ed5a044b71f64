//! Clients that are slow, many, gone or no clients at all.

use std::{io::Write, os::unix::net::UnixStream, process::Stdio};

use memtrace_proto::{GetSnapshotRequest, Snapshot, memtrace_client::MemtraceClient};
use nix::sys::signal::Signal;
use tokio::runtime::{Builder, Runtime};
use tonic::{Streaming, transport::Endpoint};

use crate::support::{Daemon, Report, Sandbox, Server, text, wait_until};

/// A client that has asked for a snapshot, and reads nothing from its socket until it is told to finish.
struct Stalled(Streaming<Snapshot>, Runtime);

impl Stalled {
    fn new(sandbox: &Sandbox) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let endpoint = Endpoint::from_shared(format!("unix://{}", sandbox.path("socket").display())).unwrap();
        let pieces = runtime.block_on(async {
            // With so small a window, the daemon can't get rid of even a small snapshot.
            let channel = endpoint.initial_stream_window_size(64).connect().await.unwrap();
            MemtraceClient::new(channel)
                .get_snapshot(GetSnapshotRequest::default())
                .await
                .unwrap()
                .into_inner()
        });
        Self(pieces, runtime)
    }

    fn finish(mut self) -> Snapshot {
        let mut snapshot = Snapshot::default();
        while let Some(piece) = self.1.block_on(self.0.message()).unwrap() {
            snapshot.append(piece);
        }
        snapshot
    }
}

#[test]
fn stalled_and_vanished_clients_hold_up_neither_tracing_nor_others_nor_the_exit() {
    let sandbox = need!(Sandbox::new());
    let mut target = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    let sockets = daemon.descriptors("socket:");
    let mut stalled: Vec<_> = (0..20).map(|_| Stalled::new(&sandbox)).collect();
    let [silent, mut babbling] = [(); 2].map(|()| UnixStream::connect(sandbox.path("socket")).unwrap());
    babbling.write_all(&[0xff; 100]).unwrap();

    assert_eq!([target.order("c"), target.order("n")], ["ok", "ok"]);
    let report = daemon.snapshot();
    assert_eq!((report.by("churn").allocated_count, report.lost_events), (200_000, 0));
    // It gets the books as they were when it asked.
    assert_eq!((stalled.pop().unwrap().finish().processes.len(), report.processes.len()), (3, 4));
    drop((stalled, silent, babbling));
    wait_until("their connections are closed", || daemon.descriptors("socket:") <= sockets);

    let _stalled = Stalled::new(&sandbox);
    daemon.signal(Signal::SIGTERM);
    assert!(daemon.wait().success());
}

#[test]
fn twenty_clients_at_once_each_get_a_whole_snapshot() {
    let sandbox = need!(Sandbox::new());
    let mut target = Server::start(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--follow-pid", &target.pid]);
    target.order("a");
    let ask = |_| sandbox.ctl(&["snapshot", "--format=json"]).stdout(Stdio::piped()).spawn().unwrap();
    let clients: Vec<_> = (0..20).map(ask).collect();
    target.order("c");
    for client in clients {
        let report = Report::parse(&text(&client.wait_with_output().unwrap().stdout));
        assert!(report.by("in_main").live_count == 1 && report.by("churn").live_count <= 1);
    }
    let report = daemon.snapshot();
    assert_eq!((report.by("churn").allocated_count, report.lost_events), (200_000, 0));
}
