//! The routes that act on one sandbox.

use std::time::Duration;

use api_types::{
    Connect, Fork, ForkResult, NewSandbox, Pause, Resume, Sandbox, SandboxDetail, SetRetention,
    SetTimeout,
};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::OnTimeout;

use crate::error::ApiError;
use crate::extract::{Body, Segment, refuse_unsupported};
use crate::{Shared, network};

type Answer<T> = Result<(StatusCode, Json<T>), ApiError>;

/// E2B's oldest routes default to 15 seconds, but SDKs of that age always send a timeout.
fn timeout(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(300).into())
}

fn on_timeout(auto_pause: bool) -> OnTimeout {
    if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill }
}

/// E2B wants at least an hour. A training run has use for less.
fn retention(seconds: Option<u64>) -> Result<Option<Duration>, ApiError> {
    const CENTURY: u64 = 100 * 366 * 24 * 3600;
    match seconds {
        Some(seconds) if !(1..=CENTURY).contains(&seconds) => Err(ApiError::bad_request(format!(
            "pausedRetentionSeconds must be null, or from 1 second to 100 years, not {seconds}"
        ))),
        _ => Ok(seconds.map(Duration::from_secs)),
    }
}

pub(crate) async fn create(State(api): Shared, Body(body): Body<NewSandbox>) -> Answer<Sandbox> {
    refuse_unsupported(&body.other)?;
    let mut request = orchestrator::NewSandbox::new(body.template_id);
    request.timeout = timeout(body.timeout);
    request.on_timeout = body.auto_pause.map_or(api.options.on_timeout, on_timeout);
    request.auto_resume = body.auto_resume.is_some_and(|resume| resume.enabled);
    request.retention =
        body.paused_retention_seconds.map_or(Ok(api.options.retention), retention)?;
    let settings = body.network.unwrap_or_default();
    request.ingress = network::ingress(&settings)?;
    request.egress = network::policy(body.allow_internet_access, &settings.egress)?;
    request.metadata = body.metadata.unwrap_or_default();
    request.env_vars = body.env_vars.unwrap_or_default();
    Ok((StatusCode::CREATED, Json(api.summary(&api.node.create(request).await?))))
}

pub(crate) async fn get(State(api): Shared, Segment(id): Segment) -> Answer<SandboxDetail> {
    Ok((StatusCode::OK, Json(api.detail(api.node.get(&id)?))))
}

pub(crate) async fn kill(State(api): Shared, Segment(id): Segment) -> Result<StatusCode, ApiError> {
    api.node.kill(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn connect(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<Connect>,
) -> Answer<Sandbox> {
    refuse_unsupported(&body.other)?;
    let (sandbox, was) = api.node.connect(&id, timeout(body.timeout)).await?;
    let status =
        if was == orchestrator::State::Running { StatusCode::OK } else { StatusCode::CREATED };
    Ok((status, Json(api.summary(&sandbox))))
}

pub(crate) async fn resume(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<Resume>,
) -> Answer<Sandbox> {
    refuse_unsupported(&body.other)?;
    let sandbox =
        api.node.resume(&id, timeout(body.timeout), body.auto_pause.map(on_timeout)).await?;
    Ok((StatusCode::CREATED, Json(api.summary(&sandbox))))
}

pub(crate) async fn pause(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<Pause>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.pause(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn set_timeout(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<SetTimeout>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.set_timeout(&id, timeout(Some(body.timeout))).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn set_retention(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<SetRetention>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.set_retention(&id, retention(body.paused_retention_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(crate) async fn fork(
    State(api): Shared,
    Segment(id): Segment,
    Body(body): Body<Fork>,
) -> Answer<Vec<ForkResult>> {
    refuse_unsupported(&body.other)?;
    let children = api.node.fork(&id, body.count.unwrap_or(1), timeout(body.timeout)).await?;
    let results = children.into_iter().map(|child| match child {
        Ok(sandbox) => ForkResult::Sandbox(api.summary(&sandbox)),
        Err(error) => ForkResult::Error(ApiError::from(error).body),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}
