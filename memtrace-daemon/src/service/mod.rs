//! Serving clients: where, whom, and the gRPC methods, metrics and profiles that they get.

mod accept;
mod access;
mod grpc;
mod http;
mod metrics;
mod outbox;
mod profile;
mod socket;

use std::{
    net::{SocketAddr, TcpListener},
    os::unix::net::UnixListener,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use anyhow::Context;
use memtrace_proto::memtrace_server::{MemtraceServer, SERVICE_NAME};
use nix::unistd::Gid;
use tonic::service::Routes;
use tonic_health::{ServingStatus, server::HealthReporter};

pub use self::socket::Socket;
use self::{accept::Port, access::Gate, outbox::Outboxes};
use crate::{daemon::args::Args, health::Health, saved::Store, tracer::Tracer};

/// No request needs more, and each open stream can make us hold one.
const MAX_REQUEST: usize = 64 << 10;

/// What every request is answered from.
struct State {
    tracer: Arc<Tracer>,
    store: Option<Arc<Store>>,
    outboxes: Outboxes,
    metrics_processes: usize,
    /// Connections and requests that were turned away.
    refusals: AtomicU64,
}

/// A server whose ports are bound and whose files have been read, so that a mistake shows before anything is traced.
pub struct Server {
    ports: Vec<(TcpListener, Port)>,
    group: Option<Gid>,
    store: Option<Arc<Store>>,
    max_memory: u64,
    metrics_processes: usize,
}

fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listener =
        TcpListener::bind(address).with_context(|| format!("can't listen on {address} for {flag}"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

impl Server {
    /// Reads the certificates and the token.
    pub fn check(args: &Args) -> anyhow::Result<()> {
        Gate::new(&args.network).map(drop)
    }

    pub fn prepare(args: &Args, store: Option<Arc<Store>>) -> anyhow::Result<Self> {
        let network = &args.network;
        let mut ports = Vec::new();
        let gate = Gate::new(network)?;
        let with_profiles = network.insecure && gate.is_open();
        if let Some(address) = network.listen {
            ports.push((bind(address, "--listen")?, Port::Full(gate)));
        }
        if let Some(address) = network.metrics {
            ports.push((bind(address, "--metrics")?, Port::Metrics { with_profiles }));
        }
        let group = args.socket_group;
        let max_memory = args.max_memory;
        Ok(Self { ports, group, store, max_memory, metrics_processes: network.metrics_processes })
    }

    /// Serves on a thread of its own until the process exits.
    pub fn start(self, socket: UnixListener, tracer: Arc<Tracer>) -> anyhow::Result<()> {
        let Self { ports, group, store, max_memory, metrics_processes } = self;
        let outboxes = Outboxes::new(max_memory);
        let health = tracer.health().clone();
        let state = Arc::new(State { tracer, store, outboxes, metrics_processes, refusals: 0.into() });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let site = http::Site { grpc: runtime.block_on(routes(state.clone()))?, state };
        {
            let _inside = runtime.enter();
            socket.set_nonblocking(true)?;
            runtime.spawn(accept::unix(tokio::net::UnixListener::from_std(socket)?, group, site.clone()));
            for (listener, port) in ports {
                port.announce(listener.local_addr()?);
                runtime.spawn(accept::tcp(tokio::net::TcpListener::from_std(listener)?, port, site.clone()));
            }
        }
        Ok(health.spawn("grpc", move || runtime.block_on(std::future::pending()))?)
    }
}

/// Keeps the answers of `grpc.health.v1` true, for our service and for the server as a whole.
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

async fn routes(state: Arc<State>) -> anyhow::Result<Routes> {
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
            // Python's client only speaks this one.
            .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST));
    Ok(routes.prepare())
}
