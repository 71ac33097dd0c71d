//! The handlers, and the table of all routes. The module `route` says how to add one.

mod builds;
mod cleanup;
mod endings;
mod images;
mod list;
mod logs;
mod network;
mod node;
mod nodes;
mod sandboxes;
mod secrets;
mod snapshots;
mod stored_state;
mod templates;
mod uploads;
mod usage;
mod volume_files;
mod volumes;

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use utoipa_axum::router::OpenApiRouter;

use crate::auth::Access;
use crate::error::ApiError;
use crate::route::Route;
use crate::state::Api;

pub(crate) const ROUTES: &[Route] = &[
    sandboxes::CREATE,
    sandboxes::CREATE_V1,
    sandboxes::GET,
    sandboxes::KILL,
    sandboxes::CONNECT,
    sandboxes::CONNECT_V1,
    sandboxes::RESUME,
    sandboxes::PAUSE,
    sandboxes::SET_TIMEOUT,
    sandboxes::REFRESH,
    sandboxes::SET_RETENTION,
    sandboxes::FORK,
    list::PAGE,
    list::RUNNING,
    network::REPLACE,
    secrets::CREATE,
    secrets::LIST,
    secrets::GET,
    secrets::UPDATE,
    secrets::DELETE,
    volumes::CREATE,
    volumes::LIST,
    volumes::GET,
    volumes::UPDATE,
    volumes::DELETE,
    volumes::ATTACH,
    volume_files::DESCRIBE,
    volume_files::UPDATE,
    volume_files::REMOVE,
    volume_files::LIST,
    volume_files::MAKE_FOLDER,
    volume_files::READ,
    volume_files::WRITE,
    volume_files::PACK,
    volume_files::UNPACK,
    usage::SERIES,
    usage::LATEST,
    logs::ENTRIES,
    logs::LINES,
    endings::LIST,
    endings::GET,
    endings::FORGET,
    endings::RESTORE,
    cleanup::SANDBOXES,
    cleanup::SNAPSHOTS,
    snapshots::CREATE,
    snapshots::LIST,
    snapshots::DELETE,
    stored_state::ROLL_BACK,
    stored_state::LINEAGE,
    stored_state::DIFF,
    stored_state::COLLECT,
    builds::REQUEST,
    builds::START,
    builds::STATUS,
    builds::LIST,
    templates::PAGE,
    templates::ALL,
    templates::GET,
    templates::ALIAS,
    templates::TAGS,
    templates::ASSIGN_TAGS,
    templates::REMOVE_TAGS,
    uploads::LINK,
    uploads::FILES,
    uploads::BLOB,
    images::PULL,
    images::MISSING_LAYERS,
    images::PUSH,
    node::DESCRIBE,
    node::HEALTH,
    node::METRICS,
    node::OPENAPI,
    nodes::LIST,
    nodes::DRAIN,
    nodes::ADOPT,
    nodes::UNDRAIN,
];

/// Returns a router with only the routes whose access rule passes `is_wanted`.
pub(crate) fn router(is_wanted: impl Fn(Access) -> bool) -> OpenApiRouter<Arc<Api>> {
    let wanted = ROUTES.iter().filter(|route| is_wanted(route.access));
    wanted.fold(OpenApiRouter::new(), |router, route| router.routes((route.handler)()))
}

/// Responds to a request that matches no route. The routes of an E2B feature that this server lacks get a
/// 501, because SDKs take a 404 to mean that one particular team or template does not exist.
pub(crate) async fn unknown_route(method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let feature = match resource(path) {
        Some("default-templates") => "default templates",
        Some("teams") => "teams",
        _ => {
            let message = format!("this server has no route {method} {path}");
            return ApiError::new(StatusCode::NOT_FOUND, message);
        }
    };
    ApiError::new(StatusCode::NOT_IMPLEMENTED, format!("this server does not support {feature}"))
}

pub(crate) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let hint = match (&method, resource(path)) {
        (&Method::PATCH, Some("templates")) => {
            ": every client sees a template, so none is published"
        }
        _ => "",
    };
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{path} does not take {method}{hint}"))
}

fn resource(path: &str) -> Option<&str> {
    path.split('/').find(|part| !matches!(*part, "" | "v2" | "v3"))
}
