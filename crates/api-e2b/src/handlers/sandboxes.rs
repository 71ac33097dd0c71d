//! The routes that act on one sandbox.

use api_types::{
    Connect, Fork, ForkResult, NewSandbox, Pause, Refresh, Resume, Sandbox, SandboxDetail,
    SetRetention, SetTimeout,
};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use orchestrator::Error;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::convert::requests::{
    connect_for, new_sandbox, on_timeout, resume_for, retention, scope, timeout,
};
use crate::error::ApiError;
use crate::extract::{Body, Query, SandboxId, refuse_unsupported};
use crate::idempotency::IdempotencyKey;
use crate::route::{Route, Routing, route};
use crate::state::ApiState;

type Answer<T> = Result<(StatusCode, Json<T>), ApiError>;

pub(super) const CREATE: Route = route!(create, Access::Operator, Routing::Placed);

/// Starts a sandbox from a template or a snapshot.
#[utoipa::path(
    post, path = "/v2/sandboxes", operation_id = "createSandbox",
    params(IdempotencyKey), request_body = NewSandbox,
    responses(
        (status = 201, description = "The sandbox is running", body = Sandbox),
        (status = 404, description = "The template does not exist"),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
async fn create(
    State(api): ApiState,
    key: IdempotencyKey,
    Body(body): Body<NewSandbox>,
) -> Result<Response, ApiError> {
    let request = new_sandbox(body.clone(), &api.options)?;
    let shared = api.clone();
    let work = async move { Ok(shared.summary(&shared.node.create(request).await?)) };
    key.create(&api, ("create", &body), work).await.map_err(|mut error| {
        if error.body.code == 404 && body.template_id.starts_with("code-interpreter") {
            error.body.message += ": this server does not support the code interpreter";
        }
        error
    })
}

pub(super) const CREATE_V1: Route = route!(create_v1, Access::Operator, Routing::Placed);

/// Starts a sandbox, for older SDKs.
#[utoipa::path(
    post, path = "/sandboxes", operation_id = "createSandboxV1",
    params(IdempotencyKey), request_body = NewSandbox,
    responses(
        (status = 201, description = "The sandbox is running", body = Sandbox),
        (status = 404, description = "The template does not exist"),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
async fn create_v1(
    api: ApiState,
    key: IdempotencyKey,
    body: Body<NewSandbox>,
) -> Result<Response, ApiError> {
    create(api, key, body).await
}

pub(super) const GET: Route = route!(get, Access::Operator, Routing::BySandbox);

/// Describes a sandbox, running or paused.
#[utoipa::path(
    get, path = "/sandboxes/{id}", operation_id = "getSandbox",
    params(SandboxId),
    responses(
        (status = 200, description = "The sandbox", body = SandboxDetail),
    ),
)]
async fn get(State(api): ApiState, SandboxId(id): SandboxId) -> Answer<SandboxDetail> {
    Ok((StatusCode::OK, Json(api.detail(api.node.get(&id).await?))))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct KillQuery {
    /// Whether to leave the volumes that it is the writer of as they were before it.
    discard_writes: Option<bool>,
}

pub(super) const KILL: Route = route!(kill, Access::Operator, Routing::BySandbox);

/// Kills a running or paused sandbox permanently.
#[utoipa::path(
    delete, path = "/sandboxes/{id}", operation_id = "killSandbox",
    params(SandboxId, KillQuery),
    responses(
        (status = 204, description = "The sandbox has been killed"),
    ),
)]
async fn kill(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Query(query): Query<KillQuery>,
) -> Result<StatusCode, ApiError> {
    if query.discard_writes == Some(true) {
        api.node.kill_and_discard_writes(&id).await?;
    } else {
        api.node.kill(&id).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const CONNECT: Route = route!(connect, Access::Operator, Routing::BySandbox);

/// Resumes a paused sandbox, or extends the deadline of a running one.
#[utoipa::path(
    post, path = "/v2/sandboxes/{id}/connect", operation_id = "connectSandbox",
    params(SandboxId), request_body = Option<Connect>,
    responses(
        (status = 200, description = "The sandbox was already running", body = Sandbox),
        (status = 201, description = "The sandbox was resumed", body = Sandbox),
        (status = 409, description = "The sandbox's memory was saved while its guest agent was not responding"),
    ),
)]
async fn connect(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<Connect>,
) -> Answer<Sandbox> {
    let (sandbox, was) = api.node.connect(&id, connect_for(&body)?).await?;
    let status =
        if was == orchestrator::State::Running { StatusCode::OK } else { StatusCode::CREATED };
    Ok((status, Json(api.summary(&sandbox))))
}

pub(super) const CONNECT_V1: Route = route!(connect_v1, Access::Operator, Routing::BySandbox);

/// Resumes a sandbox or extends its deadline, for older SDKs.
#[utoipa::path(
    post, path = "/sandboxes/{id}/connect", operation_id = "connectSandboxV1",
    params(SandboxId), request_body = Option<Connect>,
    responses(
        (status = 200, description = "The sandbox was already running", body = Sandbox),
        (status = 201, description = "The sandbox was resumed", body = Sandbox),
        (status = 409, description = "The sandbox's memory was saved while its guest agent was not responding"),
    ),
)]
async fn connect_v1(api: ApiState, id: SandboxId, body: Body<Connect>) -> Answer<Sandbox> {
    connect(api, id, body).await
}

pub(super) const RESUME: Route = route!(resume, Access::Operator, Routing::BySandbox);

/// Resumes a paused sandbox.
#[utoipa::path(
    post, path = "/sandboxes/{id}/resume", operation_id = "resumeSandbox",
    params(SandboxId), request_body = Option<Resume>,
    responses(
        (status = 201, description = "The sandbox is running", body = Sandbox),
        (status = 409, description = "The sandbox was already running, or its memory was saved while its guest agent was not responding"),
    ),
)]
async fn resume(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<Resume>,
) -> Answer<Sandbox> {
    refuse_unsupported(&body.other)?;
    let mut how = resume_for(body.timeout, body.memory);
    how.on_timeout = body.auto_pause.map(on_timeout);
    Ok((StatusCode::CREATED, Json(api.summary(&api.node.resume(&id, how).await?))))
}

pub(super) const PAUSE: Route = route!(pause, Access::Operator, Routing::BySandbox);

/// Saves a running sandbox's state, and stops its VM.
#[utoipa::path(
    post, path = "/sandboxes/{id}/pause", operation_id = "pauseSandbox",
    params(SandboxId), request_body = Option<Pause>,
    responses(
        (status = 204, description = "The sandbox is paused, and its state is saved durably"),
        (status = 409, description = "The sandbox was already paused"),
    ),
)]
async fn pause(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<Pause>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    let mut how = orchestrator::Pause::default();
    how.scope = scope(body.memory);
    how.require_healthy = body.require_healthy_guest == Some(true);
    api.node.pause(&id, how).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const SET_TIMEOUT: Route = route!(set_timeout, Access::Operator, Routing::BySandbox);

/// Sets a running sandbox's deadline, which may be earlier or later than the current one.
#[utoipa::path(
    post, path = "/sandboxes/{id}/timeout", operation_id = "setTimeout",
    params(SandboxId), request_body = SetTimeout,
    responses(
        (status = 204, description = "The deadline is set"),
        (status = 409, description = "The sandbox is paused"),
    ),
)]
async fn set_timeout(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<SetTimeout>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.set_timeout(&id, timeout(Some(body.timeout))).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const REFRESH: Route = route!(refresh, Access::Operator, Routing::BySandbox);

/// Extends a running sandbox's deadline, and never shortens it.
#[utoipa::path(
    post, path = "/sandboxes/{id}/refreshes", operation_id = "refreshSandbox",
    params(SandboxId), request_body = Option<Refresh>,
    responses(
        (status = 204, description = "The deadline is at least `duration` seconds away"),
        (status = 409, description = "The sandbox is paused"),
    ),
)]
async fn refresh(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<Refresh>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.extend(&id, timeout(body.duration)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const SET_RETENTION: Route = route!(set_retention, Access::Operator, Routing::BySandbox);

/// Sets how long a sandbox is kept after it has been paused.
#[utoipa::path(
    put, path = "/sandboxes/{id}/paused-retention", operation_id = "setRetention",
    params(SandboxId), request_body = SetRetention,
    responses(
        (status = 204, description = "The retention time is set"),
    ),
)]
async fn set_retention(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<SetRetention>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.set_retention(&id, retention(body.paused_retention_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) const FORK: Route = route!(fork, Access::Operator, Routing::ByParent);

/// Starts copies of a sandbox from its current state.
#[utoipa::path(
    post, path = "/sandboxes/{id}/fork", operation_id = "forkSandbox",
    params(SandboxId, IdempotencyKey), request_body = Option<Fork>,
    responses(
        (status = 201, description = "For each copy, the new sandbox or the error that kept it from starting", body = [ForkResult]),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
async fn fork(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    key: IdempotencyKey,
    Body(body): Body<Fork>,
) -> Result<Response, ApiError> {
    refuse_unsupported(&body.other)?;
    let shared = api.clone();
    let parent = id.clone();
    let count = body.count;
    let timeout = timeout(body.timeout);
    let work = async move {
        let children = shared.node.fork(&parent, count.unwrap_or(1), timeout).await?;
        let result = |child: Result<_, Error>| match child {
            Ok(sandbox) => ForkResult::Sandbox(shared.summary(&sandbox)),
            Err(error) => ForkResult::Error(*ApiError::from(error).body),
        };
        Ok(children.into_iter().map(result).collect::<Vec<_>>())
    };
    key.create(&api, ("fork", id, body), work).await
}
