//! Talking to the daemon, with errors that say what to do.

use std::error::Error;

use anyhow::{Context, anyhow};
use memtrace_proto::{
    Event, FollowRequest, FollowResponse, GetSavedSnapshotRequest, GetSnapshotRequest, GetStatusRequest,
    ListProcessesRequest, ListSavedSnapshotsRequest, SavedSnapshot, Snapshot, Status, UnfollowRequest,
    WatchEventsRequest, memtrace_client::MemtraceClient,
};
use tokio::runtime::Runtime;
use tonic::{
    Code, Request, Response, Streaming,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use super::{args::Address, connect};
use crate::shared::credentials;

struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> tonic::Result<Request<()>> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("authorization", token.clone());
        }
        Ok(request)
    }
}

pub struct Client {
    runtime: Runtime,
    service: MemtraceClient<InterceptedService<Channel, Bearer>>,
    is_remote: bool,
}

fn explain(status: &tonic::Status, is_remote: bool) -> anyhow::Error {
    match (status.code(), std::iter::successors(status.source(), |&it| it.source()).last()) {
        (Code::Unimplemented, _) => {
            anyhow!("the socket is not that of a memtraced that can do this. Check --socket and the versions")
        }
        // With TLS 1.3, a certificate is refused only after the client has begun to speak.
        (_, Some(cause)) if is_remote => anyhow!(
            "the daemon closed the connection ({cause}). Check that it is running, that both ends use TLS, and that \
             its --tls-client-ca has signed your --tls-cert"
        ),
        (_, Some(_)) => {
            anyhow!("the daemon did not answer: it may have exited or been stopped")
        }
        (_, None) => anyhow!("{}", status.message()),
    }
}

async fn each<T>(
    reply: impl Future<Output = tonic::Result<Response<Streaming<T>>>>,
    mut take: impl FnMut(T),
) -> tonic::Result<()> {
    let mut stream = reply.await?.into_inner();
    while let Some(message) = stream.message().await? {
        take(message);
    }
    Ok(())
}

/// Runs a call on a client's runtime. A macro, because the call borrows the client's service meanwhile.
macro_rules! wait {
    ($client:ident, $call:expr) => {
        $client.runtime.block_on($call).map_err(|status| explain(&status, $client.is_remote))
    };
}

fn checked(snapshot: Snapshot) -> anyhow::Result<Snapshot> {
    snapshot.validate().map_err(|fault| anyhow!("the daemon sent a damaged snapshot: {fault}"))?;
    Ok(snapshot)
}

impl Client {
    pub fn connect(address: &Address) -> anyhow::Result<Self> {
        let is_remote = address.connect.is_some();
        let token =
            address.token_file.as_deref().filter(|_| is_remote).map(credentials::token).transpose()?;
        let bearer = Bearer(token.map(|token| format!("Bearer {token}").parse()).transpose()?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(connect::channel(address))?;
        Ok(Self { runtime, service: MemtraceClient::with_interceptor(channel, bearer), is_remote })
    }

    pub fn snapshot(&mut self, pids: &[u32]) -> anyhow::Result<Snapshot> {
        self.snapshot_of(GetSnapshotRequest { pids: pids.into(), tree_id: 0 })
    }

    pub fn snapshot_of(&mut self, request: GetSnapshotRequest) -> anyhow::Result<Snapshot> {
        let mut whole = Snapshot::default();
        wait!(self, each(self.service.get_snapshot(request), |piece| whole.append(piece)))?;
        checked(whole)
    }

    pub fn processes(&mut self, pids: &[u32]) -> anyhow::Result<Snapshot> {
        let request = ListProcessesRequest { pids: pids.into() };
        let mut whole = Snapshot::default();
        wait!(self, each(self.service.list_processes(request), |piece| whole.append(piece)))?;
        checked(whole)
    }

    pub fn saved_snapshots(&mut self) -> anyhow::Result<Vec<SavedSnapshot>> {
        let mut all = Vec::new();
        wait!(
            self,
            each(self.service.list_saved_snapshots(ListSavedSnapshotsRequest {}), |one| all.push(one))
        )?;
        Ok(all)
    }

    pub fn saved_snapshot(&mut self, name: &str) -> anyhow::Result<Snapshot> {
        let name = match name {
            "latest" => self.saved_snapshots()?.pop().context("the daemon has saved no snapshot")?.name,
            name => name.into(),
        };
        let mut whole = Snapshot::default();
        wait!(
            self,
            each(self.service.get_saved_snapshot(GetSavedSnapshotRequest { name }), |it| whole.append(it))
        )?;
        checked(whole)
    }

    /// Subscribes, and returns a function that waits for the next event.
    pub fn events(&mut self, kinds: Vec<i32>) -> anyhow::Result<impl FnMut() -> anyhow::Result<Event>> {
        let mut stream = wait!(self, self.service.watch_events(WatchEventsRequest { kinds }))?.into_inner();
        Ok(move || wait!(self, stream.message())?.context("the daemon has exited"))
    }

    pub fn status(&mut self) -> anyhow::Result<Status> {
        Ok(wait!(self, self.service.get_status(GetStatusRequest {}))?.into_inner())
    }

    pub fn follow(&mut self, request: FollowRequest) -> anyhow::Result<FollowResponse> {
        Ok(wait!(self, self.service.follow(request))?.into_inner())
    }

    pub fn unfollow(&mut self, pid: u32) -> anyhow::Result<u32> {
        Ok(wait!(self, self.service.unfollow(UnfollowRequest { pid }))?.into_inner().processes)
    }
}
