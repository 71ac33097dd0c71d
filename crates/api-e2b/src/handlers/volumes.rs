//! The routes for volumes themselves. Those for their files are in `volume_files`.

use api_types::{NewMount, NewVolume, Volume, VolumeUpdate};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::{Access, volume_token};
use crate::convert::volumes as convert;
use crate::error::ApiError;
use crate::extract::{Body, Path, SandboxId};
use crate::route::{Route, Routing, route};
use crate::state::{Api, ApiState};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct VolumePath {
    /// The volume's id. With the API key, its name works too.
    pub(super) volume: String,
}

pub(super) const CREATE: Route = route!(create, Access::Operator, Routing::AnyNode);

/// Creates a volume: an empty one, a clone, or one with an image's files.
#[utoipa::path(
    post, path = "/volumes", operation_id = "createVolume", request_body = NewVolume,
    responses(
        (status = 201, description = "The volume is in the repository", body = Volume),
        (status = 400, description = "The request is malformed, or the name is in use"),
        (status = 404, description = "What the volume is to start from does not exist"),
    ),
)]
async fn create(
    State(api): ApiState,
    Body(body): Body<NewVolume>,
) -> Result<(StatusCode, Json<Volume>), ApiError> {
    let volume = api.node.create_volume(convert::new_volume(body)?).await?;
    Ok((StatusCode::CREATED, with_token(&api, volume)))
}

pub(super) const LIST: Route = route!(list, Access::Operator, Routing::AnyNode);

/// Lists all volumes, in the order of their names.
#[utoipa::path(
    get, path = "/volumes", operation_id = "listVolumes",
    responses((status = 200, description = "The volumes, without their tokens", body = [Volume])),
)]
async fn list(State(api): ApiState) -> Result<Json<Vec<Volume>>, ApiError> {
    Ok(Json(api.node.volumes().await?.into_iter().map(convert::volume).collect()))
}

pub(super) const GET: Route = route!(get, Access::Operator, Routing::AnyNode);

/// Describes a volume.
#[utoipa::path(
    get, path = "/volumes/{volume}", operation_id = "getVolume", params(VolumePath),
    responses((status = 200, description = "The volume", body = Volume)),
)]
async fn get(
    State(api): ApiState,
    Path(VolumePath { volume }): Path<VolumePath>,
) -> Result<Json<Volume>, ApiError> {
    Ok(with_token(&api, api.node.volume(&volume).await?))
}

pub(super) const UPDATE: Route = route!(update, Access::Operator, Routing::AnyNode);

/// Says whether every later mount of a volume is read-only.
#[utoipa::path(
    patch, path = "/volumes/{volume}", operation_id = "updateVolume", params(VolumePath), request_body = VolumeUpdate,
    responses(
        (status = 200, description = "The volume is changed", body = Volume),
        (status = 409, description = "The volume has a writer"),
    ),
)]
async fn update(
    State(api): ApiState,
    Path(VolumePath { volume }): Path<VolumePath>,
    Body(body): Body<VolumeUpdate>,
) -> Result<Json<Volume>, ApiError> {
    Ok(with_token(&api, api.node.set_volume_read_only(&volume, body.read_only).await?))
}

pub(super) const DELETE: Route = route!(delete, Access::Operator, Routing::AnyNode);

/// Deletes a volume. Its clones, and the copies that sandboxes and snapshots have, are not affected.
#[utoipa::path(
    delete, path = "/volumes/{volume}", operation_id = "deleteVolume", params(VolumePath),
    responses(
        (status = 204, description = "The volume is deleted"),
        (status = 409, description = "A sandbox is its writer, or has it mounted read-only"),
    ),
)]
async fn delete(
    State(api): ApiState,
    Path(VolumePath { volume }): Path<VolumePath>,
) -> Result<StatusCode, ApiError> {
    api.node.delete_volume(&volume).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const ATTACH: Route = route!(attach, Access::Operator, Routing::BySandbox);

/// Mounts a volume read-only in a running sandbox.
#[utoipa::path(
    post, path = "/sandboxes/{id}/volumes", operation_id = "attachVolume", params(SandboxId), request_body = NewMount,
    responses(
        (status = 204, description = "The volume is mounted"),
        (status = 409, description = "The sandbox is paused, or the volume has a writer"),
    ),
)]
async fn attach(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<NewMount>,
) -> Result<StatusCode, ApiError> {
    api.node.attach_volume(&id, convert::new_mount(body)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn with_token(api: &Api, volume: orchestrator::Volume) -> Json<Volume> {
    let mut body = convert::volume(volume);
    body.token = Some(volume_token(&api.options.api_key, &body.volume_id));
    Json(body)
}
