//! What downloads and uploads share: authorisation, opening a file, and the format of errors.

use std::fs::{File, Metadata, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use axum::Json;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use envd_proto::filesystem::FilesQuery;

use super::entry::enotdir_as_not_found;
use crate::agent::Agent;
use crate::error::{Code, Context, Error, Result, invalid};
use crate::rpc;
use crate::sandbox::Sandbox;

/// Authorises a request by its access token, or else by a signature for `operation`.
pub(super) fn admit(
    agent: &Agent,
    request: &Parts,
    operation: &str,
) -> Result<(Arc<Sandbox>, FilesQuery)> {
    let sandbox = agent.control.sandbox()?;
    let Query(query) = Query::<FilesQuery>::try_from_uri(&request.uri).map_err(invalid)?;
    match sandbox.check_token(&request.headers) {
        Err(_) if query.signature.is_some() => sandbox.check_signature(&query, operation),
        checked => checked,
    }?;
    Ok((sandbox, query))
}

/// Opens a regular file. Anything else is refused, because a transfer to or from a FIFO or a device might never
/// finish.
pub(super) fn open(path: &Path, options: &mut OpenOptions) -> Result<(File, Metadata)> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let file = file.map_err(enotdir_as_not_found).at("open", path)?;
    let found = file.metadata().at("inspect", path)?;
    check_regular(path, &found).map(|()| (file, found))
}

pub(super) fn check_regular(path: &Path, found: &Metadata) -> Result<()> {
    if found.is_file() {
        Ok(())
    } else if found.is_dir() {
        Err(invalid(format!("{path:?} is a directory")))
    } else {
        Err(invalid(format!("{path:?} is not a regular file")))
    }
}

/// An error in the format of `/files`, where the JSON `code` field holds the HTTP status.
pub(super) struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Error { code, message } = self.0;
        let status = match code {
            // Avoid the usual status 429, which the SDKs would treat as a rate limit.
            Code::ResourceExhausted => StatusCode::INSUFFICIENT_STORAGE,
            code => rpc::status_of(code),
        };
        let body = serde_json::json!({ "code": status.as_u16(), "message": message });
        (status, Json(body)).into_response()
    }
}
