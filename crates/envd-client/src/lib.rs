//! The host's client for envd's control and process calls.
//!
//! A guest may be hostile, so the size of everything that envd sends is limited before it is used. No call has
//! a timeout: callers must set their own deadlines. Do not reuse a [`Client`] after a call was cancelled
//! half-way, or failed with any error other than [`Error::Refused`]: its connection may be lost.
//!
//! ```no_run
//! # async fn example(entropy: Vec<u8>) -> Result<(), Box<dyn std::error::Error>> {
//! use envd_proto::control::Init;
//! use envd_proto::net::{ENVD_PORT, GUEST_ADDRESS};
//!
//! let stream = tokio::net::TcpStream::connect((GUEST_ADDRESS, ENVD_PORT)).await?;
//! let mut envd = envd_client::Client::over(stream).await?;
//! envd.init("key", &Init::new("box1".into(), "base".into(), "token".into(), entropy)).await?;
//! let output = envd.run("token", None, "echo $E2B_SANDBOX_ID").await?;
//! assert_eq!(output.stdout, b"box1\n");
//! # Ok(())
//! # }
//! ```

mod build;
mod client;
mod error;
mod run;
mod tunnel;
mod volume;

pub use client::Client;
pub use error::Error;
pub use run::{Output, Progress, Running};
pub use tunnel::tunnel;
pub use volume::VolumeAnswer;
