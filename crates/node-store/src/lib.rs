//! The state of one AgentENV node: its database, its snapshots, and its connection to the repository.
//!
//! [`open`] returns the handles in the table below. Handles are cheap to clone, so each part of the node is given
//! only those that it needs.
//!
//! | Handle | Job |
//! |---|---|
//! | [`Records`], [`Logs`], [`Facts`], [`BuildRecords`], [`LocalReceipts`] | The tables of the node's database |
//! | [`Snapshots`] | The snapshots that can be used on this node |
//! | [`RepositoryClient`] | Connects to the repository, and checks that it is the right one |
//! | [`Transfers`] | Moves snapshots between this node and the repository |
//! | [`Names`] | Reads and writes the names of templates and snapshots |
//! | [`Compactor`] | Keeps stacks of layers short |
//! | [`Collector`] | Frees what is no longer used |
//!
//! SQLite runs on a thread of its own, so a slow disk delays only those who wait for the database.

mod builds;
mod compaction;
mod database;
mod error;
mod facts;
pub mod files;
mod gc;
mod home;
pub mod images;
mod logs;
mod names;
mod open;
mod peers;
mod receipts;
mod records;
mod repository;
mod scratch;
mod snapshots;
mod transfers;

pub use builds::BuildRecords;
pub use compaction::Compactor;
pub use database::{Epochs, Repaired};
pub use error::{Error, Result};
pub use facts::Facts;
pub use gc::{Collector, remove_export};
pub use home::Home;
pub use logs::{Logs, trace};
pub use names::Names;
pub use open::{Opened, Settings, open};
pub use peers::{Layer, NoPeers, PeerLocator};
pub use receipts::{LocalReceipts, Receipt};
pub use records::Records;
pub use repository::RepositoryClient;
pub use scratch::Scratch;
pub use snapshots::{Lease, Snapshot, Snapshots, StageWatch};
pub use transfers::Transfers;
