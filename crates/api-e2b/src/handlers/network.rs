//! The route that changes a sandbox's network settings.

use api_types::SetNetwork;
use axum::extract::State;
use axum::http::StatusCode;

use crate::auth::Access;
use crate::convert::network::policy;
use crate::error::ApiError;
use crate::extract::{Body, SandboxId};
use crate::route::{Route, Routing, route};
use crate::state::ApiState;

pub(super) const REPLACE: Route = route!(replace, Access::Operator, Routing::BySandbox);

/// Replaces a sandbox's rules for outbound network traffic.
#[utoipa::path(
    put, path = "/sandboxes/{id}/network", operation_id = "setNetwork", params(SandboxId),
    request_body = SetNetwork, responses((status = 204, description = "The new rules are in force")),
)]
async fn replace(
    State(api): ApiState,
    SandboxId(id): SandboxId,
    Body(body): Body<SetNetwork>,
) -> Result<StatusCode, ApiError> {
    api.node.set_egress(&id, policy(body.allow_internet_access, &body.egress)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
