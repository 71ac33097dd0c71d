//! AgentENV's own routes for images.

use api_types::{MissingLayers, Pull, Pulled, Push, Pushed};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::{Reference, Shape};

use crate::Shared;
use crate::error::ApiError;
use crate::extract::{Body, parse, refuse_unsupported};
use crate::recipe::logins;

/// Makes an image into a template, unless it is one. Its reference then serves as a `templateID`.
#[utoipa::path(
    post, path = "/images/pull", operation_id = "pullImage", request_body = Pull,
    responses(
        (status = 200, description = "It was there already", body = Pulled),
        (status = 202, description = "A build is making it", body = Pulled),
    ),
)]
pub(crate) async fn pull(
    State(api): Shared,
    Body(body): Body<Pull>,
) -> Result<(StatusCode, Json<Pulled>), ApiError> {
    refuse_unsupported(&body.other)?;
    let (mut pull, mut answer) = (orchestrator::Pull::new(parse(&body.image)?), Pulled::default());
    pull.manifest = body.manifest.as_deref().map(parse).transpose()?;
    (pull.update, pull.logins) = (body.update == Some(true), logins(body.logins));
    (pull.shape.cpus, pull.shape.memory_mib, pull.shape.disk_mib) =
        (body.cpu_count, body.memory_mb, body.disk_size_mb);
    answer.image = pull.image.to_string();
    let (name, build) = api.node.pull(pull).await?;
    (answer.template_id, answer.build_id) = (name.into(), build.map(|build| build.id.to_string()));
    Ok((
        if answer.build_id.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK },
        Json(answer),
    ))
}

/// Lists the layers that have to be uploaded before an image can be pulled from its manifest.
#[utoipa::path(
    post, path = "/images/missing-layers", operation_id = "listMissingLayers", request_body = MissingLayers,
    responses((status = 200, description = "Their digests", body = [String])),
)]
pub(crate) async fn missing_layers(
    State(api): Shared,
    Body(body): Body<MissingLayers>,
) -> Result<Json<Vec<String>>, ApiError> {
    refuse_unsupported(&body.other)?;
    let mut shape = Shape::default();
    shape.disk_mib = body.disk_size_mb;
    Ok(Json(
        api.node
            .missing_layers(parse(&body.manifest)?, shape)
            .await?
            .into_iter()
            .map(String::from)
            .collect(),
    ))
}

/// Publishes the disk of a template or a snapshot as an overlaybd image.
#[utoipa::path(
    post, path = "/images/push", operation_id = "pushImage", request_body = Push,
    responses(
        (status = 201, description = "The registry has it", body = Pushed),
        (status = 404, description = "The template does not exist"),
    ),
)]
pub(crate) async fn push(
    State(api): Shared,
    Body(body): Body<Push>,
) -> Result<(StatusCode, Json<Pushed>), ApiError> {
    refuse_unsupported(&body.other)?;
    let (to, mut answer): (Reference, _) = (parse(&body.image)?, Pushed::default());
    answer.image = to.to_string();
    answer.digest = api.node.push(&body.template_id, to, logins(body.logins)).await?.into();
    Ok((StatusCode::CREATED, Json(answer)))
}
