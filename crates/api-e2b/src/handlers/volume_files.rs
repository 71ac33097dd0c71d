//! The routes for the files in a volume. The SDKs call them with the volume's token, and without the API key.

use std::io;
use std::sync::Arc;

use api_types::{EXPECTED_LENGTH_HEADER, EntryUpdate, VolumeEntry};
use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use envd_proto::volume::{Attributes, Creation, Operation};
use futures_util::TryStreamExt;
use orchestrator::Download;
use serde::Deserialize;
use subtle::ConstantTimeEq;
use utoipa::IntoParams;

use super::volumes::VolumePath;
use crate::auth::{Access, authenticate, volume_token};
use crate::convert::volumes::{PERMISSIONS, entry};
use crate::error::ApiError;
use crate::extract::{Body, Path, Query};
use crate::route::{Route, Routing, route};
use crate::state::{Api, ApiState};

/// The user and group that own a new file or folder by default, as with E2B. Its default mode lets anyone write to it.
const DEFAULT_OWNER: u32 = 9090;
/// The user and group that own an archive's files by default. In `base`, that is the account `user`.
const DEFAULT_ARCHIVE_OWNER: u32 = 1000;
const MAX_DEPTH: usize = 10;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PathQuery {
    /// A path in the volume.
    path: String,
}

/// The path that a request is about, in a volume that its caller may use.
struct Target {
    volume: String,
    path: String,
}

impl FromRequestParts<Arc<Api>> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, ApiError> {
        let Path(VolumePath { mut volume }) = Path::from_request_parts(parts, api).await?;
        let api_key = &api.options.api_key;
        let given = parts.headers.get(AUTHORIZATION).map(|it| it.as_bytes()).unwrap_or_default();
        let is_token_of = |id: &str| {
            bool::from(given.ct_eq(format!("Bearer {}", volume_token(api_key, id)).as_bytes()))
        };
        if !is_token_of(&volume) && authenticate(&parts.headers, api_key).is_err() {
            // A token is for an id, but an SDK that connects by name goes on using that name.
            let found = api.node.volume(&volume).await.ok().filter(|it| is_token_of(&it.id));
            let refusal = "send this volume's token as `Authorization: Bearer`, or the API key";
            volume = found.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, refusal))?.id;
        }
        let Query(PathQuery { path }) = Query::from_request_parts(parts, api).await?;
        Ok(Self { volume, path })
    }
}

impl Target {
    async fn change(
        &self,
        api: &Api,
        operation: Operation,
        content: axum::body::Body,
    ) -> Result<Json<VolumeEntry>, ApiError> {
        let content = content.into_data_stream().map_err(io::Error::other);
        Ok(Json(entry(api.node.change_volume(&self.volume, &self.path, operation, content).await?)))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct CreationQuery {
    /// The owner's user id. The default is 9090.
    uid: Option<u32>,
    /// The owner's group id. The default is 9090.
    gid: Option<u32>,
    /// The permission bits, in decimal. By default anyone may read and write.
    mode: Option<u32>,
    /// Whether to create missing parents, to overwrite a file, and to accept a folder that exists.
    force: Option<bool>,
}

impl CreationQuery {
    fn with_default_mode(self, mode: u32) -> Result<Creation, ApiError> {
        let [uid, gid] = [self.uid, self.gid].map(|id| id.or(Some(DEFAULT_OWNER)));
        let attributes = attributes(uid, gid, self.mode.or(Some(mode)))?;
        Ok(Creation { attributes, force: self.force.unwrap_or_default() })
    }
}

fn attributes(
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
) -> Result<Attributes, ApiError> {
    if mode > Some(PERMISSIONS) {
        return Err(ApiError::bad_request(format!(
            "mode must be at most {PERMISSIONS}, which is 7777 in octal"
        )));
    }
    if [uid, gid].contains(&Some(u32::MAX)) {
        return Err(ApiError::bad_request(format!("uid and gid must be less than {}", u32::MAX)));
    }
    Ok(Attributes { uid, gid, mode })
}

pub(super) const DESCRIBE: Route = route!(describe, Access::VolumeToken, Routing::ByVolume);

/// Describes what is at a path in a volume.
#[utoipa::path(
    get, path = "/volumecontent/{volume}/path", operation_id = "getVolumeEntry", params(VolumePath, PathQuery),
    responses(
        (status = 200, description = "What is at the path", body = VolumeEntry),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
    ),
)]
async fn describe(State(api): ApiState, target: Target) -> Result<Json<VolumeEntry>, ApiError> {
    Ok(Json(entry(api.node.describe_in_volume(&target.volume, &target.path).await?)))
}

pub(super) const UPDATE: Route = route!(update, Access::VolumeToken, Routing::ByVolume);

/// Changes the owner or the permissions of what is at a path in a volume.
#[utoipa::path(
    patch, path = "/volumecontent/{volume}/path", operation_id = "updateVolumeEntry", params(VolumePath, PathQuery), request_body = EntryUpdate,
    responses(
        (status = 200, description = "It is changed", body = VolumeEntry),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
        (status = 409, description = "A sandbox uses the volume"),
    ),
)]
async fn update(
    State(api): ApiState,
    target: Target,
    Body(new): Body<EntryUpdate>,
) -> Result<Json<VolumeEntry>, ApiError> {
    let operation = Operation::Update(attributes(new.uid, new.gid, new.mode)?);
    target.change(&api, operation, ().into()).await
}

pub(super) const REMOVE: Route = route!(remove, Access::VolumeToken, Routing::ByVolume);

/// Removes a file, or a folder with all that is in it, from a volume.
#[utoipa::path(
    delete, path = "/volumecontent/{volume}/path", operation_id = "removeVolumeEntry", params(VolumePath, PathQuery),
    responses(
        (status = 204, description = "It is removed"),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
        (status = 409, description = "A sandbox uses the volume"),
    ),
)]
async fn remove(State(api): ApiState, target: Target) -> Result<StatusCode, ApiError> {
    target.change(&api, Operation::Remove, ().into()).await.map(|_| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct DepthQuery {
    /// How many levels to list, from 1 to 10. The default is 1.
    depth: Option<usize>,
}

pub(super) const LIST: Route = route!(list, Access::VolumeToken, Routing::ByVolume);

/// Lists a folder in a volume, with each folder before its own entries.
#[utoipa::path(
    get, path = "/volumecontent/{volume}/dir", operation_id = "listVolumeFolder", params(VolumePath, PathQuery, DepthQuery),
    responses(
        (status = 200, description = "Up to 100,000 entries", body = [VolumeEntry]),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
    ),
)]
async fn list(
    State(api): ApiState,
    target: Target,
    Query(DepthQuery { depth }): Query<DepthQuery>,
) -> Result<Json<Vec<VolumeEntry>>, ApiError> {
    let depth = depth.unwrap_or(1);
    if !(1..=MAX_DEPTH).contains(&depth) {
        return Err(ApiError::bad_request(format!(
            "depth must be from 1 to {MAX_DEPTH}, not {depth}"
        )));
    }
    let entries = api.node.list_in_volume(&target.volume, &target.path, depth).await?;
    Ok(Json(entries.into_iter().map(entry).collect()))
}

pub(super) const MAKE_FOLDER: Route = route!(make_folder, Access::VolumeToken, Routing::ByVolume);

/// Creates a folder in a volume.
#[utoipa::path(
    post, path = "/volumecontent/{volume}/dir", operation_id = "makeVolumeFolder", params(VolumePath, PathQuery, CreationQuery),
    responses(
        (status = 201, description = "The folder exists", body = VolumeEntry),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
        (status = 409, description = "The path exists, or a sandbox uses the volume"),
    ),
)]
async fn make_folder(
    State(api): ApiState,
    target: Target,
    Query(how): Query<CreationQuery>,
) -> Result<(StatusCode, Json<VolumeEntry>), ApiError> {
    let operation = Operation::MakeFolder(how.with_default_mode(0o777)?);
    Ok((StatusCode::CREATED, target.change(&api, operation, ().into()).await?))
}

pub(super) const READ: Route = route!(read, Access::VolumeToken, Routing::ByVolume);

/// Reads a file in a volume.
#[utoipa::path(
    get, path = "/volumecontent/{volume}/file", operation_id = "readVolumeFile", params(VolumePath, PathQuery),
    responses(
        (status = 200, description = "The file's bytes", content_type = "application/octet-stream", body = String),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
    ),
)]
async fn read(State(api): ApiState, target: Target) -> Result<Response, ApiError> {
    let file = api.node.read_from_volume(&target.volume, &target.path).await?;
    Ok(respond_with(file, "application/octet-stream", "content-length"))
}

pub(super) const WRITE: Route = route!(write, Access::VolumeToken, Routing::ByVolume);

/// Writes a file in a volume. The volume gets all of it or nothing.
#[utoipa::path(
    put, path = "/volumecontent/{volume}/file", operation_id = "writeVolumeFile", params(VolumePath, PathQuery, CreationQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses(
        (status = 201, description = "The file is in the repository", body = VolumeEntry),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
        (status = 409, description = "The path exists, or a sandbox uses the volume"),
        (status = 507, description = "The volume or the host's disk is full"),
    ),
)]
async fn write(
    State(api): ApiState,
    target: Target,
    Query(how): Query<CreationQuery>,
    content: axum::body::Body,
) -> Result<(StatusCode, Json<VolumeEntry>), ApiError> {
    let operation = Operation::Write(how.with_default_mode(0o666)?);
    Ok((StatusCode::CREATED, target.change(&api, operation, content).await?))
}

pub(super) const PACK: Route = route!(pack, Access::VolumeToken, Routing::ByVolume);

/// Reads a file or a folder in a volume as a tar archive, whose first entry is the path itself.
#[utoipa::path(
    get, path = "/volumecontent/{volume}/archive", operation_id = "packVolumeFiles", params(VolumePath, PathQuery),
    responses(
        (status = 200, description = "The archive", content_type = "application/x-tar", body = String,
            headers(("X-Expected-Length" = u64, description = "About how many bytes the archive has"))),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
    ),
)]
async fn pack(State(api): ApiState, target: Target) -> Result<Response, ApiError> {
    let archive = api.node.pack_from_volume(&target.volume, &target.path).await?;
    Ok(respond_with(archive, "application/x-tar", EXPECTED_LENGTH_HEADER))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OwnerQuery {
    /// The user id of the files' owner. The default is 1000.
    uid: Option<u32>,
    /// The group id of the files' owner. The default is 1000.
    gid: Option<u32>,
}

pub(super) const UNPACK: Route = route!(unpack, Access::VolumeToken, Routing::ByVolume);

/// Unpacks a tar archive into a folder of a volume, which is created if it is missing. The volume gets all of it or nothing.
#[utoipa::path(
    put, path = "/volumecontent/{volume}/archive", operation_id = "unpackVolumeFiles", params(VolumePath, PathQuery, OwnerQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "The files are in the repository", body = VolumeEntry),
        (status = 401, description = "Neither the volume's token nor the API key was sent"),
        (status = 409, description = "A sandbox uses the volume"),
        (status = 507, description = "The volume or the host's disk is full"),
    ),
)]
async fn unpack(
    State(api): ApiState,
    target: Target,
    Query(owner): Query<OwnerQuery>,
    archive: axum::body::Body,
) -> Result<Json<VolumeEntry>, ApiError> {
    let [uid, gid] = [owner.uid, owner.gid].map(|id| id.or(Some(DEFAULT_ARCHIVE_OWNER)));
    target.change(&api, Operation::Unpack(attributes(uid, gid, None)?), archive).await
}

fn respond_with(
    download: Download,
    content_type: &'static str,
    length_header: &'static str,
) -> Response {
    let length = download.expected_length.map(|length| [(length_header, length.to_string())]);
    let body = axum::body::Body::from_stream(download.chunks);
    ([(CONTENT_TYPE, content_type)], length, body).into_response()
}
