//! Taking connections, within limits on how many each peer and each listener may have.

use std::{
    convert::Infallible,
    hash::Hash,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hashbrown::HashMap;
use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use nix::unistd::Gid;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{
    access::{self, Caller, Gate, Rights},
    http::{self, Site},
    outbox::Share,
};

/// For each listener. Root and the socket's group don't count.
const MAX_CONNECTIONS: usize = 512;

/// How long a TCP client has for its handshake, and then for a request that is accepted.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a TCP port serves.
#[derive(Clone)]
pub enum Port {
    Full(Gate),
    Metrics { with_profiles: bool },
}

impl Port {
    pub fn announce(&self, address: SocketAddr) {
        match self {
            Self::Metrics { .. } => tracing::info!("serving metrics on http://{address}/metrics"),
            Self::Full(gate) => {
                let scheme = if gate.tls.is_some() { "https" } else { "http" };
                tracing::info!("serving gRPC and pprof on {scheme}://{address}");
                if gate.is_open() {
                    tracing::warn!("anybody who can reach {address} can trace any process (--insecure)");
                }
            }
        }
    }
}

/// The users or addresses that are connected to one listener.
struct Peers<K> {
    shares: HashMap<K, Weak<Share>>,
    room: Arc<Semaphore>,
}

/// Held for as long as a connection is open.
type Seat = [OwnedSemaphorePermit; 2];

impl<K: Hash + Eq> Peers<K> {
    fn new() -> Self {
        Self { shares: HashMap::new(), room: Semaphore::new(MAX_CONNECTIONS).into() }
    }

    fn admit(&mut self, peer: K) -> Option<(Arc<Share>, Seat)> {
        self.shares.retain(|_, share| share.strong_count() > 0);
        let share = self.shares.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
        self.shares.insert(peer, Arc::downgrade(&share));
        let seat = [
            share.connections.clone().try_acquire_owned().ok()?,
            self.room.clone().try_acquire_owned().ok()?,
        ];
        Some((share, seat))
    }
}

/// Accepting fails while the daemon has no descriptor to spare.
async fn next<T, F: Future<Output = std::io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

pub async fn unix(listener: UnixListener, group: Option<Gid>, site: Site) {
    let mut users = Peers::new();
    loop {
        let (stream, _) = next(|| listener.accept()).await;
        let Ok((rights, pid)) = access::identify(&stream, group) else { continue };
        let admitted = match rights {
            Rights::User(user) => users.admit(user).map(|(share, seat)| (share, Some(seat))),
            _ => Some((Arc::default(), None)),
        };
        let (Some((share, seat)), site) = (admitted, site.clone()) else {
            site.count_refusal();
            continue;
        };
        tokio::spawn(async move {
            serve(stream, Caller { rights, pid, share }, None, site).await;
            drop(seat);
        });
    }
}

pub async fn tcp(listener: TcpListener, port: Port, site: Site) {
    let mut hosts = Peers::new();
    loop {
        let (stream, peer) = next(|| listener.accept()).await;
        let (Some((share, seat)), port, site) = (hosts.admit(peer.ip()), port.clone(), site.clone()) else {
            site.count_refusal();
            continue;
        };
        tokio::spawn(async move {
            if let Err(error) = greet(stream, share, port, site.clone()).await {
                tracing::debug!("refused {peer}: {error}");
                site.count_refusal();
            }
            drop(seat);
        });
    }
}

async fn greet(stream: TcpStream, share: Arc<Share>, port: Port, site: Site) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let caller = |rights| Caller { rights, pid: None, share };
    match port {
        Port::Metrics { with_profiles } => {
            serve(stream, caller(Rights::Scraper { with_profiles }), None, site).await
        }
        Port::Full(gate) => match &gate.tls {
            None => serve(stream, caller(Rights::Stranger), Some(gate), site).await,
            Some(tls) => {
                let stream = timeout(PATIENCE, tls.accept(stream)).await??;
                // The handshake has failed if it had one that is not valid.
                let is_known = stream.get_ref().1.peer_certificates().is_some();
                serve(
                    stream,
                    caller(if is_known { Rights::Full } else { Rights::Stranger }),
                    Some(gate),
                    site,
                )
                .await;
            }
        },
    }
    Ok(())
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    caller: Caller,
    gate: Option<Gate>,
    site: Site,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).max_buf_size(64 << 10);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(if caller.rights == Rights::Full {
        256
    } else {
        16
    });
    let is_local = caller.pid.is_some();
    if !is_local {
        // A host that has vanished must give up its seat.
        builder
            .http2()
            .keep_alive_interval(Duration::from_mins(2))
            .keep_alive_timeout(Duration::from_mins(2));
    }
    let is_welcome = AtomicBool::new(is_local || caller.rights == Rights::Full);
    let service = service_fn(|request: hyper::Request<_>| {
        let mut caller = caller.clone();
        let site = site.clone();
        let gate = gate.as_ref().filter(|_| caller.rights == Rights::Stranger);
        let objection = gate.and_then(|gate| gate.objection(request.headers()));
        if gate.is_some() && objection.is_none() {
            caller.rights = Rights::Full;
        }
        is_welcome.fetch_or(objection.is_none(), Ordering::Relaxed);
        async move {
            Ok::<_, Infallible>(match objection {
                Some(why) => site.refuse(http::is_grpc(&request), tonic::Status::unauthenticated(why)),
                None => site.answer(caller, request).await,
            })
        }
    });
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(PATIENCE, &mut connection).await.is_err() && is_welcome.load(Ordering::Relaxed) {
        let _ = connection.await;
    }
}
