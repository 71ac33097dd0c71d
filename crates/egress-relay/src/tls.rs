//! Ends a guest's TLS at the relay, and makes another connection to the real server, whose certificate is verified.

use std::io;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::Acceptor;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector, client};

use crate::protocol::Question;
use crate::server::{Answer, ask, report};
use crate::sockets::Stream;
use crate::ticket::Ticket;

const HTTP1: &[u8] = b"http/1.1";
const HTTP2: &[u8] = b"h2";

/// Returns the guest's stream and the server's, both in the clear and with the same version of HTTP. If the server
/// cannot be trusted, the guest's handshake succeeds all the same, so that it can be told why.
pub(crate) async fn intercept(
    ticket: &Ticket,
    name: String,
    guest: impl Stream,
    remote: TcpStream,
) -> io::Result<(Box<dyn Stream>, Answer<Box<dyn Stream>>)> {
    let handshake = LazyConfigAcceptor::new(Acceptor::default(), guest).await?;
    let offered = handshake
        .client_hello()
        .alpn()
        .into_iter()
        .flatten()
        .filter(|it| [HTTP1, HTTP2].contains(it))
        .map(Vec::from)
        .collect();
    let certificate: String =
        ask(Question::Certificate(ticket.connection())).await.map_err(io::Error::other)?;
    let roots = ticket.roots().get_or_try_init(ask_for_roots).await.map_err(io::Error::other)?;

    let remote = match connect(&name, remote, Arc::clone(roots), offered).await {
        Ok(remote) => Ok(remote),
        Err(error) => {
            Err(report(format!("TLS to {name} failed, so nothing was sent to it: {error}")).await)
        }
    };
    let mut config = server_config(certificate.as_bytes()).map_err(io::Error::other)?;
    config
        .alpn_protocols
        .extend(remote.iter().filter_map(|it| it.get_ref().1.alpn_protocol().map(Vec::from)));
    let guest = handshake.into_stream(config.into()).await;
    if let Err(error) = &guest {
        let advice = "it may not trust the certificate authority of this host's rules";
        report(format!("a client broke off its TLS to {name} ({error}): {advice}")).await;
    }
    let guest = guest?;
    Ok((Box::new(guest), remote.map(|it| Box::new(it) as _)))
}

async fn ask_for_roots() -> Answer<Arc<RootCertStore>> {
    let pem: String = ask(Question::Roots).await?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    Ok(Arc::new(roots))
}

async fn connect(
    name: &str,
    remote: TcpStream,
    roots: Arc<RootCertStore>,
    protocols: Vec<Vec<u8>>,
) -> io::Result<client::TlsStream<TcpStream>> {
    let builder = ClientConfig::builder_with_provider(http_client::crypto())
        .with_safe_default_protocol_versions();
    let mut config =
        builder.map_err(io::Error::other)?.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = protocols;
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, remote).await
}

fn server_config(pem: &[u8]) -> Result<ServerConfig, Box<dyn std::error::Error + Send + Sync>> {
    let builder = ServerConfig::builder_with_provider(http_client::crypto())
        .with_safe_default_protocol_versions()?;
    let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?;
    Ok(builder
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(pem)?)?)
}
