//! Checking the certificates and tokens of the clients of `--listen`.

use std::sync::Arc;

use anyhow::{Context, ensure};
use hyper::{HeaderMap, header::AUTHORIZATION};
use memtrace_ctl::shared::{credentials, trust};
use subtle::ConstantTimeEq;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        server::{WebPkiClientVerifier, danger::ClientCertVerifier},
    },
};

use super::settings::{Settings, Tls};

#[derive(Clone)]
pub struct Authenticator {
    pub tls: Option<TlsAcceptor>,
    accepts_certificates: bool,
    token: Option<Arc<str>>,
}

fn tls_acceptor(tls: &Tls) -> anyhow::Result<TlsAcceptor> {
    let Tls { certificate_chain: chain, key, client_authorities } = tls;
    let verifier: Arc<dyn ClientCertVerifier> = match client_authorities {
        Some(path) => Arc::new(trust::in_clients(path)?),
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
    Ok(Arc::new(config).into())
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

impl Authenticator {
    /// Reads the certificates and the token. Fails if `--listen` would be unprotected without `--insecure`.
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        let this = Self {
            token: settings.token_file.as_deref().map(credentials::token).transpose()?.map(Into::into),
            tls: settings.tls.as_ref().map(tls_acceptor).transpose()?,
            accepts_certificates: settings.tls.as_ref().is_some_and(|tls| tls.client_authorities.is_some()),
        };
        ensure!(
            settings.listen.is_none()
                || settings.insecure
                || (this.tls.is_some() && this.needs_credentials()),
            "--listen lets its clients trace any process, so it needs --tls-cert and --tls-key, and --tls-client-ca or \
             --token-file. To do without, add --insecure"
        );
        Ok(this)
    }

    pub fn needs_credentials(&self) -> bool {
        self.accepts_certificates || self.token.is_some()
    }

    /// Checks a request from a client that has no certificate. The error tells that client what it lacks.
    pub fn check(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        match (&self.token, bearer_token(headers)) {
            (Some(token), Some(given)) if token.as_bytes().ct_eq(given.as_bytes()).into() => Ok(()),
            (Some(_), Some(_)) => Err("the token is wrong"),
            (Some(_), None) if self.accepts_certificates => {
                Err("this daemon needs a client certificate (--tls-cert) or a bearer token (--token-file)")
            }
            (Some(_), None) => Err("this daemon needs a bearer token (--token-file)"),
            (None, _) if self.accepts_certificates => {
                Err("this daemon needs a client certificate (--tls-cert)")
            }
            (None, _) => Ok(()),
        }
    }
}
