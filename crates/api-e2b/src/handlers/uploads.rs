//! The routes for uploading a build's files and an image's blobs.
//!
//! The SDKs upload files without the API key. So the server gives them a URL that it has signed with that key.

use std::io;

use api_types::FileUpload;
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::http::uri::Scheme;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use orchestrator::{Digest, Upload};
use serde::Deserialize;
use subtle::ConstantTimeEq;
use utoipa::IntoParams;

use crate::auth::{Access, sign};
use crate::convert::recipe::files_key;
use crate::error::ApiError;
use crate::extract::{Path, Query, parse};
use crate::route::{Route, Routing, route};
use crate::state::{Api, ApiState};

const VALID_FOR_SECONDS: i64 = 3600;

fn signature(api: &Api, key: Digest, expires: i64) -> String {
    sign(&api.options.api_key, &format!("upload {key} until {expires}"))
}

pub(super) const LINK: Route = route!(link, Access::Operator, Routing::ToUploadLink);

/// Reports whether the server already has a build's files, and returns a URL for uploading them.
#[utoipa::path(
    get, path = "/templates/{name}/files/{hash}", operation_id = "getFileUpload",
    params(
        ("name" = String, Path, description = "The template's name. Uploads are shared among all templates."),
        ("hash" = String, Path, description = "A hash of the files, as 64 hex digits. It must change whenever the files do."),
    ),
    responses((status = 201, description = "Whether the files are present, and the upload URL", body = FileUpload)),
)]
async fn link(
    State(api): ApiState,
    Path((_, hash)): Path<(String, String)>,
    request: Parts,
) -> Result<(StatusCode, Json<FileUpload>), ApiError> {
    let key = files_key(&hash)?;
    let expires = Timestamp::now().as_second() + VALID_FOR_SECONDS;
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure = request.extensions.get() == Some(&Scheme::HTTPS)
        || header("x-forwarded-proto") == Some("https");
    let host = request.uri.authority().map(|it| it.as_str()).or(header(HOST.as_str()));
    let host = host.ok_or_else(|| ApiError::bad_request("the request has no Host"))?;
    let scheme = if is_secure { "https" } else { "http" };
    let signature = signature(&api, key, expires);

    let mut body = FileUpload::default();
    body.present = api.node.has_upload(Upload::Files(key));
    body.url =
        format!("{scheme}://{host}/uploads/{}?expires={expires}&signature={signature}", key.hex());
    Ok((StatusCode::CREATED, Json(body)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Signed {
    /// The expiry time, as given in the URL from `getFileUpload`.
    expires: i64,
    /// The signature, as given in the URL from `getFileUpload`.
    signature: String,
}

pub(super) const FILES: Route = route!(files, Access::SignedUrl, Routing::ByUploadUrl);

/// Uploads a build's files, as a tar archive that is plain, or compressed with gzip or zstd.
#[utoipa::path(
    put, path = "/uploads/{hash}", operation_id = "uploadFiles",
    params(("hash" = String, Path, description = "The hash of the files, as given in the URL from `getFileUpload`."), Signed),
    request_body(content = String, content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "The files are stored, and are kept for an hour"),
        (status = 401, description = "The signature is wrong, or has expired"),
    ),
)]
async fn files(
    State(api): ApiState,
    Path(hash): Path<String>,
    Query(signed): Query<Signed>,
    body: Body,
) -> Result<(), ApiError> {
    let key = files_key(&hash)?;
    let is_right = bool::from(
        signature(&api, key, signed.expires).as_bytes().ct_eq(signed.signature.as_bytes()),
    );
    if !is_right || signed.expires < Timestamp::now().as_second() {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "the upload's signature is wrong, or has expired",
        ));
    }
    receive(&api, Upload::Files(key), body).await
}

pub(super) const BLOB: Route = route!(blob, Access::Operator, Routing::ToImageBlobs);

/// Uploads a manifest, a configuration or a layer of an image that is not in a registry.
#[utoipa::path(
    put, path = "/images/blobs/{digest}", operation_id = "uploadBlob",
    params(("digest" = String, Path, description = "The blob's digest: `sha256:` followed by 64 hex digits.")),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "The blob is stored, and is kept for an hour")),
)]
async fn blob(
    State(api): ApiState,
    Path(digest): Path<String>,
    body: Body,
) -> Result<(), ApiError> {
    receive(&api, Upload::Blob(parse(&digest)?), body).await
}

async fn receive(api: &Api, upload: Upload, body: Body) -> Result<(), ApiError> {
    Ok(api.node.upload(upload, body.into_data_stream().map_err(io::Error::other)).await?)
}
