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

use crate::Shared;
use crate::error::ApiError;
use crate::extract::{Body, SandboxId, refuse_unsupported};
use crate::idempotency::IdempotencyKey;
use crate::interpret::{
    connect_for, new_sandbox, on_timeout, resume_for, retention, scope, timeout,
};

type Answer<T> = Result<(StatusCode, Json<T>), ApiError>;

/// Starts a sandbox from a template or a snapshot.
#[utoipa::path(
    post, path = "/v2/sandboxes", operation_id = "createSandbox",
    params(IdempotencyKey), request_body = NewSandbox,
    responses(
        (status = 201, description = "It runs", body = Sandbox),
        (status = 404, description = "The template does not exist"),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
pub(crate) async fn create(
    State(api): Shared,
    key: IdempotencyKey,
    Body(body): Body<NewSandbox>,
) -> Result<Response, ApiError> {
    let (request, shared) = (new_sandbox(body.clone(), &api.options)?, api.clone());
    let work = async move { Ok(shared.summary(&shared.node.create(request).await?)) };
    key.create(&api, ("create", &body), work).await.map_err(|mut error| {
        if error.body.code == 404 && body.template_id.starts_with("code-interpreter") {
            error.body.message += ": this server does not support the code interpreter";
        }
        error
    })
}

/// Starts a sandbox, for older SDKs.
#[utoipa::path(
    post, path = "/sandboxes", operation_id = "createSandboxV1",
    params(IdempotencyKey), request_body = NewSandbox,
    responses(
        (status = 201, description = "It runs", body = Sandbox),
        (status = 404, description = "The template does not exist"),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
pub(crate) async fn create_v1(
    api: Shared,
    key: IdempotencyKey,
    body: Body<NewSandbox>,
) -> Result<Response, ApiError> {
    create(api, key, body).await
}

/// Describes a sandbox, running or paused.
#[utoipa::path(
    get, path = "/sandboxes/{id}", operation_id = "getSandbox",
    params(SandboxId),
    responses(
        (status = 200, description = "The sandbox", body = SandboxDetail),
    ),
)]
pub(crate) async fn get(State(api): Shared, SandboxId(id): SandboxId) -> Answer<SandboxDetail> {
    Ok((StatusCode::OK, Json(api.detail(api.node.get(&id)?))))
}

/// Ends a sandbox for good, running or paused.
#[utoipa::path(
    delete, path = "/sandboxes/{id}", operation_id = "killSandbox",
    params(SandboxId),
    responses(
        (status = 204, description = "It is gone"),
    ),
)]
pub(crate) async fn kill(
    State(api): Shared,
    SandboxId(id): SandboxId,
) -> Result<StatusCode, ApiError> {
    api.node.kill(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resumes a sandbox, or if it runs, only extends its deadline.
#[utoipa::path(
    post, path = "/v2/sandboxes/{id}/connect", operation_id = "connectSandbox",
    params(SandboxId), request_body = Option<Connect>,
    responses(
        (status = 200, description = "It was running", body = Sandbox),
        (status = 201, description = "It was resumed", body = Sandbox),
        (status = 409, description = "Its memory holds an agent that does not answer"),
    ),
)]
pub(crate) async fn connect(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<Connect>,
) -> Answer<Sandbox> {
    let (sandbox, was) = api.node.connect(&id, connect_for(&body)?).await?;
    let status =
        if was == orchestrator::State::Running { StatusCode::OK } else { StatusCode::CREATED };
    Ok((status, Json(api.summary(&sandbox))))
}

/// Resumes a sandbox or extends its deadline, for older SDKs.
#[utoipa::path(
    post, path = "/sandboxes/{id}/connect", operation_id = "connectSandboxV1",
    params(SandboxId), request_body = Option<Connect>,
    responses(
        (status = 200, description = "It was running", body = Sandbox),
        (status = 201, description = "It was resumed", body = Sandbox),
        (status = 409, description = "Its memory holds an agent that does not answer"),
    ),
)]
pub(crate) async fn connect_v1(api: Shared, id: SandboxId, body: Body<Connect>) -> Answer<Sandbox> {
    connect(api, id, body).await
}

/// Resumes a paused sandbox.
#[utoipa::path(
    post, path = "/sandboxes/{id}/resume", operation_id = "resumeSandbox",
    params(SandboxId), request_body = Option<Resume>,
    responses(
        (status = 201, description = "It runs", body = Sandbox),
        (status = 409, description = "It was running, or its memory holds an agent that does not answer"),
    ),
)]
pub(crate) async fn resume(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<Resume>,
) -> Answer<Sandbox> {
    refuse_unsupported(&body.other)?;
    let mut how = resume_for(body.timeout, body.memory);
    how.on_timeout = body.auto_pause.map(on_timeout);
    Ok((StatusCode::CREATED, Json(api.summary(&api.node.resume(&id, how).await?))))
}

/// Saves a running sandbox, and stops its VM.
#[utoipa::path(
    post, path = "/sandboxes/{id}/pause", operation_id = "pauseSandbox",
    params(SandboxId), request_body = Option<Pause>,
    responses(
        (status = 204, description = "It is saved durably"),
        (status = 409, description = "It was paused already"),
    ),
)]
pub(crate) async fn pause(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<Pause>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    let mut how = orchestrator::Pause::default();
    (how.scope, how.require_healthy) =
        (scope(body.memory), body.require_healthy_guest == Some(true));
    api.node.pause(&id, how).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Moves a running sandbox's deadline, to sooner or later.
#[utoipa::path(
    post, path = "/sandboxes/{id}/timeout", operation_id = "setTimeout",
    params(SandboxId), request_body = SetTimeout,
    responses(
        (status = 204, description = "It is moved"),
        (status = 409, description = "The sandbox is paused"),
    ),
)]
pub(crate) async fn set_timeout(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<SetTimeout>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.set_timeout(&id, timeout(Some(body.timeout))).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Extends a running sandbox's deadline, and never shortens it.
#[utoipa::path(
    post, path = "/sandboxes/{id}/refreshes", operation_id = "refreshSandbox",
    params(SandboxId), request_body = Option<Refresh>,
    responses(
        (status = 204, description = "It has at least that long"),
        (status = 409, description = "The sandbox is paused"),
    ),
)]
pub(crate) async fn refresh(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<Refresh>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.extend(&id, timeout(body.duration)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Says for how long a sandbox is kept once paused.
#[utoipa::path(
    put, path = "/sandboxes/{id}/paused-retention", operation_id = "setRetention",
    params(SandboxId), request_body = SetRetention,
    responses(
        (status = 204, description = "It is set"),
    ),
)]
pub(crate) async fn set_retention(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(body): Body<SetRetention>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.set_retention(&id, retention(body.paused_retention_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Starts copies of a sandbox as it is now.
#[utoipa::path(
    post, path = "/sandboxes/{id}/fork", operation_id = "forkSandbox",
    params(SandboxId, IdempotencyKey), request_body = Option<Fork>,
    responses(
        (status = 201, description = "Each child, or why it did not start", body = [ForkResult]),
        (status = 409, description = "The idempotency key cannot be used"),
    ),
)]
pub(crate) async fn fork(
    State(api): Shared,
    SandboxId(id): SandboxId,
    key: IdempotencyKey,
    Body(body): Body<Fork>,
) -> Result<Response, ApiError> {
    refuse_unsupported(&body.other)?;
    let (shared, parent, count, timeout) =
        (api.clone(), id.clone(), body.count, timeout(body.timeout));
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
