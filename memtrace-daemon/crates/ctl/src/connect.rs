//! Opening a connection to the daemon, on its socket or over TCP.
//!
//! tonic could connect by itself, but its errors would hide the cause.

use std::{io, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{ClientConfig, pki_types::ServerName},
};
use tonic::transport::{Channel, Endpoint};

use crate::{
    args::Address,
    shared::{credentials, trust},
};

/// A daemon that is busy still answers pings; one that is stopped doesn't.
const PING_INTERVAL: Duration = Duration::from_secs(5);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[cfg(target_os = "linux")]
fn explain(socket: &Path, error: &io::Error) -> anyhow::Error {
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

fn explain_handshake(error: &io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|it| it.downcast_ref()).and_then(trust::explain) {
        Some(words) => anyhow!("TLS failed: {words}"),
        None => anyhow!(
            "TLS failed ({error}). Check that this is the daemon's --listen address, and that it has --tls-cert"
        ),
    }
}

/// Makes a gRPC channel of a stream that is connected already. The channel can't reconnect.
async fn over_stream(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> anyhow::Result<Channel> {
    let mut stream = Some(TokioIo::new(stream));
    let once =
        tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the connection was closed")));
    let endpoint = Endpoint::from_static("http://memtraced").http2_keep_alive_interval(PING_INTERVAL);
    Ok(endpoint.keep_alive_timeout(PING_INTERVAL).connect_with_connector(once).await?)
}

/// `None` with `--insecure`.
fn tls_connector(address: &Address) -> anyhow::Result<Option<TlsConnector>> {
    let trusted = match &address.tls_ca {
        _ if address.insecure => return Ok(None),
        Some(authority) => trust::in_daemons(authority)?,
        None => {
            bail!(
                "give the daemon's certificate, or its authority's, with --tls-ca; or --insecure if it has no TLS"
            )
        }
    };
    let builder = ClientConfig::builder_with_provider(credentials::cryptography())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trusted));
    let mut config = match &address.tls_cert {
        Some(chain) => {
            let key = credentials::key(address.tls_key.as_ref().unwrap_or(chain))?;
            builder
                .with_client_auth_cert(credentials::certificates(chain)?, key)
                .context("can't use --tls-cert, which must be X.509 version 3 and fit --tls-key")?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Some(Arc::new(config).into()))
}

async fn over_tcp(target: &str, tls: Option<TlsConnector>) -> anyhow::Result<Channel> {
    let (host, _) =
        target.rsplit_once(':').filter(|_| !target.contains('/')).context("give it as HOST:PORT")?;
    let stream = TcpStream::connect(target).await?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return over_stream(stream).await };
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
    over_stream(tls.connect(name, stream).await.map_err(|error| explain_handshake(&error))?).await
}

#[cfg(target_os = "linux")]
async fn over_socket(socket: &Path) -> anyhow::Result<Channel> {
    let stream = tokio::net::UnixStream::connect(socket).await.map_err(|error| explain(socket, &error))?;
    over_stream(stream).await.with_context(|| format!("can't connect to {}", socket.display()))
}

#[cfg(not(target_os = "linux"))]
async fn over_socket(_: &Path) -> anyhow::Result<Channel> {
    bail!(
        "memtraced runs on Linux. Give its address with --connect HOST:PORT, or read a file with `report FILE`"
    )
}

pub async fn channel(address: &Address) -> anyhow::Result<Channel> {
    let Some(target) = &address.connect else { return over_socket(&address.socket).await };
    let connected = timeout(CONNECT_TIMEOUT, over_tcp(target, tls_connector(address)?)).await;
    connected
        .unwrap_or_else(|_| Err(anyhow!("it did not answer")))
        .with_context(|| format!("can't connect to {target}"))
}
