//! Who a client is, and what it may do.

use std::{io, os::fd::AsRawFd, sync::Arc};

use anyhow::{Context, ensure};
use hyper::{HeaderMap, header::AUTHORIZATION};
use memtrace_ctl::shared::credentials;
use nix::unistd::Gid;
use subtle::ConstantTimeEq;
use tokio::net::UnixStream;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, server::WebPkiClientVerifier},
};

use super::outbox::Share;
use crate::daemon::args::Network;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    /// Root, the socket's group, and a client with a certificate or the token.
    Full,
    /// This user's own processes.
    User(u32),
    /// Anybody who can reach `--metrics`.
    Scraper { with_profiles: bool },
    /// Nothing, until a request comes with the token.
    Stranger,
}

#[derive(Clone)]
pub struct Caller {
    pub rights: Rights,
    /// Only on the Unix socket.
    pub pid: Option<u32>,
    pub share: Arc<Share>,
}

impl Caller {
    /// The user to whose processes it is confined.
    pub fn user(&self) -> Option<u32> {
        if let Rights::User(user) = self.rights { Some(user) } else { None }
    }
}

/// The supplementary groups that the peer had when it connected. `/proc` would race with the reuse of its pid.
fn groups_of(stream: &UnixStream) -> Vec<u32> {
    let mut groups = vec![0u32; 64];
    loop {
        let mut size = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: the buffer has `size` bytes.
        let failed = unsafe {
            libc::getsockopt(
                stream.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut size,
            )
        } != 0;
        if failed && io::Error::last_os_error().raw_os_error() != Some(libc::ERANGE) {
            return Vec::new();
        }
        groups.resize(size as usize / size_of::<u32>(), 0);
        if !failed {
            return groups;
        }
    }
}

/// The rights and the pid of the process that has connected.
pub fn identify(stream: &UnixStream, group: Option<Gid>) -> io::Result<(Rights, Option<u32>)> {
    let peer = stream.peer_cred()?;
    let is_member =
        group.map(Gid::as_raw).is_some_and(|it| peer.gid() == it || groups_of(stream).contains(&it));
    let rights = if peer.uid() == 0 || is_member { Rights::Full } else { Rights::User(peer.uid()) };
    Ok((rights, peer.pid().map(|pid| pid as u32)))
}

/// What `--listen` asks of its clients.
#[derive(Clone)]
pub struct Gate {
    pub tls: Option<TlsAcceptor>,
    takes_certificates: bool,
    token: Option<Arc<str>>,
}

fn tls(network: &Network) -> anyhow::Result<Option<TlsAcceptor>> {
    let Some((chain, key)) = network.tls_cert.as_ref().zip(network.tls_key.as_ref()) else { return Ok(None) };
    let verifier = match &network.tls_client_ca {
        // A client with none is refused later, with a message, unless it has the token.
        Some(path) => WebPkiClientVerifier::builder_with_provider(
            credentials::authorities(path)?.into(),
            credentials::cryptography(),
        )
        .allow_unauthenticated()
        .build()?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(credentials::cryptography())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(credentials::certificates(chain)?, credentials::key(key)?)
        .with_context(|| {
            format!("can't use the certificate {} with the key {}", chain.display(), key.display())
        })?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Some(Arc::new(config).into()))
}

impl Gate {
    pub fn new(network: &Network) -> anyhow::Result<Self> {
        let token = network.token_file.as_deref().map(credentials::token).transpose()?.map(Into::into);
        let gate = Self { tls: tls(network)?, takes_certificates: network.tls_client_ca.is_some(), token };
        ensure!(
            network.listen.is_none() || network.insecure || (gate.tls.is_some() && !gate.is_open()),
            "--listen lets its clients trace any process, so it needs --tls-cert and --tls-key, and --tls-client-ca or \
             --token-file. To do without, add --insecure"
        );
        Ok(gate)
    }

    /// Whether it asks for no credentials.
    pub fn is_open(&self) -> bool {
        !self.takes_certificates && self.token.is_none()
    }

    /// Why a request from a client with no certificate is refused, if it is.
    pub fn objection(&self, headers: &HeaderMap) -> Option<&'static str> {
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let given =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        match (&self.token, given) {
            (Some(token), Some(given)) if token.as_bytes().ct_eq(given.as_bytes()).into() => None,
            (Some(_), Some(_)) => Some("the token is wrong"),
            (Some(_), None) if self.takes_certificates => {
                Some("this daemon needs a client certificate (--tls-cert) or a bearer token (--token-file)")
            }
            (Some(_), None) => Some("this daemon needs a bearer token (--token-file)"),
            (None, _) => {
                self.takes_certificates.then_some("this daemon needs a client certificate (--tls-cert)")
            }
        }
    }
}
