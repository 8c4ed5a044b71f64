//! Accepting connections, finding out who is on each, and serving HTTP on them.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use nix::unistd::Gid;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener},
    time::{sleep, timeout},
};

use super::{
    access::{self, Caller, Profiles, Rights},
    authenticate::Authenticator,
    http::{Protocol, Router},
    quota::{Peers, Quota},
};

/// How long a TCP client has for its TLS handshake, and then again to send a request that is accepted.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a TCP client is pinged, and how long it has to answer.
const KEEP_ALIVE: Duration = Duration::from_mins(2);

/// What a TCP port serves.
#[derive(Clone)]
pub enum Port {
    /// `--listen`: everything, to the clients that authenticate.
    Full(Authenticator),
    /// `--metrics`.
    Metrics(Profiles),
}

impl Port {
    pub fn log_start(&self, address: SocketAddr) {
        match self {
            Self::Metrics(_) => tracing::info!("serving metrics on http://{address}/metrics"),
            Self::Full(authenticator) => {
                let scheme = if authenticator.tls.is_some() { "https" } else { "http" };
                tracing::info!("serving gRPC and pprof on {scheme}://{address}");
                if !authenticator.needs_credentials() {
                    tracing::warn!("anybody who can reach {address} can trace any process (--insecure)");
                }
            }
        }
    }
}

/// Calls `accept` until it succeeds. It fails for as long as the daemon has no file descriptor to spare.
async fn retry<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(accepted) => return accepted,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Serves the Unix socket for ever. The members of `group` have root's rights.
pub async fn unix(listener: UnixListener, group: Option<Gid>, router: Router) {
    let mut users = Peers::new();
    loop {
        let (stream, _) = retry(|| listener.accept()).await;
        let Ok((rights, pid)) = access::identify(&stream, group) else { continue };
        let admitted = match rights {
            Rights::User(user) => users.admit(user).map(|(quota, permit)| (quota, Some(permit))),
            // Root and the group may have any number of connections, each with a quota of its own.
            _ => Some((Arc::default(), None)),
        };
        let Some((quota, permit)) = admitted else {
            router.count_refusal();
            continue;
        };
        let router = router.clone();
        tokio::spawn(async move {
            serve_http(stream, Caller { rights, pid, quota }, None, router).await;
            drop(permit);
        });
    }
}

/// Serves a TCP port for ever.
pub async fn tcp(listener: TcpListener, port: Port, router: Router) {
    let mut hosts = Peers::new();
    loop {
        let (stream, peer) = retry(|| listener.accept()).await;
        let Some((quota, permit)) = hosts.admit(peer.ip()) else {
            router.count_refusal();
            continue;
        };
        let port = port.clone();
        let router = router.clone();
        tokio::spawn(async move {
            if let Err(error) = serve_tcp(stream, quota, port, router.clone()).await {
                tracing::debug!("refused {peer}: {error}");
                router.count_refusal();
            }
            drop(permit);
        });
    }
}

/// Does the TLS handshake if the port has one, and then serves the connection until it closes.
async fn serve_tcp(stream: TcpStream, quota: Arc<Quota>, port: Port, router: Router) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let caller = |rights| Caller { rights, pid: None, quota };
    match port {
        Port::Metrics(profiles) => serve_http(stream, caller(Rights::Scraper(profiles)), None, router).await,
        Port::Full(authenticator) => match &authenticator.tls {
            None => serve_http(stream, caller(Rights::Unauthenticated), Some(authenticator), router).await,
            Some(tls) => {
                let stream = timeout(AUTHENTICATION_TIMEOUT, tls.accept(stream)).await??;
                // An invalid certificate fails the handshake, so any that is here has been verified.
                let has_certificate = stream.get_ref().1.peer_certificates().is_some();
                let rights = if has_certificate { Rights::Full } else { Rights::Unauthenticated };
                serve_http(stream, caller(rights), Some(authenticator), router).await;
            }
        },
    }
    Ok(())
}

/// Serves one connection until it closes. Each request of an unauthenticated caller has to pass `authenticator`.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    caller: Caller,
    authenticator: Option<Authenticator>,
    router: Router,
) {
    let is_local = caller.pid.is_some();
    let max_streams = if caller.rights == Rights::Full { 256 } else { 16 };
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).max_buf_size(64 << 10);
    builder.http2().timer(TokioTimer::new()).max_concurrent_streams(max_streams);
    if !is_local {
        // Otherwise the connections of a host that has vanished would count against the limits for ever.
        builder.http2().keep_alive_interval(KEEP_ALIVE).keep_alive_timeout(KEEP_ALIVE);
    }

    let authenticator = authenticator.filter(|_| caller.rights == Rights::Unauthenticated);
    let may_stay = AtomicBool::new(is_local || caller.rights == Rights::Full);
    let service = service_fn(|request: hyper::Request<_>| {
        let router = router.clone();
        let caller = match &authenticator {
            Some(authenticator) => authenticator
                .check(request.headers())
                .map(|()| Caller { rights: Rights::Full, ..caller.clone() }),
            None => Ok(caller.clone()),
        };
        may_stay.fetch_or(caller.is_ok(), Ordering::Relaxed);
        async move {
            Ok::<_, Infallible>(match caller {
                Ok(caller) => router.answer(caller, request).await,
                Err(why) => router.refuse(Protocol::of(&request), tonic::Status::unauthenticated(why)),
            })
        }
    });
    // A connection on which no request has been accepted by the timeout is dropped.
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(AUTHENTICATION_TIMEOUT, &mut connection).await.is_err() && may_stay.load(Ordering::Relaxed) {
        let _ = connection.await;
    }
}
