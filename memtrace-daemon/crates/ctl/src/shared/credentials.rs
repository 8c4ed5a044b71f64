//! Reading certificates, keys and tokens, for both ends of a connection.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use tokio_rustls::rustls::{
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

/// A shorter token could be guessed.
const MIN_TOKEN: usize = 16;

/// The ciphers that both ends use.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but the alternative takes minutes more to build"
)]
pub fn cryptography() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// Without the byte order mark that some editors add.
fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let bytes = fs::read(path).with_context(|| format!("can't read {}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

/// Reads a certificate and its chain from a PEM file.
pub fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(&read(path)?).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).with_context(|| {
        format!("{} holds no certificate. It must be PEM, with a line BEGIN CERTIFICATE", path.display())
    })
}

/// Reads the private key from a PEM file.
pub fn key(path: &Path) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&read(path)?).ok().with_context(|| {
        format!("{} holds no private key. It must be PEM, with no passphrase", path.display())
    })
}

/// Reads a bearer token, without the white space around it.
pub fn token(path: &Path) -> anyhow::Result<String> {
    let bytes = read(path)?;
    let token = bytes.trim_ascii();
    ensure!(
        token.len() >= MIN_TOKEN && token.iter().all(u8::is_ascii_graphic),
        "{} must hold one word of at least {MIN_TOKEN} ASCII characters. Make one with `openssl rand -hex 32`",
        path.display()
    );
    Ok(String::from_utf8_lossy(token).into())
}
