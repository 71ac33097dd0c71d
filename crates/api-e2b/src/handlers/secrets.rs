//! The routes for secrets.

use api_types::{NewSecret, Secret, SecretUpdate};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::Placeholder;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::error::ApiError;
use crate::extract::{Path, Query, SecretBody};
use crate::paging::{Order, Page, Paging};
use crate::route::{Route, Routing, route};
use crate::state::ApiState;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct SecretPath {
    /// The secret's name or its id.
    secret: String,
}

pub(super) const CREATE: Route = route!(create, Access::Operator, Routing::AnyNode);

/// Stores a secret, which network rules can then add to sandboxes' requests.
#[utoipa::path(
    post, path = "/secrets", operation_id = "createSecret", request_body = NewSecret,
    responses(
        (status = 201, description = "The secret is stored", body = Secret),
        (status = 409, description = "The name is in use"),
    ),
)]
async fn create(
    State(api): ApiState,
    SecretBody(body): SecretBody<NewSecret>,
) -> Result<(StatusCode, Json<Secret>), ApiError> {
    let mut new = orchestrator::NewSecret::new(body.name, body.value);
    new.metadata = body.metadata.unwrap_or_default();
    new.is_randomized = body.randomized_placeholder.unwrap_or_default();
    Ok((StatusCode::CREATED, Json(describe(api.node.secrets().create(new).await?, true))))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct PageQuery {
    /// The maximum number of items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The `X-Next-Token` header of the previous page.
    next_token: Option<String>,
}

pub(super) const LIST: Route = route!(list, Access::Operator, Routing::AnyNode);

/// Lists secrets, newest first.
#[utoipa::path(
    get, path = "/secrets", operation_id = "listSecrets", params(PageQuery),
    responses((
        status = 200, description = "One page of secrets", body = [Secret],
        headers(("X-Next-Token" = Option<String>, description = "The `nextToken` for the next page. It is absent on the last page")),
    )),
)]
async fn list(
    State(api): ApiState,
    Query(PageQuery { limit, next_token }): Query<PageQuery>,
) -> Result<Page<Secret>, ApiError> {
    let all = api.node.secrets().list().await?;
    let page = Paging { limit, next_token }
        .paginate(all, Order::Desc, |it| (it.created_at, it.name.clone()))?;
    Ok(page.map(|secret| describe(secret, true)))
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
struct Detail {
    /// Whether the answer has the secret's placeholder. The default is true.
    include_placeholder: Option<bool>,
}

pub(super) const GET: Route = route!(get, Access::Operator, Routing::AnyNode);

/// Describes a secret.
#[utoipa::path(
    get, path = "/secrets/{secret}", operation_id = "getSecret", params(SecretPath, Detail),
    responses((status = 200, description = "The secret, without its value", body = Secret)),
)]
async fn get(
    State(api): ApiState,
    Path(SecretPath { secret }): Path<SecretPath>,
    Query(detail): Query<Detail>,
) -> Result<Json<Secret>, ApiError> {
    Ok(Json(describe(
        api.node.secrets().get(&secret).await?,
        detail.include_placeholder.unwrap_or(true),
    )))
}

pub(super) const UPDATE: Route = route!(update, Access::Operator, Routing::AnyNode);

/// Gives a secret its next value, which running sandboxes then use.
#[utoipa::path(
    post, path = "/secrets/{secret}", operation_id = "updateSecret", params(SecretPath), request_body = SecretUpdate,
    responses((status = 200, description = "The secret has the new value", body = Secret)),
)]
async fn update(
    State(api): ApiState,
    Path(SecretPath { secret }): Path<SecretPath>,
    SecretBody(body): SecretBody<SecretUpdate>,
) -> Result<Json<Secret>, ApiError> {
    Ok(Json(describe(api.node.secrets().update(&secret, &body.value, body.metadata).await?, false)))
}

pub(super) const DELETE: Route = route!(delete, Access::Operator, Routing::AnyNode);

/// Deletes a secret. Requests that need it fail from then on.
#[utoipa::path(
    delete, path = "/secrets/{secret}", operation_id = "deleteSecret", params(SecretPath),
    responses((status = 204, description = "The secret is deleted")),
)]
async fn delete(
    State(api): ApiState,
    Path(SecretPath { secret }): Path<SecretPath>,
) -> Result<StatusCode, ApiError> {
    api.node.secrets().delete(&secret).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn describe(secret: orchestrator::Secret, with_placeholder: bool) -> Secret {
    let placeholder = secret.placeholder();
    let mut described = Secret::default();
    described.id = secret.id;
    described.name = secret.name;
    described.current_version = secret.version;
    described.metadata = secret.metadata;
    described.created_at = secret.created_at;
    described.updated_at = secret.updated_at;
    described.randomized_placeholder = matches!(placeholder, Placeholder::Randomized(_));
    described.placeholder = with_placeholder.then(|| placeholder.to_string());
    described
}
