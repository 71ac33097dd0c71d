//! Carries those connections of a guest that its host has to read or change.
//!
//! Most of a guest's traffic never leaves the kernel. But only a program can tell which hostname a connection
//! is for, or add a header to a request. That program is the *relay*.
//!
//! ```text
//!                 commands: carry this connection, review all, stop
//!        server ──────────────────────────────────────────────────► relay
//!               ◄────────────────────────────────────────────────── │   │
//!                 questions: what is to become of it?        guest ─┘   └─ remote server
//! ```
//!
//! A relay serves one guest, and lives in that guest's network namespace. The server starts it for the first
//! such connection, and it ends by itself once it has none. It is a process of its own for two reasons: its
//! connections outlive the server, and what a guest sends is parsed without privileges.
//!
//! The relay knows no policy. It [asks](protocol::Question) the server about each connection, and does as told.
//!
//! ```no_run
//! // The `main` of a program that `sandbox_net::Config::relay_command` names.
//! egress_relay::serve_as_process()?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod carry;
pub mod channel;
mod headers;
mod http;
mod http_client;
mod opening;
mod process;
pub mod protocol;
mod relay;
mod server;
mod sockets;
mod ticket;
mod tls;

pub use process::{RELAY_UID, serve_as_process};
pub use relay::serve;
