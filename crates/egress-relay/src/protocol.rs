//! The messages between a server and a relay.
//!
//! A relay may be of an earlier release than its server. So messages only ever gain optional fields, and a
//! server goes on answering every question that a released relay asks.

use std::net::SocketAddrV4;

use serde::{Deserialize, Serialize};

/// The abstract Unix socket, in the guest's namespace, on which the relay takes [`Command`]s.
pub const COMMAND_SOCKET: &str = "aenv-relay";
/// The one on which the server takes [`Question`]s.
pub const QUESTION_SOCKET: &str = "aenv-server";
/// The link by which the guest's namespace reaches the outside.
pub const UPLINK: &str = "uplink";
/// The most connections that a relay carries at once.
pub const MAX_CONNECTIONS: usize = 1024;
/// The most requests of HTTP/2 that are open at once, on all the connections that a relay reads.
pub const MAX_OPEN_STREAMS: usize = 1024;

/// What a server tells a relay. Each is answered with `null` once it is done.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Carry a connection that the guest made to this address. The message brings the guest's socket. For a
    /// service, it also brings a socket that is connected to that service.
    Carry(SocketAddrV4),
    /// Ask again about each connection, and cut those that the server now treats otherwise.
    Review,
    /// Answer just before ending in an orderly way. A relay that ends without an answer has crashed.
    Watch,
    /// Cut every connection, and end.
    Stop,
}

/// What a relay asks its server. Each answer is a `Result` whose error is a sentence for the user.
#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    /// What is to become of this connection? The answer is a [`Verdict`].
    Verdict(Connection),
    /// Where does this connection lead? The answer is a list of `Ipv4Addr`, in order of preference.
    Addresses(Connection),
    /// What is the value of this connection's header of this name, with its secrets filled in? The answer is a
    /// `String`.
    Fill(Connection, String),
    /// What is the guest to be shown in place of the certificate of this connection's server? The answer is a
    /// `String` with a certificate and its key, in PEM.
    Certificate(Connection),
    /// Whom should a real server's certificate be from? The answer is a `String` of certificates in PEM.
    Roots,
    /// Tell the user that something was refused, and why. The answer is `()`.
    Report(String),
}

/// What is known of one of a guest's connections.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connection {
    /// The address to which the guest made it.
    pub address: SocketAddrV4,
    /// What its first bytes have shown.
    pub protocol: Protocol,
}

/// The protocol of a connection. Hostnames are in lower case, and have no final dot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// Nothing has been read yet.
    Unknown,
    /// TLS, with the server name if the guest has given a usable one.
    Tls(Option<String>),
    /// Plain HTTP, with the host of its first request once that has been read.
    Http(Option<String>),
    /// SSH.
    Ssh,
    /// None of these.
    Other,
}

impl Protocol {
    /// The hostname that the guest has asked for.
    pub fn hostname(&self) -> Option<&str> {
        match self {
            Self::Tls(name) | Self::Http(name) => name.as_deref(),
            Self::Unknown | Self::Ssh | Self::Other => None,
        }
    }
}

/// What is to become of a connection that is not refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// Read on, and ask again once more is known.
    Inspect,
    /// Pass its bytes on as they are.
    Pass,
    /// Pass it on request by request, and set these headers in each. All requests must be for the connection's
    /// hostname, if it has one. If the connection is TLS, the relay ends that, and makes its own to the server.
    Http(Vec<Header>),
}

/// A header that is set in each request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// Its name.
    pub name: String,
    /// Its value, with any placeholders still in it.
    pub value: String,
    /// Whether the value has placeholders, which must be [filled](Question::Fill) for each request.
    pub has_secrets: bool,
    /// Whether it is set only in a request that has it already, with exactly `value`. It is removed from any other.
    pub is_conditional: bool,
}
