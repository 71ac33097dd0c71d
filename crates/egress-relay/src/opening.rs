//! Tells a connection's protocol from the first bytes that a guest sends.
//!
//! A connection that is neither TLS nor HTTP is judged by its address alone. So whatever a lenient server might
//! take for one of those two counts as that protocol here, even if it is malformed. It then has no hostname, and
//! is refused where one is needed.

use rustls::server::Acceptor;

use crate::protocol::Protocol;

/// The most bytes that are read to find a server name, or the end of a first line.
const MAX_OPENING: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;

/// What a connection's first bytes show.
#[derive(Debug, PartialEq)]
pub(crate) enum Opening {
    Known(Protocol),
    /// More bytes are needed.
    Incomplete,
    /// It is the start of a line, and may prove to be HTTP. But it may also be all that the guest sends before it
    /// expects an answer.
    UnfinishedLine,
}

pub(crate) fn classify(bytes: &[u8]) -> Opening {
    match bytes {
        [] | [TLS_HANDSHAKE] => Opening::Incomplete,
        // Some servers skip other kinds of record, and accept other versions, before a hello.
        [20..=23, 3, ..] | [TLS_HANDSHAKE, 0..=15, _, _, _, CLIENT_HELLO, ..] => tls(bytes),
        // A hello in the format of SSL 2, which cannot name a server.
        [0x80..=0xff, _, CLIENT_HELLO, 3, ..] => Opening::Known(Protocol::Tls(None)),
        _ => text(bytes),
    }
}

/// The protocol of a server that speaks first, which those of TLS and HTTP never do.
pub(crate) fn classify_greeting(bytes: &[u8]) -> Protocol {
    if bytes.starts_with(b"SSH-") { Protocol::Ssh } else { Protocol::Other }
}

pub(crate) fn normalize(hostname: &str) -> String {
    hostname.strip_suffix('.').unwrap_or(hostname).to_ascii_lowercase()
}

fn tls(bytes: &[u8]) -> Opening {
    let mut acceptor = Acceptor::default();
    let mut unread = bytes;
    while !unread.is_empty() && acceptor.read_tls(&mut unread).is_ok() {
        match acceptor.accept() {
            Ok(Some(accepted)) => {
                return Opening::Known(Protocol::Tls(
                    accepted.client_hello().server_name().map(normalize),
                ));
            }
            Ok(None) if unread.is_empty() && bytes.len() < MAX_OPENING => {
                return Opening::Incomplete;
            }
            Ok(None) => {}
            Err(_) => break,
        }
    }
    Opening::Known(Protocol::Tls(None))
}

fn text(bytes: &[u8]) -> Opening {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t'..=b'\r');
    let is_in_method =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let request = &bytes[bytes.iter().take_while(|it| is_blank(it)).count()..];
    if request.iter().find(|it| !is_in_method(it)).is_some_and(|it| !is_blank(it)) {
        return Opening::Known(Protocol::Other);
    }
    let Some(end) = request.iter().position(|it| *it == b'\n') else {
        return if bytes.len() < MAX_OPENING {
            Opening::UnfinishedLine
        } else {
            Opening::Known(Protocol::Http(None))
        };
    };
    let line = &request[..end];
    // A request of HTTP/0.9 has no version. It can name a host in its URL, and lenient servers read headers after it.
    let is_http = line.windows(5).any(|it| it.eq_ignore_ascii_case(b"HTTP/"))
        || line.starts_with(b"GET") && line.contains(&b'/');
    Opening::Known(if is_http { Protocol::Http(None) } else { classify_greeting(line) })
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &'static str) -> Vec<u8> {
        let config = ClientConfig::builder_with_provider(http_client::crypto())
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = config.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let mut bytes = Vec::new();
        ClientConnection::new(config.into(), name.try_into().unwrap())
            .unwrap()
            .write_tls(&mut bytes)
            .unwrap();
        bytes
    }

    fn named(name: &str) -> Opening {
        Opening::Known(Protocol::Tls(Some(name.into())))
    }

    #[test]
    fn a_hello_gives_its_server_name_only_once_it_is_whole() {
        let hello = hello("Mirror.Test");
        (0..hello.len())
            .for_each(|length| assert_eq!(classify(&hello[..length]), Opening::Incomplete));
        assert_eq!(classify(&hello), named("mirror.test"));
    }

    #[test]
    fn a_hello_may_be_split_into_many_records() {
        let record = |byte: &u8| [TLS_HANDSHAKE, 3, 1, 0, 1, *byte];
        assert_eq!(
            classify(&Vec::from_iter(hello("a.test")[5..].iter().flat_map(record))),
            named("a.test")
        );
    }

    #[test]
    fn what_resembles_tls_and_names_no_server_is_still_tls() {
        let after_an_alert = [&[21, 3, 1, 0, 2, 1, 90][..], &hello("a.test")].concat();
        for bytes in [
            &hello("192.0.2.1")[..],
            &after_an_alert,
            &[0x80, 46, 1, 3, 3],
            b"\x16\x02\0\0\x04\x01\0\0\0",
        ] {
            assert_eq!(classify(bytes), Opening::Known(Protocol::Tls(None)), "{bytes:?}");
        }
    }

    #[test]
    fn what_a_lenient_server_would_take_for_http_is_http() {
        let long = format!("GET /{}", "a".repeat(MAX_OPENING));
        for text in [
            "GET / HTTP/1.1\r\n",
            "\r\n\r\n get\t/  http/1.0\n",
            "GET http://b.test/\r\n",
            "GET /answers\r\nHost: b.test\r\n",
            "PRI * HTTP/2.0\r\n",
            "SSH-2 / HTTP/1.1\n",
            &long,
        ] {
            assert_eq!(classify(text.as_bytes()), Opening::Known(Protocol::Http(None)), "{text}");
        }
        for text in ["\r\n", "GE", "GET / HTTP/1.1\r"] {
            assert_eq!(classify(text.as_bytes()), Opening::UnfinishedLine, "{text}");
        }
    }

    #[test]
    fn other_protocols_are_told_apart() {
        for bytes in [
            &b"\0\0\0\x08\x04\xd2\x16\x2f"[..],
            b"*1\r\n$4\r\nPING\r\n",
            b"AMQP\0\0\x09\x01",
            b"GET key\r\n",
            b"{",
        ] {
            assert_eq!(classify(bytes), Opening::Known(Protocol::Other), "{bytes:?}");
        }
        assert_eq!(classify(b"SSH-2.0-OpenSSH_9.2\r\n"), Opening::Known(Protocol::Ssh));
    }
}
