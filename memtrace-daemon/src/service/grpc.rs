//! The methods of `memtrace.v1.Memtrace`.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, pin::Pin, sync::Arc, time::Duration};

use clap::ValueEnum;
use memtrace_proto::{
    DiagnoseRequest, Diagnosis, Event, ExportRequest, ExportResponse, FollowRequest, FollowResponse,
    GetSnapshotRequest, GetStatusRequest, ListProcessesRequest, Snapshot, UnfollowRequest, UnfollowResponse,
    WatchEventsRequest, event, memtrace_server::Memtrace,
};
use tokio_stream::{
    Stream, StreamExt,
    wrappers::{BroadcastStream, errors::BroadcastStreamRecvError::Lagged},
};
use tonic::{Code, Request, Response, Status};

use crate::{
    kernel::support,
    probe::{FollowError, Order},
    process::HeapMode,
    report::{self, Format, Selection},
    tracer::{Query, SnapshotError, Tracer},
    worker::Stopped,
};

type Reply<T> = Result<Response<T>, Status>;
type Pieces = Pin<Box<dyn Stream<Item = Result<Snapshot, Status>> + Send>>;

pub struct Service(pub Arc<Tracer>);

impl Service {
    /// The tracer's methods wait for its threads, which must not hold up other clients.
    async fn run<T: Send + 'static, E: Into<Status> + Send + 'static>(
        &self,
        work: impl FnOnce(&Tracer) -> Result<T, E> + Send + 'static,
    ) -> Reply<T> {
        let tracer = self.0.clone();
        let result = tokio::task::spawn_blocking(move || work(&tracer)).await.map_err(|_| Stopped)?;
        result.map(Response::new).map_err(Into::into)
    }

    async fn snapshot(&self, pids: Vec<u32>, with_stacks: bool) -> Reply<Pieces> {
        let snapshot =
            self.run(move |tracer| tracer.snapshot(Query { pids, viewer: None }, with_stacks)).await?;
        Ok(snapshot.map(|snapshot| Box::pin(tokio_stream::iter(snapshot.into_pieces().map(Ok))) as Pieces))
    }
}

#[tonic::async_trait]
impl Memtrace for Service {
    type GetSnapshotStream = Pieces;
    type ListProcessesStream = Pieces;
    type WatchEventsStream = Pin<Box<dyn Stream<Item = Result<Event, Status>> + Send>>;
    type ExportStream = tokio_stream::Iter<std::vec::IntoIter<Result<ExportResponse, Status>>>;

    async fn get_snapshot(&self, request: Request<GetSnapshotRequest>) -> Reply<Pieces> {
        self.snapshot(request.into_inner().pids, true).await
    }

    async fn list_processes(&self, request: Request<ListProcessesRequest>) -> Reply<Pieces> {
        self.snapshot(request.into_inner().pids, false).await
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<Self::ExportStream> {
        let ExportRequest { format, pids } = request.into_inner();
        let unknown = |_| {
            Status::invalid_argument(format!("there is no format {format:?}; try \"torch\" or \"chrome\""))
        };
        let format = Format::from_str(&format, true).map_err(unknown)?;
        self.run(move |tracer| {
            let (mut snapshot, selection, mut bytes) =
                (tracer.snapshot(Query { pids, viewer: None }, true)?, Selection::default(), Vec::new());
            selection
                .apply(&mut snapshot, format)
                .map_err(|error| Status::failed_precondition(error.to_string()))?;
            report::write(snapshot, format, &selection, &mut bytes)?;
            let pieces = bytes.chunks(1 << 20).map(|data| Ok(ExportResponse { data: data.into() }));
            Ok::<_, Status>(tokio_stream::iter(pieces.collect::<Vec<_>>()))
        })
        .await
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<memtrace_proto::Status> {
        self.run(|tracer| tracer.status(None)).await
    }

    async fn follow(&self, request: Request<FollowRequest>) -> Reply<FollowResponse> {
        let FollowRequest { pid, heap_mode, duration_ns, launching } = request.into_inner();
        let unknown = |_| {
            Status::invalid_argument(format!(
                "there is no heap mode {heap_mode:?}; use exact, sampled or off"
            ))
        };
        let order = Order {
            heap: (!heap_mode.is_empty())
                .then(|| HeapMode::from_str(&heap_mode, false))
                .transpose()
                .map_err(unknown)?,
            duration: (duration_ns != 0).then_some(Duration::from_nanos(duration_ns)),
            launching: launching.into_iter().map(OsString::from_vec).collect(),
            requester: None,
        };
        self.run(move |tracer| tracer.follow(pid, order).map(|processes| FollowResponse { processes })).await
    }

    async fn unfollow(&self, request: Request<UnfollowRequest>) -> Reply<UnfollowResponse> {
        let pid = request.into_inner().pid;
        self.run(move |tracer| tracer.unfollow(pid, None).map(|processes| UnfollowResponse { processes }))
            .await
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Self::WatchEventsStream> {
        let kinds = request.into_inner().kinds;
        let events = BroadcastStream::new(self.0.subscribe()).filter_map(move |received| match received {
            Ok(news) => (kinds.is_empty() || kinds.contains(&news.event.kind)).then_some(Ok(news.event)),
            Err(Lagged(missed)) => {
                let detail = format!("{missed} events were missed, because the client did not keep up");
                Some(Ok(Event { kind: event::Kind::Missed.into(), detail, ..Event::default() }))
            }
        });
        Ok(Response::new(Box::pin(events)))
    }

    async fn diagnose(&self, _: Request<DiagnoseRequest>) -> Reply<Diagnosis> {
        Ok(Response::new(support::diagnose()))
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
            FollowError::NotYours(_) => Code::PermissionDenied,
            FollowError::NotRoot(..) | FollowError::Chosen(_) => Code::FailedPrecondition,
            FollowError::Refused(..) | FollowError::Stopped(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
