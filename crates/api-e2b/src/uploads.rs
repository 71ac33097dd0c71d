//! The routes by which a build's files and an image's blobs arrive.
//!
//! The SDKs send files without the key, so they are given a URL that is signed with it.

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
use ring::hmac;
use serde::Deserialize;
use subtle::ConstantTimeEq;
use utoipa::IntoParams;

use crate::error::ApiError;
use crate::extract::{Path, Query, parse};
use crate::{Api, Shared};

const VALID_FOR_SECONDS: i64 = 3600;

pub(crate) fn files_key(hash: &str) -> Result<Digest, ApiError> {
    format!("sha256:{hash}")
        .parse()
        .map_err(|_| ApiError::bad_request("a hash of files is 64 hex digits"))
}

fn signature(api: &Api, key: Digest, expires: i64) -> String {
    let secret = hmac::Key::new(hmac::HMAC_SHA256, api.options.api_key.as_bytes());
    hex::encode(hmac::sign(&secret, format!("upload {key} until {expires}").as_bytes()))
}

/// Says whether the server has a build's files, and where to send them.
#[utoipa::path(
    get, path = "/templates/{name}/files/{hash}", operation_id = "getFileUpload",
    params(
        ("name" = String, Path, description = "The template. All share their uploads."),
        ("hash" = String, Path, description = "64 hex digits that change whenever the files do."),
    ),
    responses((status = 201, description = "Whether they are there", body = FileUpload)),
)]
pub(crate) async fn link(
    State(api): Shared,
    Path((_, hash)): Path<(String, String)>,
    request: Parts,
) -> Result<(StatusCode, Json<FileUpload>), ApiError> {
    let (key, expires) = (files_key(&hash)?, Timestamp::now().as_second() + VALID_FOR_SECONDS);
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure = request.extensions.get() == Some(&Scheme::HTTPS)
        || header("x-forwarded-proto") == Some("https");
    let host = request.uri.authority().map(|it| it.as_str()).or(header(HOST.as_str()));
    let host = host.ok_or_else(|| ApiError::bad_request("the request has no Host"))?;
    let (scheme, signature) =
        (if is_secure { "https" } else { "http" }, signature(&api, key, expires));

    let mut body = FileUpload::default();
    body.present = api.node.has_upload(Upload::Files(key));
    body.url =
        format!("{scheme}://{host}/uploads/{}?expires={expires}&signature={signature}", key.hex());
    Ok((StatusCode::CREATED, Json(body)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(crate) struct Signed {
    /// As the server gave it.
    expires: i64,
    /// As the server gave it.
    signature: String,
}

/// Takes a build's files, as a tar archive that may be compressed.
#[utoipa::path(
    put, path = "/uploads/{hash}", operation_id = "uploadFiles",
    params(("hash" = String, Path, description = "As the server gave it."), Signed),
    request_body(content = String, content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "They are kept for an hour"),
        (status = 401, description = "The signature is wrong, or has expired"),
    ),
)]
pub(crate) async fn files(
    State(api): Shared,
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

/// Takes a manifest, a configuration or a layer of an image that is in no registry.
#[utoipa::path(
    put, path = "/images/blobs/{digest}", operation_id = "uploadBlob",
    params(("digest" = String, Path, description = "`sha256:` and 64 hex digits.")),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 200, description = "It is kept for an hour")),
)]
pub(crate) async fn blob(
    State(api): Shared,
    Path(digest): Path<String>,
    body: Body,
) -> Result<(), ApiError> {
    receive(&api, Upload::Blob(parse(&digest)?), body).await
}

async fn receive(api: &Api, upload: Upload, body: Body) -> Result<(), ApiError> {
    Ok(api.node.upload(upload, body.into_data_stream().map_err(io::Error::other)).await?)
}
