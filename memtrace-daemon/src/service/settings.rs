//! What the operator chooses about the service.

use std::{net::SocketAddr, path::PathBuf};

use nix::unistd::Gid;

pub struct Settings {
    /// The members of this group have root's rights on the Unix socket.
    pub socket_group: Option<Gid>,
    pub socket_access: SocketAccess,
    /// `--listen`: where to serve gRPC, profiles and metrics over TCP.
    pub listen: Option<SocketAddr>,
    pub tls: Option<Tls>,
    /// The file with the bearer token that clients of `listen` may send.
    pub token_file: Option<PathBuf>,
    /// Whether `listen` may do without TLS or without credentials.
    pub insecure: bool,
    /// `--metrics`: where to serve metrics over plain HTTP, to anybody.
    pub metrics: Option<SocketAddr>,
    /// How many processes get series of their own.
    pub metrics_processes: usize,
    /// The daemon's limit, of which unread replies may take a part.
    pub max_memory: u64,
}

/// Who may connect to the Unix socket.
#[derive(Clone, Copy)]
pub enum SocketAccess {
    Everybody,
    RootAndGroup,
}

/// The PEM files for TLS.
pub struct Tls {
    pub certificate_chain: PathBuf,
    pub key: PathBuf,
    /// Clients with a certificate from one of these authorities are admitted.
    pub client_authorities: Option<PathBuf>,
}
