//! Serving clients: the socket, who may use it, and the gRPC methods.

mod grpc;
mod socket;

use std::{os::unix::net::UnixListener, sync::Arc, thread};

use memtrace_proto::memtrace_server::MemtraceServer;
use tokio_stream::wrappers::UnixListenerStream;

pub use self::socket::Socket;
use crate::tracer::Tracer;

/// Serves on a thread of its own until the process exits.
pub fn start(listener: UnixListener, tracer: Arc<Tracer>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    thread::Builder::new().name("grpc".into()).spawn(move || {
        if let Err(error) = runtime.block_on(serve(listener, tracer)) {
            tracing::error!("the gRPC service has stopped: {error:#}");
        }
    })?;
    Ok(())
}

async fn serve(listener: UnixListener, tracer: Arc<Tracer>) -> anyhow::Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<MemtraceServer<grpc::Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(memtrace_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let server = tonic::transport::Server::builder()
        .add_service(MemtraceServer::new(grpc::Service(tracer)))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        // Python's client only speaks this one.
        .add_service(reflection().build_v1alpha()?);
    Ok(server
        .serve_with_incoming(UnixListenerStream::new(tokio::net::UnixListener::from_std(listener)?))
        .await?)
}
