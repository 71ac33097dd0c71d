//! The table of routes, from which come both the router and the OpenAPI document.

use std::sync::Arc;

use axum::http::{Method, StatusCode, Uri};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::ApiError;
use crate::{
    Api, builds, cleanup, endings, images, list, logs, network, node, nodes, openapi, sandboxes,
    snapshots, state, templates, uploads, usage,
};

/// Those that need the API key.
pub(crate) fn keyed() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(sandboxes::create, list::page))
        .routes(routes!(sandboxes::create_v1, list::running))
        .routes(routes!(sandboxes::get, sandboxes::kill))
        .routes(routes!(sandboxes::connect))
        .routes(routes!(sandboxes::connect_v1))
        .routes(routes!(sandboxes::resume))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::set_timeout))
        .routes(routes!(sandboxes::refresh))
        .routes(routes!(sandboxes::set_retention))
        .routes(routes!(sandboxes::fork))
        .routes(routes!(endings::list))
        .routes(routes!(endings::get, endings::forget))
        .routes(routes!(endings::restore))
        .routes(routes!(cleanup::sandboxes))
        .routes(routes!(cleanup::snapshots))
        .routes(routes!(network::replace))
        .routes(routes!(usage::series))
        .routes(routes!(usage::latest))
        .routes(routes!(logs::entries))
        .routes(routes!(logs::lines))
        .routes(routes!(snapshots::create))
        .routes(routes!(snapshots::list))
        .routes(routes!(snapshots::delete))
        .routes(routes!(state::roll_back))
        .routes(routes!(state::lineage))
        .routes(routes!(state::diff))
        .routes(routes!(state::collect))
        .routes(routes!(node::describe))
        .routes(routes!(nodes::list))
        .routes(routes!(nodes::drain, nodes::undrain))
        .routes(routes!(nodes::adopt))
        .routes(routes!(builds::request))
        .routes(routes!(builds::start))
        .routes(routes!(builds::status))
        .routes(routes!(builds::list))
        .routes(routes!(templates::page))
        .routes(routes!(templates::all))
        .routes(routes!(templates::get))
        .routes(routes!(templates::alias))
        .routes(routes!(templates::tags))
        .routes(routes!(templates::assign_tags, templates::remove_tags))
        .routes(routes!(uploads::link))
        .routes(routes!(uploads::blob))
        .routes(routes!(images::pull))
        .routes(routes!(images::missing_layers))
        .routes(routes!(images::push))
}

/// Those for probes, scrapers and uploads, which should not have to hold the key to every sandbox.
pub(crate) fn open() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new()
        .routes(routes!(node::health))
        .routes(routes!(node::metrics))
        .routes(routes!(openapi::serve))
        .routes(routes!(uploads::files))
}

/// SDKs take a 404 to mean that one volume or template is missing, so a whole feature is a 501.
pub(crate) async fn unknown(method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let feature = match resource(path) {
        Some("volumes" | "volumecontent") => "volumes",
        Some("secrets") => "secrets",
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
