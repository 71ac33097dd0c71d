//! The filesystem service and the `/files` endpoint.
//!
//! All operations run with envd's own privileges. A call's user only decides where relative paths start, and
//! who owns new files and directories.

mod commit;
mod download;
mod entry;
mod metadata;
mod operations;
mod transfer;
mod tree;
mod upload;
mod watch;

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use envd_proto::filesystem as proto;

pub(crate) use self::commit::CommitLocks;
pub(crate) use self::watch::Watchers;
use crate::agent::Agent;
use crate::rpc::{streaming, unary};

pub(crate) fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route(proto::STAT, unary(operations::stat))
        .route(proto::MAKE_DIR, unary(operations::make_dir))
        .route(proto::MOVE, unary(operations::rename))
        .route(proto::LIST_DIR, unary(operations::list_dir))
        .route(proto::REMOVE, unary(operations::remove))
        .route(proto::WATCH_DIR, streaming(watch::stream))
        .route(proto::CREATE_WATCHER, unary(watch::create))
        .route(proto::GET_WATCHER_EVENTS, unary(watch::poll))
        .route(proto::REMOVE_WATCHER, unary(watch::remove))
        .route(proto::FILES, get(download::handle).post(upload::handle))
}
