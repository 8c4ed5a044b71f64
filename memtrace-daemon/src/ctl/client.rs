//! Talking to the daemon, with errors that say what to do.

use std::{io, os::unix::net::UnixStream, path::Path, time::Duration};

use anyhow::{Context, anyhow};
use memtrace_proto::{
    FollowRequest, GetSnapshotRequest, GetStatusRequest, ListProcessesRequest, Snapshot, Status,
    UnfollowRequest, memtrace_client::MemtraceClient,
};
use tokio::runtime::Runtime;
use tonic::{
    Code, Response, Streaming,
    transport::{Channel, Endpoint},
};

use crate::report;

/// A daemon that is busy still answers pings; one that is stopped doesn't.
const PING_INTERVAL: Duration = Duration::from_secs(5);

pub struct Client {
    runtime: Runtime,
    service: MemtraceClient<Channel>,
}

fn explain_connect(socket: &Path, error: &io::Error) -> anyhow::Error {
    let socket = socket.display();
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            anyhow!(
                "no daemon is listening on {socket}. Start one with `sudo memtraced`, or give its --socket"
            )
        }
        io::ErrorKind::PermissionDenied => {
            anyhow!(
                "no permission to use {socket}. Use sudo, or start memtraced with a --socket-group that you are in"
            )
        }
        _ => anyhow!("can't connect to {socket}: {error}"),
    }
}

fn explain(status: tonic::Status) -> anyhow::Error {
    match status.code() {
        Code::Unimplemented => {
            anyhow!("the socket is not that of a memtraced that can do this. Check --socket and the versions")
        }
        _ if std::error::Error::source(&status).is_some() => {
            anyhow!("the daemon did not answer: it may have exited or been stopped ({})", status.message())
        }
        _ => anyhow!("{}", status.message()),
    }
}

async fn collect(reply: tonic::Result<Response<Streaming<Snapshot>>>) -> anyhow::Result<Snapshot> {
    let (mut pieces, mut snapshot) = (reply.map_err(explain)?.into_inner(), Snapshot::default());
    while let Some(piece) = pieces.message().await.map_err(explain)? {
        snapshot.append(piece);
    }
    report::validate(&snapshot).map_err(|fault| anyhow!("the daemon sent a damaged snapshot: {fault}"))?;
    Ok(snapshot)
}

impl Client {
    pub fn connect(socket: &Path) -> anyhow::Result<Self> {
        // tonic's own error hides the cause.
        UnixStream::connect(socket).map_err(|error| explain_connect(socket, &error))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let address = format!("unix://{}", socket.to_str().context("the socket's path must be UTF-8")?);
        let endpoint = Endpoint::from_shared(address)?
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_INTERVAL);
        let channel = runtime
            .block_on(endpoint.connect())
            .with_context(|| format!("can't connect to {}", socket.display()))?;
        Ok(Self { runtime, service: MemtraceClient::new(channel) })
    }

    pub fn snapshot(&mut self, pids: &[u32]) -> anyhow::Result<Snapshot> {
        let request = GetSnapshotRequest { pids: pids.into() };
        self.runtime.block_on(async { collect(self.service.get_snapshot(request).await).await })
    }

    pub fn processes(&mut self, pids: &[u32]) -> anyhow::Result<Snapshot> {
        let request = ListProcessesRequest { pids: pids.into() };
        self.runtime.block_on(async { collect(self.service.list_processes(request).await).await })
    }

    pub fn status(&mut self) -> anyhow::Result<Status> {
        Ok(self.runtime.block_on(self.service.get_status(GetStatusRequest {})).map_err(explain)?.into_inner())
    }

    pub fn follow(&mut self, pid: u32) -> anyhow::Result<u32> {
        Ok(self
            .runtime
            .block_on(self.service.follow(FollowRequest { pid, ..FollowRequest::default() }))
            .map_err(explain)?
            .into_inner()
            .processes)
    }

    pub fn unfollow(&mut self, pid: u32) -> anyhow::Result<u32> {
        Ok(self
            .runtime
            .block_on(self.service.unfollow(UnfollowRequest { pid }))
            .map_err(explain)?
            .into_inner()
            .processes)
    }
}
