//! Serving clients: gRPC, metrics and profiles, on a Unix socket and on TCP ports.
//!
//! `accept` takes a connection, and finds out who is on it with `access` or `authenticate`. `http` routes each request
//! to `grpc`, `metrics` or `profile`. `quota` and `outbox` bound what a client can cost.

mod accept;
mod access;
mod authenticate;
mod grpc;
mod http;
mod metrics;
mod outbox;
mod profile;
mod quota;
mod requests;
mod saved;
mod settings;
mod socket;

use std::{
    net::{SocketAddr, TcpListener},
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use anyhow::Context;
use memtrace_proto::memtrace_server::{MemtraceServer, SERVICE_NAME};
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};

use self::{accept::Port, access::Profiles, authenticate::Authenticator, http::Router, outbox::Outboxes};
pub use self::{
    saved::SavedSnapshots,
    settings::{Settings, SocketAccess, Tls},
    socket::Socket,
};
use crate::{linux::health::Health, tracer::Tracer};

/// In bytes. No real request is larger, and each open stream can make us buffer this much.
const MAX_REQUEST: usize = 64 << 10;

/// What every request is answered from.
struct State {
    tracer: Arc<Tracer>,
    /// `None` if the daemon saves no snapshots.
    saved: Option<Arc<dyn SavedSnapshots>>,
    outboxes: Outboxes,
    metrics_processes: usize,
    /// Connections and requests that were turned away.
    refusals: AtomicU64,
}

/// A server whose ports are bound and whose files have been read, so that a mistake shows before anything is traced.
pub struct Server {
    settings: Settings,
    ports: Vec<(TcpListener, Port)>,
    saved: Option<Arc<dyn SavedSnapshots>>,
}

fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("can't listen on {address} for {flag}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

impl Server {
    /// Checks the settings, with the certificates and the token, and binds nothing.
    pub fn check(settings: &Settings) -> anyhow::Result<()> {
        Authenticator::new(settings).map(drop)
    }

    /// Reads the certificates and the token, and binds the TCP ports.
    pub fn prepare(settings: Settings, saved: Option<Arc<dyn SavedSnapshots>>) -> anyhow::Result<Self> {
        let authenticator = Authenticator::new(&settings)?;
        let is_open_to_all = settings.insecure && !authenticator.needs_credentials();
        let profiles = if is_open_to_all { Profiles::Served } else { Profiles::Refused };
        let mut ports = Vec::new();
        if let Some(address) = settings.listen {
            ports.push((bind(address, "--listen")?, Port::Full(authenticator)));
        }
        if let Some(address) = settings.metrics {
            ports.push((bind(address, "--metrics")?, Port::Metrics(profiles)));
        }
        Ok(Self { settings, ports, saved })
    }

    /// Creates the Unix socket, and serves on a thread of its own until the process exits.
    pub fn start(self, socket: &Socket, tracer: Arc<Tracer>) -> anyhow::Result<()> {
        let Self { settings, ports, saved } = self;
        let socket = socket.listen(settings.socket_group, settings.socket_access)?;
        socket.set_nonblocking(true)?;
        let health = tracer.health().clone();
        let state = Arc::new(State {
            tracer,
            saved,
            outboxes: Outboxes::new(settings.max_memory),
            metrics_processes: settings.metrics_processes,
            refusals: 0.into(),
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let router = Router { grpc: runtime.block_on(grpc_routes(state.clone()))?, state };
        {
            // Tokio's listeners can only be made inside a runtime.
            let _inside = runtime.enter();
            let socket = tokio::net::UnixListener::from_std(socket)?;
            runtime.spawn(accept::unix(socket, settings.socket_group, router.clone()));
            for (listener, port) in ports {
                port.log_start(listener.local_addr()?);
                runtime.spawn(accept::tcp(
                    tokio::net::TcpListener::from_std(listener)?,
                    port,
                    router.clone(),
                ));
            }
        }
        Ok(health.spawn("grpc", move || runtime.block_on(std::future::pending()))?)
    }
}

/// Keeps the answers of `grpc.health.v1` up to date, for our service and for the server as a whole.
async fn report_health(reporter: HealthReporter, health: Health) {
    let mut was_working = true;
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let is_working = health.is_working();
        if std::mem::replace(&mut was_working, is_working) != is_working {
            let status = if is_working { ServingStatus::Serving } else { ServingStatus::NotServing };
            for service in ["", SERVICE_NAME] {
                reporter.set_service_status(service, status).await;
            }
        }
    }
}

/// Our own service, with gRPC's standard ones for health and reflection.
async fn grpc_routes(state: Arc<State>) -> anyhow::Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<MemtraceServer<grpc::Service>>().await;
    tokio::spawn(report_health(reporter, state.tracer.health().clone()));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(memtrace_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes =
        Routes::new(MemtraceServer::new(grpc::Service(state)).max_decoding_message_size(MAX_REQUEST))
            .add_service(health.max_decoding_message_size(MAX_REQUEST))
            .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST))
            // Python's reflection client only speaks this older version.
            .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST));
    Ok(routes.prepare())
}
