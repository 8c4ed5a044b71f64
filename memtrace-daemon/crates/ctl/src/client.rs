//! The daemon's gRPC calls as blocking functions, with errors that say what to do.

use std::error::Error;

use anyhow::{Context, anyhow};
use memtrace_proto::{
    Event, FollowRequest, FollowResponse, GetSavedSnapshotRequest, GetSnapshotRequest, GetStatusRequest,
    ListEventsRequest, ListProcessesRequest, ListSavedSnapshotsRequest, SavedSnapshot, Snapshot, Status,
    UnfollowRequest, WatchEventsRequest, file, memtrace_client::MemtraceClient,
};
use tokio::runtime::Runtime;
use tonic::{
    Code, Request, Response, Streaming,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use crate::{args::Address, connect, shared::credentials};

/// Adds the token of `--token-file`, if there is one, to each request.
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
    transport: Transport,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    UnixSocket,
    Tcp,
}

fn explain(status: &tonic::Status, transport: Transport) -> anyhow::Error {
    // A status that the daemon sent has no cause. One that tonic made of a broken connection has.
    let root_cause = std::iter::successors(status.source(), |&it| it.source()).last();
    match (status.code(), root_cause) {
        (Code::Unimplemented, _) => {
            anyhow!("the socket is not that of a memtraced that can do this. Check --socket and the versions")
        }
        // With TLS 1.3, a certificate is refused only after the client has begun to speak.
        (_, Some(cause)) if transport == Transport::Tcp => anyhow!(
            "the daemon closed the connection ({cause}). Check that it is running, that both ends use TLS, and that \
             its --tls-client-ca has signed your --tls-cert"
        ),
        (_, Some(_)) => {
            anyhow!("the daemon did not answer: it may have exited or been stopped")
        }
        (_, None) => anyhow!("{}", status.message()),
    }
}

/// Waits for every message of a streamed reply.
async fn receive_all<T>(
    reply: impl Future<Output = tonic::Result<Response<Streaming<T>>>>,
) -> tonic::Result<Vec<T>> {
    let mut stream = reply.await?.into_inner();
    let mut messages = Vec::new();
    while let Some(message) = stream.message().await? {
        messages.push(message);
    }
    Ok(messages)
}

/// Runs a call on a client's runtime. A macro, because the call borrows the client's service meanwhile.
macro_rules! wait {
    ($client:ident, $call:expr) => {
        $client.runtime.block_on($call).map_err(|status| explain(&status, $client.transport))
    };
}

/// A snapshot as the daemon has sent it.
enum Received {
    File(Vec<u8>),
    /// A listing, or the reply of a daemon that writes no file that we read.
    Lists(Box<Snapshot>),
}

/// The daemon sends a snapshot in pieces, to stay under gRPC's limit on the size of a message.
fn join(pieces: Vec<Snapshot>) -> anyhow::Result<Received> {
    let mut snapshot = Snapshot::default();
    pieces.into_iter().for_each(|piece| snapshot.append(piece));
    if !snapshot.file.is_empty() {
        return Ok(Received::File(snapshot.file.concat()));
    }
    snapshot.validate().map_err(|fault| anyhow!("the daemon sent a damaged snapshot: {fault}"))?;
    Ok(Received::Lists(snapshot.into()))
}

fn assemble(pieces: Vec<Snapshot>) -> anyhow::Result<Snapshot> {
    Ok(match join(pieces)? {
        Received::File(bytes) => file::decode(&bytes)?,
        Received::Lists(snapshot) => *snapshot,
    })
}

impl Client {
    pub fn connect(address: &Address) -> anyhow::Result<Self> {
        let transport = if address.connect.is_some() { Transport::Tcp } else { Transport::UnixSocket };
        let token = address
            .token_file
            .as_deref()
            .filter(|_| transport == Transport::Tcp)
            .map(credentials::token)
            .transpose()?;
        let bearer = Bearer(token.map(|token| format!("Bearer {token}").parse()).transpose()?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(connect::channel(address))?;
        Ok(Self { runtime, service: MemtraceClient::with_interceptor(channel, bearer), transport })
    }

    /// With no `pids`, it has every process.
    pub fn snapshot(&mut self, pids: &[u32]) -> anyhow::Result<Snapshot> {
        let request =
            GetSnapshotRequest { pids: pids.into(), file_version: file::VERSION, ..Default::default() };
        assemble(wait!(self, receive_all(self.service.get_snapshot(request)))?)
    }

    /// The processes that are or were in a tree. Its times count from the start of the first.
    #[cfg(target_os = "linux")]
    pub fn snapshot_of_tree(&mut self, tree_id: u64) -> anyhow::Result<memtrace_proto::Packed> {
        let request = GetSnapshotRequest {
            tree_id,
            file_version: file::VERSION,
            from_first_process: true,
            ..Default::default()
        };
        Ok(match join(wait!(self, receive_all(self.service.get_snapshot(request)))?)? {
            Received::File(bytes) => file::decode_packed(&bytes)?,
            Received::Lists(snapshot) => (*snapshot).into(),
        })
    }

    /// A snapshot with totals and no stacks.
    pub fn processes(&mut self, pids: &[u32]) -> anyhow::Result<Snapshot> {
        let request = ListProcessesRequest { pids: pids.into() };
        assemble(wait!(self, receive_all(self.service.list_processes(request)))?)
    }

    /// Those of incidents and of the history, oldest first.
    pub fn saved_snapshots(&mut self) -> anyhow::Result<Vec<SavedSnapshot>> {
        let request = ListSavedSnapshotsRequest { with_history: true };
        wait!(self, receive_all(self.service.list_saved_snapshots(request)))
    }

    pub fn stored_events(&mut self, request: ListEventsRequest) -> anyhow::Result<Vec<Event>> {
        wait!(self, receive_all(self.service.list_events(request)))
    }

    pub fn saved_snapshot(&mut self, name: String) -> anyhow::Result<Snapshot> {
        let request = GetSavedSnapshotRequest { name, file_version: file::VERSION, window: None };
        assemble(wait!(self, receive_all(self.service.get_saved_snapshot(request)))?)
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

    /// Returns how many processes are no longer followed.
    pub fn unfollow(&mut self, pid: u32) -> anyhow::Result<u32> {
        Ok(wait!(self, self.service.unfollow(UnfollowRequest { pid }))?.into_inner().processes)
    }
}
