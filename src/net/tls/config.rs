//! Who an end is and whom it trusts: the certificates that each `session` starts from.

use std::path::Path;
use std::sync::Arc;

use byteorder::{BigEndian, ByteOrder};
use hmac::{Hmac, KeyInit, Mac};
use rcgen::{CertificateParams, DnType, KeyPair, PKCS_ED25519};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WantsClientCert, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::ring::{self, cipher_suite};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, PeerIncompatible, RootCertStore, ServerConfig,
    SignatureScheme,
};
use sha2::Sha256;

use super::failure::Credentials;
use super::session::TlsSession;
use crate::base::settings::TlsKeys;
use crate::base::{Context, Error, Result, ensure};

/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const ED25519_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// A node's or an observer's settings for both ends of a link. Each end must show a certificate.
#[derive(Clone, Debug)]
pub struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    credentials: Credentials,
}

impl Tls {
    pub fn new(keys: &TlsKeys) -> Result<Self> {
        match keys {
            TlsKeys::Token(token) => {
                let own = derive_certificate(token.bytes())?;
                Self::mutual(trust(own.cert.clone())?, own, Credentials::Token)
            }
            TlsKeys::Files { certificate, key, authority } => {
                let roots = read_certificates(authority).and_then(trust);
                let roots = roots.context(|| format!("KVSCOPE_TLS_CA is {authority:?}"))?;
                Self::mutual(roots, read_certified_key(certificate, key)?, Credentials::Files)
            }
        }
    }

    fn mutual(roots: Arc<RootCertStore>, own: CertifiedKey, credentials: Credentials) -> Result<Self> {
        let own = Arc::new(SingleCertAndKey::from(own));
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
        let server =
            server_config(verifier.clear_root_hint_subjects().build().map_err(Error::new)?, own.clone());
        let mut client = client_builder(roots)?.with_client_cert_resolver(own);
        client.resumption = Resumption::disabled();
        Ok(Self { client: Arc::new(client), server: server?, credentials })
    }

    pub fn dial(&self) -> Result<TlsSession> {
        TlsSession::client(self.client.clone(), self.credentials)
    }

    pub fn accept(&self) -> Result<TlsSession> {
        TlsSession::server(self.server.clone(), self.credentials)
    }
}

/// AES-128 comes first, because it is the fastest where the processor has instructions for it.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds with only a C compiler")]
fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![
        cipher_suite::TLS13_AES_128_GCM_SHA256,
        cipher_suite::TLS13_AES_256_GCM_SHA384,
        cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
    ];
    Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() })
}

pub(super) fn client_builder(
    roots: Arc<RootCertStore>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let provider = provider();
    let verifier = Arc::new(ChainVerifier { roots, algorithms: provider.signature_verification_algorithms });
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]);
    Ok(builder.map_err(Error::new)?.dangerous().with_custom_certificate_verifier(verifier))
}

pub(super) fn server_config(
    verifier: Arc<dyn ClientCertVerifier>,
    own: Arc<SingleCertAndKey>,
) -> Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let mut config = builder.map_err(Error::new)?.with_client_cert_verifier(verifier).with_cert_resolver(own);
    // No session is resumed, so every link checks its peer's certificate afresh.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

pub(super) fn trust(certificates: Vec<CertificateDer<'static>>) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    certificates.into_iter().try_for_each(|certificate| roots.add(certificate)).map_err(Error::new)?;
    Ok(Arc::new(roots))
}

/// The key and the self-signed certificate that everyone with this secret makes. It never expires.
pub(super) fn derive_certificate(secret: &[u8]) -> Result<CertifiedKey> {
    let mac = Hmac::<Sha256>::new_from_slice(secret).map_err(Error::new)?;
    let seed = mac.chain_update(b"kvscope tls key").finalize().into_bytes();
    let key = [ED25519_PREFIX, &seed].concat().into();
    let pair = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519).map_err(Error::new)?;
    // With the key in the name, another secret's certificate shows as an unknown issuer and not as a forgery.
    let fingerprint = BigEndian::read_u64(pair.public_key_raw());
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, format!("kvscope {fingerprint:016x}"));
    let certificate = parameters.self_signed(&pair).map_err(Error::new)?;
    CertifiedKey::from_der(vec![certificate.into()], key.into(), &provider()).map_err(Error::new)
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(Error::new)?;
    ensure!(!certificates.is_empty(), "it holds no certificate in PEM format");
    Ok(certificates)
}

fn read_certified_key(certificate: &Path, key: &Path) -> Result<CertifiedKey> {
    let chain = read_certificates(certificate).context(|| format!("KVSCOPE_TLS_CERT is {certificate:?}"))?;
    let private = PrivateKeyDer::from_pem_file(key)
        .context(|| format!("KVSCOPE_TLS_KEY is {key:?}: cannot read an unencrypted PEM key from it"))?;
    CertifiedKey::from_der(chain, private, &provider())
        .context(|| format!("KVSCOPE_TLS_KEY {key:?} cannot be used with KVSCOPE_TLS_CERT {certificate:?}"))
}

/// Checks a listener's certificate as rustls does, except for its host name. Nodes are dialled at whatever
/// addresses they were given, so the authority's signature alone says who belongs to the job.
#[derive(Debug)]
struct ChainVerifier {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        _name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )
        .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
