//! The lifecycle of the sandboxes on one AgentENV node: create, pause, snapshot and fork.
//!
//! All of it is made of two verbs. *Capture* turns a running VM into a snapshot, and *restore* turns
//! a snapshot into a running VM. A fork is one capture and many restores.
//!
//! The VMs and the [storage process](storaged) outlive the program that holds the [`Orchestrator`],
//! and the next one to open the same [`Home`] adopts them. It needs root.
//!
//! ```no_run
//! use std::{sync::Arc, time::Duration};
//! use orchestrator::{Config, Home, NewSandbox, Orchestrator};
//!
//! # async fn example(engine: Arc<dyn orchestrator::Engine>) -> Result<(), Box<dyn std::error::Error>> {
//! let home = Home::lock("/var/lib/aenv".as_ref())?;
//! let storage = storaged::Server::bind(&home.run_dir(), &home.store_dir())?;
//! std::thread::spawn(|| storage.serve());
//! let node = Orchestrator::open(home, engine, Config::default()).await?;
//!
//! let parent = node.create(NewSandbox::new("base")).await?;
//! for child in node.fork(&parent.id, 16, Duration::from_secs(300)).await? {
//!     println!("{}", child?.id);
//! }
//! # Ok(())
//! # }
//! ```

mod admission;
mod adoption;
mod base;
mod boot;
mod build;
mod capture;
mod cluster;
mod compact;
mod config;
mod database;
mod dial;
mod diff;
mod disk_space;
mod ending;
mod error;
mod fork_point;
mod greet;
mod handle;
mod history;
mod home;
mod idle;
mod instance;
mod lifecycle;
mod limits;
mod lineage;
mod link;
mod log;
mod metrics;
mod monitor;
mod names;
mod node;
mod once;
mod options;
mod orchestrator;
mod owner;
mod pool;
mod prefault;
mod prefetch;
mod pressure;
mod publish;
mod random;
mod recover;
mod remote;
mod room;
mod rounds;
mod sandbox;
mod slot;
mod standby;
mod store;
mod templates;
mod tidy;
mod turn;

pub use admission::Limit;
pub use adoption::Adopted;
pub use build::{
    Action, Base, Build, BuildEntry, BuildStatus, Dockerfile, Failure, NewBuild, Plan, Pull,
    Recipe, Shape, Step, Upload,
};
pub use cluster::{Drained, Load};
pub use config::{BuildConfig, Capacity, Config, PoolConfig};
pub use database::Repaired;
pub use dial::Connection;
pub use diff::{Change, ChangeKind, Comparison, Diff, serve_diff};
pub use ending::{Account, Ended, Reason};
pub use envd_client::Output;
pub use error::{Error, Result};
pub use guest_assets::Assets;
pub use home::Home;
pub use idle::InUse;
pub use image_oci::{Digest, Login, Reference};
pub use lifecycle::{Lifecycle, OnTimeout, Rest, Scope, State};
pub use lineage::{Relative, Role};
pub use link::Valve;
pub use log::{Level, LogEntry};
pub use monitor::Sample;
pub use options::{NewSandbox, Pause, Resume, Size};
pub use orchestrator::Orchestrator;
pub use sandbox::{Ingress, Sandbox};
pub use sandbox_net::Policy;
pub use snapshot_repo::{Bucket, Built, Garbage, Location, Name, Tag};
pub use storaged::PeerSettings;
pub use store::Stage;
pub use templates::Version;
pub use vmm::{Engine, Machine};
// What the crates `api-e2b` and `cluster` build on. It is not for other programs.
#[doc(hidden)]
pub use {
    cluster::{Child, Claim, Cluster, IfRunning, Layer, Need, Offer, Receipt, Standing},
    names::is_named,
    random::{born_on, is_id},
    snapshot_repo::{Committed, Provenance},
};
