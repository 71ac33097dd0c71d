//! AgentENV's storage process, which exports layer stacks to VMs, and its client.
//!
//! It is a separate process so that running VMs keep their disks and memory while the server restarts. It
//! knows nothing of sandboxes or snapshots, only of named exports and a [staging
//! folder](snapshot_repo::Staging) of files. It reads committed files on demand, through the node's cache.
//!
//! ```no_run
//! use storaged::{Client, Image, Server};
//!
//! # async fn example() -> Result<(), storaged::Error> {
//! let server = Server::bind("/srv/run".as_ref(), "/srv/layers".as_ref())?;
//! std::thread::spawn(|| server.serve());
//!
//! let client = Client::new("/srv/run".as_ref());
//! let empty = Image::new(1 << 30, Vec::new());
//! let path = client.export_disk("scratch", empty, "/srv/scratch".as_ref()).await?;
//! println!("start a VM on {}", path.display());
//! # Ok(())
//! # }
//! ```

mod client;
mod devices;
mod disk_export;
mod error;
mod exports;
mod files;
mod holder;
mod layout;
mod memories;
#[cfg_attr(not(feature = "peers"), path = "no_peers.rs")]
mod peers;
mod protocol;
mod registry;
mod room;
mod saved;
mod server;
mod stacks;
mod staged;
mod touched;

pub use client::Client;
pub use devices::IO_STALL;
pub use error::Error;
pub use holder::serve_as_holder;
pub use protocol::{FailureKind, Fault, Image, PeerSettings, Remote, Stalls, Status};
pub use server::{Server, holder_errands};

/// Identifies the file of the program that this process runs. An upgrade changes it.
pub fn program_id() -> Option<String> {
    use std::os::unix::fs::MetadataExt;
    let file = std::fs::metadata("/proc/self/exe").ok()?;
    Some(format!("{}:{}:{}.{}", file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}
