//! The routes that list templates, and read and change their tags.
//!
//! As in E2B, a template exists, and its tags point at a build, from the moment that the build starts. But a
//! sandbox always starts from the last build that succeeded.

use std::collections::BTreeMap;

use api_types::{AssignTags, AssignedTags, RemoveTags, Template, TemplateAlias, TemplateTag};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::{Build, Error, TemplateError, Version};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Access;
use crate::error::ApiError;
use crate::extract::{Body, Query, TemplateName, refuse_unsupported};
use crate::paging::{Order, Page, Paging};
use crate::route::{NameSource, Route, Routing, route};
use crate::state::{Api, ApiState};

impl Api {
    async fn find_template(&self, name: String, with_builds: bool) -> Result<Template, Error> {
        // Read the builds in progress before the stored ones (`versions`). A build that finishes between the two
        // reads then appears in at least one of them.
        let mut builds = self.node.builds(&name).await?;
        builds.retain(Build::is_under_way);
        builds.sort_by_key(|build| build.created_at);
        let versions = self.node.versions(&name, with_builds).await?;
        if versions.is_empty() && builds.is_empty() {
            Err(TemplateError::NoSuchTemplate(name).into())
        } else {
            Ok(self.template(&name, &versions, &builds))
        }
    }

    /// Lists all templates. Snapshots of sandboxes are left out, because in E2B's terms they are not templates.
    async fn templates(&self) -> Result<Vec<Template>, Error> {
        let mut by_name = BTreeMap::<String, Vec<Version>>::new();
        for version in self.node.template_versions().await? {
            by_name.entry(version.tag.name.template().into()).or_default().push(version);
        }
        Ok(by_name.iter().map(|(name, versions)| self.template(name, versions, &[])).collect())
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct PageQuery {
    /// The maximum number of items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The `X-Next-Token` header of the previous page.
    next_token: Option<String>,
}

pub(super) const PAGE: Route = route!(page, Access::Operator, Routing::AnyNode);

/// Lists the templates that can be started, newest first.
#[utoipa::path(
    get, path = "/v2/templates", operation_id = "listTemplates", params(PageQuery),
    responses((
        status = 200, description = "One page of templates", body = [Template],
        headers(("X-Next-Token" = Option<String>, description = "The `nextToken` for the next page. It is absent on the last page")),
    )),
)]
async fn page(
    State(api): ApiState,
    Query(PageQuery { limit, next_token }): Query<PageQuery>,
) -> Result<Page<Template>, ApiError> {
    Paging { limit, next_token }
        .paginate(api.templates().await?, Order::Desc, |it| (it.created_at, it.template_id.clone()))
}

pub(super) const ALL: Route = route!(all, Access::Operator, Routing::AnyNode);

/// Lists all templates that can be started, ordered by name and without paging.
#[utoipa::path(
    get, path = "/templates", operation_id = "listTemplatesV1",
    responses((status = 200, description = "All templates", body = [Template])),
)]
async fn all(State(api): ApiState) -> Result<Json<Vec<Template>>, ApiError> {
    Ok(Json(api.templates().await?))
}

pub(super) const GET: Route = route!(get, Access::Operator, Routing::ByTemplate(NameSource::Path));

/// Describes a template.
#[utoipa::path(
    get, path = "/v2/templates/{name}", operation_id = "getTemplate", params(TemplateName),
    responses((status = 200, description = "The template", body = Template)),
)]
async fn get(
    State(api): ApiState,
    TemplateName(name): TemplateName,
) -> Result<Json<Template>, ApiError> {
    Ok(Json(api.find_template(name, true).await?))
}

pub(super) const ALIAS: Route =
    route!(alias, Access::Operator, Routing::ByTemplate(NameSource::Path));

/// Checks whether a template exists.
///
/// For a name with a tag, or for an image, it checks whether a sandbox can be started from it.
#[utoipa::path(
    get, path = "/templates/aliases/{name}", operation_id = "getTemplateAlias", params(TemplateName),
    responses((status = 200, description = "The template exists", body = TemplateAlias)),
)]
async fn alias(
    State(api): ApiState,
    TemplateName(name): TemplateName,
) -> Result<Json<TemplateAlias>, ApiError> {
    let mut body = TemplateAlias::default();
    body.template_id = match api.find_template(name, false).await {
        Err(Error::Template(TemplateError::NoSuchTemplate(name))) => {
            api.node.version(&name).await?.tag.name.template().into()
        }
        found => found?.template_id,
    };
    Ok(Json(body))
}

pub(super) const TAGS: Route =
    route!(tags, Access::Operator, Routing::ByTemplate(NameSource::Path));

/// Lists a template's tags.
#[utoipa::path(
    get, path = "/templates/{name}/tags", operation_id = "listTags", params(TemplateName),
    responses((status = 200, description = "The template's tags", body = [TemplateTag])),
)]
async fn tags(
    State(api): ApiState,
    TemplateName(name): TemplateName,
) -> Result<Json<Vec<TemplateTag>>, ApiError> {
    Ok(Json(api.find_template(name, false).await?.tags))
}

pub(super) const ASSIGN_TAGS: Route =
    route!(assign_tags, Access::Operator, Routing::ByTemplate(NameSource::Body(&["target"])));

/// Adds tags to a build.
#[utoipa::path(
    post, path = "/templates/tags", operation_id = "assignTags", request_body = AssignTags,
    responses(
        (status = 201, description = "The build has the tags", body = AssignedTags),
        (status = 404, description = "The target does not exist"),
    ),
)]
async fn assign_tags(
    State(api): ApiState,
    Body(body): Body<AssignTags>,
) -> Result<(StatusCode, Json<AssignedTags>), ApiError> {
    refuse_unsupported(&body.other)?;
    let mut answer = AssignedTags::default();
    answer.build_id =
        api.node.assign_tags(&body.target, body.tags.clone()).await?.build.to_string();
    answer.tags = body.tags;
    Ok((StatusCode::CREATED, Json(answer)))
}

pub(super) const REMOVE_TAGS: Route =
    route!(remove_tags, Access::Operator, Routing::ByTemplate(NameSource::Body(&["name"])));

/// Removes tags from a template.
///
/// Removing the last tag deletes the template.
#[utoipa::path(
    delete, path = "/templates/tags", operation_id = "removeTags", request_body = RemoveTags,
    responses(
        (status = 204, description = "The template no longer has any of these tags"),
        (status = 404, description = "The template does not exist"),
    ),
)]
async fn remove_tags(
    State(api): ApiState,
    Body(body): Body<RemoveTags>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.remove_tags(&body.name, &body.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
