//! A client for AgentENV's API and for the sandboxes behind it.
//!
//! [`Client`] makes the API's calls, and [`Client::spawn`] runs a [`Command`] in a sandbox. A client talks
//! only to its own server: it follows no redirect and reads no proxy variable. It needs a Tokio runtime, and
//! uses nothing that is specific to Linux.
//!
//! ```no_run
//! use aenv_client::{Client, Command, Credentials, Event};
//!
//! # async fn example() -> aenv_client::Result<()> {
//! let client = Client::new(&Credentials::new("http://127.0.0.1:8000".parse()?, "e2b_0123abcd"))?;
//! let mut request = aenv_client::types::NewSandbox::default();
//! request.template_id = "base".into();
//! let sandbox = client.create(&request).await?;
//!
//! let (_process, mut events) = client.spawn(&sandbox, Command::new(["uname", "-r"])).await?;
//! while let Some(event) = events.next().await? {
//!     if let Event::Stdout(bytes) = event {
//!         print!("{}", String::from_utf8_lossy(&bytes));
//!     }
//! }
//! client.delete(&sandbox.sandbox_id).await
//! # }
//! ```

mod client;
mod credentials;
mod endings;
mod envd;
mod error;
mod nodes;
mod process;
mod templates;
mod transport;
mod url;
mod volumes;

pub use api_types as types;
pub use client::{Client, Comparison, Filter};
pub use credentials::{Credentials, CredentialsFile};
pub use endings::EndedFilter;
pub use envd_proto::connect::{Code as EnvdCode, Error as EnvdError};
pub use error::{Error, Result};
pub use process::{Command, Event, Events, Process, TerminalSize};
pub use url::ServerUrl;
