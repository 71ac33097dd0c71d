//! TLS connections to servers in guests.
//!
//! The server's certificate is not verified, because nothing can intercept the traffic between the proxy and
//! the guest. TLS is used only because some servers accept nothing else.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Tls(TlsConnector);

impl Tls {
    pub(super) fn new() -> Self {
        let provider = http_client::crypto();
        let verifier =
            AnyCertificate(provider.signature_verification_algorithms.supported_schemes());
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring has them")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        // Disable session resumption. All guests have the same server name, so one guest would be sent
        // another's session ticket.
        config.resumption = Resumption::disabled();
        Self(Arc::new(config).into())
    }

    pub(super) async fn over(
        &self,
        stream: TcpStream,
    ) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
        let name = ServerName::try_from("localhost").expect("a valid name");
        let stream = tokio::time::timeout(HANDSHAKE_LIMIT, self.0.connect(name, stream)).await??;
        let (reader, writer) = tokio::io::split(stream);
        Ok(tokio::io::join(IgnoreUnexpectedEof(reader), writer))
    }
}

/// A reader that treats an unexpected EOF as a normal one. Many servers end a response by closing the socket
/// without a `close_notify`, which rustls reports as an error because it could be a truncation attack.
struct IgnoreUnexpectedEof<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for IgnoreUnexpectedEof<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            other => other,
        })
    }
}

#[derive(Debug)]
struct AnyCertificate(Vec<SignatureScheme>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}
