//! Read OCI images from registries, layouts and archives, and write them to registries.
//!
//! Configurations, downloaded layers and manifests that are named by digest are checked against their digests.
//! This crate never extracts a layer's files. A guest does that, so that an untrusted archive is not unpacked
//! on the host.
//!
//! ```no_run
//! use image_oci::{Client, Reference, Settings};
//!
//! # async fn example() -> Result<(), image_oci::Error> {
//! let (client, reference) = (Client::new(Settings::default()), "python:3.12".parse::<Reference>()?);
//! for layer in client.image(&reference).await?.layers {
//!     client.download(&reference, &layer, layer.digest.hex().as_ref()).await?;
//! }
//! # Ok(())
//! # }
//! ```

mod compression;
mod digest;
mod error;
mod image;
mod local;
mod login;
mod reference;
mod registry;
mod spec;

pub use compression::decompress;
pub use digest::{Digest, Hashing};
pub use error::{Error, Result};
pub use image::{Config, Image, Layer};
pub use local::Local;
pub use login::Login;
pub use reference::Reference;
pub use registry::{Client, Settings};
