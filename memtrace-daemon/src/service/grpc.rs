//! The methods of `memtrace.v1.Memtrace`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, pin::Pin, sync::Arc, time::Duration};

use clap::ValueEnum;
use memtrace_core::HeapMode;
use memtrace_proto::{
    CheckLimitsRequest, DiagnoseRequest, Diagnosis, Event, ExportRequest, ExportResponse, Findings,
    FollowRequest, FollowResponse, GetFindingsRequest, GetSavedSnapshotRequest, GetSnapshotRequest,
    GetStatusRequest, ListEventsRequest, ListProcessesRequest, ListSavedSnapshotsRequest, Packed,
    SavedSnapshot, Snapshot, UnfollowRequest, UnfollowResponse, Verdict, WatchEventsRequest, event, file,
    memtrace_server::Memtrace,
};
use memtrace_report::{self as report, Format, Selection, View, findings};
use prost::Message;
use tokio_stream::{
    Stream, StreamExt,
    wrappers::{BroadcastStream, errors::BroadcastStreamRecvError::Lagged},
};
use tonic::{Code, Request, Response, Status};

use super::{
    State,
    access::Caller,
    outbox::{self, Pieces, Unread},
    requests::{choice, narrow, patterns, read_saved, selection_of, subset_of, take, unpack_saved},
    saved::SavedSnapshots,
};
use crate::{
    bpf::support,
    follow::{FollowError, Order},
    linux::{process, worker::Stopped},
    tracer::{Form, Query, SnapshotError, Subset, Tracer},
};

type Reply<T> = Result<Response<T>, Status>;

pub struct Service(pub Arc<State>);

/// Separates a request's message from the caller that the router has attached to it.
fn unpack<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let caller =
        request.extensions().get().cloned().ok_or_else(|| Status::internal("the caller is not known"))?;
    Ok((caller, request.into_inner()))
}

/// The reply with a snapshot, for a client that reads files up to `file_version`.
fn pieces_of(snapshot: Packed, file_version: u32) -> Result<Unread<Snapshot>, Status> {
    if file_version < file::VERSION {
        let size = snapshot.processes.iter().map(outbox::memory_size).sum::<usize>()
            + snapshot.streaming_size() as usize;
        return Ok(Unread::lazy(snapshot.into_pieces(), size));
    }
    let mut bytes = Vec::new();
    file::write_packed(&snapshot, &mut bytes)?;
    Ok(Vec::from_iter(Snapshot { file: outbox::chunks(&bytes), ..Snapshot::default() }.into_pieces()).into())
}

impl Service {
    /// Replies with the result of `work`, which may block. It gets the user to whom the caller is confined.
    async fn run<T: Send + 'static, E: Into<Status>>(
        &self,
        caller: &Caller,
        work: impl FnOnce(&Tracer, Option<u32>) -> Result<T, E> + Send + 'static,
    ) -> Reply<T> {
        let tracer = self.0.tracer.clone();
        let user = caller.user();
        caller.quota.run_blocking(move || work(&tracer, user).map_err(Into::into)).await.map(Response::new)
    }

    /// Streams the snapshot that `take` makes of those of `pids` that the caller may see.
    async fn snapshot(
        &self,
        caller: &Caller,
        pids: Vec<u32>,
        take: impl FnOnce(&Tracer, Query) -> Result<Unread<Snapshot>, Status> + Send + 'static,
    ) -> Reply<Pieces<Snapshot>> {
        let tracer = self.0.tracer.clone();
        let query = Query { pids, viewer: caller.user() };
        self.0.outboxes.send(caller, move || take(&tracer, query)).await.map(Response::new)
    }

    fn saved(&self, caller: &Caller) -> Result<Arc<dyn SavedSnapshots>, Status> {
        if caller.user().is_some() {
            let why = "saved snapshots and events hold every user's processes, so they are for root and --socket-group. Use sudo";
            return Err(Status::permission_denied(why));
        }
        let missing =
            || Status::failed_precondition("the daemon saves no snapshots. Start it with --state-dir");
        self.0.saved.clone().ok_or_else(missing)
    }
}

#[tonic::async_trait]
impl Memtrace for Service {
    type GetSnapshotStream = Pieces<Snapshot>;
    type ListProcessesStream = Pieces<Snapshot>;
    type GetSavedSnapshotStream = Pieces<Snapshot>;
    type ListSavedSnapshotsStream = Pieces<SavedSnapshot>;
    type ListEventsStream = Pieces<Event>;
    type ExportStream = Pieces<ExportResponse>;
    type WatchEventsStream = Pin<Box<dyn Stream<Item = Result<Event, Status>> + Send>>;

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> Reply<Pieces<Snapshot>> {
        let (caller, GetSnapshotRequest { pids, tree_id, file_version, window, from_first_process }) =
            unpack(request)?;
        self.snapshot(&caller, pids, move |tracer, query| {
            pieces_of(
                take(tracer, Form { from_first_process, ..Form::default() }, query, tree_id, window)?,
                file_version,
            )
        })
        .await
    }

    async fn list_processes(&self, request: Request<ListProcessesRequest>) -> Reply<Pieces<Snapshot>> {
        let (caller, ListProcessesRequest { pids }) = unpack(request)?;
        self.snapshot(&caller, pids, |tracer, query| {
            Ok(Vec::from_iter(tracer.listing(query)?.into_pieces()).into())
        })
        .await
    }

    async fn get_findings(&self, request: Request<GetFindingsRequest>) -> Reply<Findings> {
        let (caller, GetFindingsRequest { pids, tree_id, own, saved: name, window }) = unpack(request)?;
        let own = patterns("own", &own)?;
        if !name.is_empty() && (!pids.is_empty() || tree_id != 0) {
            return Err(Status::invalid_argument("`saved` can't be combined with `pids` or `tree_id`"));
        }
        let saved = if name.is_empty() { None } else { Some(self.saved(&caller)?) };
        let tracer = self.0.tracer.clone();
        let query = Query { pids, viewer: caller.user() };
        let find = move || {
            let snapshot = match saved {
                Some(saved) => read_saved(&tracer, &*saved, &name, window)?,
                None => take(&tracer, Form::default(), query, tree_id, window)?,
            };
            let is_own = |frame| own.iter().any(|pattern| report::frame::matches(&frame, pattern));
            if !own.is_empty() && !snapshot.frames().any(is_own) {
                return Err(Status::invalid_argument("`own` matches no frame"));
            }
            Ok(vec![findings::find_in_packed(&snapshot, &own)])
        };
        // It takes its turn among the snapshots, so that only one copy of the books exists at a time.
        let found = self.0.outboxes.send(&caller, find).await?.next().await;
        found.unwrap_or_else(|| Err(Status::internal("the findings were dropped"))).map(Response::new)
    }

    async fn check_limits(&self, request: Request<CheckLimitsRequest>) -> Reply<Verdict> {
        let (caller, request) = unpack(request)?;
        let selection = selection_of(&request)?;
        let CheckLimitsRequest { limits, pids, tree_id, window, baseline, saved: name, .. } = request;
        let saved = if baseline.is_empty() && name.is_empty() { None } else { Some(self.saved(&caller)?) };
        if saved.is_some() && tree_id != 0 {
            return Err(Status::invalid_argument("`tree_id` can't be combined with `baseline` or `saved`"));
        }
        let tracer = self.0.tracer.clone();
        let query = Query { pids, viewer: caller.user() };
        let check = move || {
            let read = |name: &str| {
                let saved = saved.as_deref().filter(|_| !name.is_empty());
                saved
                    .map(|saved| unpack_saved(&tracer, &read_saved(&tracer, saved, name, window)?))
                    .transpose()
            };
            let snapshot = match read(&name)? {
                Some(snapshot) => snapshot,
                None => narrow(tracer.flat_snapshot(query, subset_of(tree_id))?, window)?,
            };
            let verdict = report::check(snapshot, read(&baseline)?, &limits.unwrap_or_default(), &selection);
            Ok(vec![verdict.map_err(|error| Status::invalid_argument(error.to_string()))?])
        };
        let verdict = self.0.outboxes.send(&caller, check).await?.next().await;
        verdict.unwrap_or_else(|| Err(Status::internal("the verdict was dropped"))).map(Response::new)
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<Self::ExportStream> {
        let (caller, ExportRequest { format, pids, window, own, group_by }) = unpack(request)?;
        let own = patterns("own", &own)?;
        let group_by = choice("group_by", &group_by)?.unwrap_or_default();
        let unknown = |_| {
            Status::invalid_argument(format!(
                "there is no format {format:?}; try one of those of `memtracectl report`, such as \"torch\""
            ))
        };
        let format = Format::from_str(&format, true).map_err(unknown)?;
        let tracer = self.0.tracer.clone();
        let query = Query { pids, viewer: caller.user() };
        let export = move || {
            let mut bytes = Vec::new();
            if format == Format::Snapshot {
                file::write_packed(&take(&tracer, Form::default(), query, 0, window)?, &mut bytes)?;
            } else {
                let mut snapshot = narrow(tracer.flat_snapshot(query, Subset::All)?, window)?;
                let view = window
                    .filter(|it| !it.only_running && matches!(format, Format::Text | Format::Html))
                    .map(|_| View::Peak);
                let selection = Selection { view, own, group_by, ..Selection::default() };
                selection
                    .apply(&mut snapshot, format)
                    .map_err(|error| Status::failed_precondition(error.to_string()))?;
                report::write(snapshot, format, &selection, &mut bytes)?;
            }
            Ok(Vec::from_iter(outbox::chunks(&bytes).into_iter().map(|data| ExportResponse { data })))
        };
        self.0.outboxes.send(&caller, export).await.map(Response::new)
    }

    async fn list_saved_snapshots(
        &self,
        request: Request<ListSavedSnapshotsRequest>,
    ) -> Reply<Pieces<SavedSnapshot>> {
        let (caller, ListSavedSnapshotsRequest { with_history }) = unpack(request)?;
        let saved = self.saved(&caller)?;
        let list = move || {
            let mut all = saved.list()?;
            if with_history {
                all.extend(saved.history()?);
                all.sort_by_key(|it| it.time_unix_ns);
            }
            Ok(all)
        };
        self.0.outboxes.send(&caller, list).await.map(Response::new)
    }

    async fn list_events(&self, request: Request<ListEventsRequest>) -> Reply<Pieces<Event>> {
        let (caller, ListEventsRequest { kinds, from_unix_ns, to_unix_ns }) = unpack(request)?;
        let times = from_unix_ns..=to_unix_ns.unwrap_or(u64::MAX);
        if times.is_empty() {
            return Err(Status::invalid_argument("the window ends before it starts"));
        }
        let saved = self.saved(&caller)?;
        let list = move || {
            // They wait encoded, which takes a quarter of the memory.
            let mut found = Vec::new();
            let has_history = saved.for_each_event(&mut |it| {
                let is_wanted =
                    kinds.is_empty() || kinds.contains(&it.kind) || it.kind() == event::Kind::Missed;
                if is_wanted && times.contains(&it.time_unix_ns) {
                    found.push((it.time_unix_ns, it.encode_to_vec()));
                }
            })?;
            if !has_history {
                return Err(Status::failed_precondition(
                    "the daemon stores no events. Start it with --snapshot-every",
                ));
            }
            if let Some(since) = saved.events_whole_since(&kinds).filter(|since| since > times.start()) {
                let detail = format!(
                    "events from before {} have made room for later ones",
                    report::when::describe(since)
                );
                found.push((
                    0,
                    Event { kind: event::Kind::Missed.into(), detail, ..Event::default() }.encode_to_vec(),
                ));
            }
            found.sort_by_key(|(time, _)| *time);
            let size = found.iter().map(|(_, bytes)| bytes.len()).sum();
            Ok(Unread::lazy(found.into_iter().filter_map(|(_, bytes)| Event::decode(&*bytes).ok()), size))
        };
        self.0.outboxes.send(&caller, list).await.map(Response::new)
    }

    async fn get_saved_snapshot(&self, request: Request<GetSavedSnapshotRequest>) -> Reply<Pieces<Snapshot>> {
        let (caller, GetSavedSnapshotRequest { name, file_version, window }) = unpack(request)?;
        let saved = self.saved(&caller)?;
        let tracer = self.0.tracer.clone();
        let read = move || pieces_of(read_saved(&tracer, &*saved, &name, window)?, file_version);
        self.0.outboxes.send(&caller, read).await.map(Response::new)
    }

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<memtrace_proto::Status> {
        self.run(&unpack(request)?.0, Tracer::status).await
    }

    async fn follow(&self, request: Request<FollowRequest>) -> Reply<FollowResponse> {
        let (caller, FollowRequest { pid, heap_mode, duration_ns, launching, fast }) = unpack(request)?;
        let heap = HeapMode::from_name(&heap_mode);
        if heap.is_none() && !heap_mode.is_empty() {
            return Err(Status::invalid_argument(format!(
                "there is no heap mode {heap_mode:?}; use exact, sampled or off"
            )));
        }
        if fast && launching.is_empty() {
            return Err(Status::invalid_argument(
                "`fast` needs `launching`: a running process can't be given the recorder",
            ));
        }
        // A caller in a container knows its child by a pid that is some other process's in our namespace.
        if !launching.is_empty() && caller.pid.is_none_or(|caller| process::parent(pid) != Some(caller)) {
            return Err(Status::failed_precondition(
                "a command must be launched by the caller, on the daemon's socket and in the host's pid namespace. \
                 For a container, use `memtracectl follow` on the host",
            ));
        }
        let duration = (duration_ns != 0).then_some(Duration::from_nanos(duration_ns));
        let launching = launching.into_iter().map(OsString::from_vec).collect();
        self.run(&caller, move |tracer, requester| {
            tracer.follow(pid, Order { heap, duration, launching, fast, requester })
        })
        .await
    }

    async fn unfollow(&self, request: Request<UnfollowRequest>) -> Reply<UnfollowResponse> {
        let (caller, UnfollowRequest { pid }) = unpack(request)?;
        self.run(&caller, move |tracer, user| {
            tracer.unfollow(pid, user).map(|processes| UnfollowResponse { processes })
        })
        .await
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Self::WatchEventsStream> {
        let (caller, WatchEventsRequest { kinds }) = unpack(request)?;
        let user = caller.user();
        let events =
            BroadcastStream::new(self.0.tracer.subscribe()).filter_map(move |received| match received {
                Ok(published) if user.is_some() && published.owner != user => None,
                Ok(published) => {
                    (kinds.is_empty() || kinds.contains(&published.event.kind)).then_some(Ok(published.event))
                }
                Err(Lagged(missed)) => {
                    let detail = format!("{missed} events were missed, because the client did not keep up");
                    Some(Ok(Event { kind: event::Kind::Missed.into(), detail, ..Event::default() }))
                }
            });
        Ok(Response::new(Box::pin(events)))
    }

    async fn diagnose(&self, request: Request<DiagnoseRequest>) -> Reply<Diagnosis> {
        self.run(&unpack(request)?.0, |_, _| Ok::<_, Status>(support::diagnose())).await
    }
}

impl From<Stopped> for Status {
    fn from(error: Stopped) -> Self {
        Self::internal(error.to_string())
    }
}

impl From<SnapshotError> for Status {
    fn from(error: SnapshotError) -> Self {
        match error {
            SnapshotError::NoSuchProcess(_) => Self::not_found(error.to_string()),
            SnapshotError::Stopped(error) => error.into(),
        }
    }
}

impl From<FollowError> for Status {
    fn from(error: FollowError) -> Self {
        let code = match error {
            FollowError::NoSuchProcess(_) | FollowError::NotFollowed(_) => Code::NotFound,
            FollowError::Thread(..) | FollowError::NoProgram(_) | FollowError::Ourselves(_) => {
                Code::InvalidArgument
            }
            FollowError::TooMany => Code::ResourceExhausted,
            FollowError::NotYours(_) => Code::PermissionDenied,
            FollowError::NotRoot(..) | FollowError::Chosen(_) | FollowError::NoRecorder(_) => {
                Code::FailedPrecondition
            }
            FollowError::Refused(..) | FollowError::Stopped(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
