//! Which certificates the other end of a connection may show: those that the given ones have signed, and the given ones
//! themselves.
//!
//! What `openssl req -x509` makes is marked as an authority and names no host, so the web's rules refuse it. But a peer
//! that has the key of the very certificate that we were given is the one that was meant.

use std::{path::Path, sync::Arc};

use anyhow::ensure;
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

use super::credentials;

/// Trusts the certificates of one PEM file. `V` is a verifier that follows the web's rules.
#[derive(Debug)]
pub struct Trust<V: ?Sized> {
    given: Vec<CertificateDer<'static>>,
    usual: Arc<V>,
}

/// For a client.
pub fn in_daemons(path: &Path) -> anyhow::Result<Trust<WebPkiServerVerifier>> {
    let (given, roots) = read(path)?;
    let usual = WebPkiServerVerifier::builder_with_provider(roots, credentials::cryptography()).build()?;
    Ok(Trust { given, usual })
}

/// For the daemon. A client with no certificate passes the handshake, so that it can send the token or be told what it lacks.
pub fn in_clients(path: &Path) -> anyhow::Result<Trust<dyn ClientCertVerifier>> {
    let (given, roots) = read(path)?;
    let builder = WebPkiClientVerifier::builder_with_provider(roots, credentials::cryptography());
    Ok(Trust { given, usual: builder.allow_unauthenticated().build()? })
}

fn read(path: &Path) -> anyhow::Result<(Vec<CertificateDer<'static>>, Arc<RootCertStore>)> {
    let given = credentials::certificates(path)?;
    let mut roots = RootCertStore::empty();
    let (valid, _) = roots.add_parsable_certificates(given.iter().cloned());
    ensure!(valid > 0, "{} holds no valid certificate", path.display());
    Ok((given, roots.into()))
}

/// Whether it was refused for being an authority's own.
fn is_of_authority(error: &CertificateError) -> bool {
    let CertificateError::Other(other) = error else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

impl<V: ?Sized> Trust<V> {
    /// Its dates are checked before any of these, so one that has expired is still refused.
    fn excuses(&self, shown: &CertificateDer, error: &Error) -> bool {
        use CertificateError::{NotValidForName, NotValidForNameContext, UnknownIssuer};
        let Error::InvalidCertificate(error) = error else { return false };
        let is_excusable = is_of_authority(error)
            || matches!(error, UnknownIssuer | NotValidForName | NotValidForNameContext { .. });
        is_excusable && self.given.iter().any(|it| it[..] == shown[..])
    }
}

/// Why a handshake with the daemon has failed, if that is one of the usual reasons.
pub fn explain(error: &Error) -> Option<String> {
    use CertificateError::*;
    let date =
        |time: &UnixTime| memtrace_report::when::describe(time.as_secs().saturating_mul(1_000_000_000));
    let Error::InvalidCertificate(error) = error else {
        return matches!(error, Error::InvalidMessage(_))
            .then(|| "that port doesn't speak TLS. Give the daemon's --listen address, or --insecure if it has no TLS".into());
    };
    let fault = match error {
        UnknownIssuer | BadSignature => "is neither in --tls-ca nor signed by one that is".into(),
        _ if is_of_authority(error) => {
            "is self-signed, and is not in --tls-ca. Give that very certificate".into()
        }
        ExpiredContext { not_after, .. } => format!("has expired, at {}", date(not_after)),
        Expired => "has expired".into(),
        NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}. Check both clocks", date(not_before))
        }
        NotValidForNameContext { expected, .. } => format!(
            "doesn't name {}. Connect by a name in its subjectAltName, or issue it again with this one",
            expected.to_str()
        ),
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "is not for a server. Its extendedKeyUsage needs serverAuth".into()
        }
        _ => return None,
    };
    Some(format!("the daemon's certificate {fault}"))
}

/// The methods that prove that the peer has the certificate's key, which are the same on both ends.
macro_rules! usual_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.usual.verify_tls12_signature(message, shown, signed)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.usual.verify_tls13_signature(message, shown, signed)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.usual.supported_verify_schemes()
        }
    };
}

impl ServerCertVerifier for Trust<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(shown, chain, name, ocsp_response, now) {
            Err(error) if self.excuses(shown, &error) => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    usual_signatures!();
}

impl ClientCertVerifier for Trust<dyn ClientCertVerifier> {
    fn client_auth_mandatory(&self) -> bool {
        self.usual.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.usual.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.usual.verify_client_cert(shown, chain, now) {
            Err(error) if self.excuses(shown, &error) => Ok(ClientCertVerified::assertion()),
            verdict => verdict,
        }
    }

    usual_signatures!();
}
