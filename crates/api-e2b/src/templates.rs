//! The routes that list templates, and read and change their tags.
//!
//! As at E2B, a template exists and its tags point at a build from the moment that this starts. But a
//! sandbox always starts from the last one that succeeded.

use std::collections::BTreeMap;

use api_types::{AssignTags, AssignedTags, RemoveTags, Template, TemplateAlias, TemplateTag};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::{Build, Error, Version};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::builds::{described, status_of};
use crate::error::ApiError;
use crate::extract::{Body, Query, TemplateName, refuse_unsupported};
use crate::paging::{Order, Page, Paging};
use crate::{Api, Shared};

const DEFAULT_TAG: &str = "default";

impl Api {
    /// `builds` are those under way, oldest first.
    fn template(&self, name: &str, versions: &[Version], builds: &[Build]) -> Template {
        let mut body = Template::default();
        (body.template_id, body.is_default) = (name.into(), name == "base");
        (body.names, body.aliases) = (vec![name.into()], vec![name.into()]);
        (body.spawn_count, body.last_spawned_at) =
            self.node.starts_of(name).map_or((0, None), |(count, last)| (count, Some(last)));
        let times = || {
            versions.iter().map(|it| it.tag.created_at).chain(builds.iter().map(|it| it.created_at))
        };
        (body.created_at, body.updated_at) =
            (times().min().unwrap_or_default(), times().max().unwrap_or_default());
        let ids = versions.iter().map(|it| it.build).chain(builds.iter().map(|it| it.id));
        body.build_count = std::collections::HashSet::<_>::from_iter(ids).len();

        let default = versions.iter().find(|it| it.tag.name.tag() == DEFAULT_TAG);
        body.default_build = default.map(|it| described(&Build::of(it), versions));
        let shown = default.or(versions.iter().max_by_key(|it| it.tag.created_at)).map(Build::of);
        if let Some(build) = shown.as_ref().or(builds.last()) {
            let it = described(build, versions);
            (body.build_id, body.build_status) = (it.build_id, status_of(build));
            (body.cpu_count, body.memory_mb) = (it.cpu_count, it.memory_mb);
            (body.disk_size_mb, body.envd_version) =
                (it.disk_size_mb.unwrap_or(0), it.envd_version.unwrap_or_default());
        }

        let tag = |name: &orchestrator::Name, build: &Build| {
            let mut tag = TemplateTag::default();
            (tag.tag, tag.build_id, tag.created_at) =
                (name.tag().into(), build.id.to_string(), build.created_at);
            tag
        };
        let given = versions.iter().filter(|it| it.tag.name.build().is_none()).map(|it| {
            let (mut tag, built) =
                (tag(&it.tag.name, &Build::of(it)), it.tag.built.clone().unwrap_or_default());
            (tag.image, tag.digest) = (built.image, built.digest);
            tag
        });
        let promised =
            builds.iter().flat_map(|build| build.names.iter().map(|name| tag(name, build)));
        body.tags = BTreeMap::from_iter(given.chain(promised).map(|it| (it.tag.clone(), it)))
            .into_values()
            .collect();
        body
    }

    async fn find_template(&self, name: String, with_builds: bool) -> Result<Template, Error> {
        // In this order, a build that ends meanwhile is seen in one or both.
        let mut builds = self.node.builds(&name).await?;
        builds.retain(Build::is_under_way);
        builds.sort_by_key(|build| build.created_at);
        let versions = self.node.versions(&name, with_builds).await?;
        match versions.is_empty() && builds.is_empty() {
            true => Err(Error::NoSuchTemplate(name)),
            false => Ok(self.template(&name, &versions, &builds)),
        }
    }

    /// A snapshot that was taken of a sandbox is not a template, as E2B uses the word.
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
pub(crate) struct Place {
    /// The most items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
}

/// Lists the templates that can be started, newest first.
#[utoipa::path(
    get, path = "/v2/templates", operation_id = "listTemplates", params(Place),
    responses((
        status = 200, description = "One page", body = [Template],
        headers(("X-Next-Token" = Option<String>, description = "The next page's token, if there is one")),
    )),
)]
pub(crate) async fn page(
    State(api): Shared,
    Query(Place { limit, next_token }): Query<Place>,
) -> Result<Page<Template>, ApiError> {
    Paging { limit, next_token }
        .cut(api.templates().await?, Order::Desc, |it| (it.created_at, it.template_id.clone()))
}

/// Lists all of them at once, by name.
#[utoipa::path(
    get, path = "/templates", operation_id = "listTemplatesV1",
    responses((status = 200, description = "All of them", body = [Template])),
)]
pub(crate) async fn all(State(api): Shared) -> Result<Json<Vec<Template>>, ApiError> {
    Ok(Json(api.templates().await?))
}

/// Describes a template.
#[utoipa::path(
    get, path = "/v2/templates/{name}", operation_id = "getTemplate", params(TemplateName),
    responses((status = 200, description = "The template", body = Template)),
)]
pub(crate) async fn get(
    State(api): Shared,
    TemplateName(name): TemplateName,
) -> Result<Json<Template>, ApiError> {
    Ok(Json(api.find_template(name, true).await?))
}

/// Says whether a template exists. With a tag, or for an image, that is whether it can be started.
#[utoipa::path(
    get, path = "/templates/aliases/{name}", operation_id = "getTemplateAlias", params(TemplateName),
    responses((status = 200, description = "It does", body = TemplateAlias)),
)]
pub(crate) async fn alias(
    State(api): Shared,
    TemplateName(name): TemplateName,
) -> Result<Json<TemplateAlias>, ApiError> {
    let mut body = TemplateAlias::default();
    body.template_id = match api.find_template(name, false).await {
        Err(Error::NoSuchTemplate(name)) => {
            api.node.version(&name).await?.tag.name.template().into()
        }
        found => found?.template_id,
    };
    Ok(Json(body))
}

/// Lists a template's tags.
#[utoipa::path(
    get, path = "/templates/{name}/tags", operation_id = "listTags", params(TemplateName),
    responses((status = 200, description = "Its tags", body = [TemplateTag])),
)]
pub(crate) async fn tags(
    State(api): Shared,
    TemplateName(name): TemplateName,
) -> Result<Json<Vec<TemplateTag>>, ApiError> {
    Ok(Json(api.find_template(name, false).await?.tags))
}

/// Gives a build further tags.
#[utoipa::path(
    post, path = "/templates/tags", operation_id = "assignTags", request_body = AssignTags,
    responses(
        (status = 201, description = "It has them", body = AssignedTags),
        (status = 404, description = "The target does not exist"),
    ),
)]
pub(crate) async fn assign_tags(
    State(api): Shared,
    Body(body): Body<AssignTags>,
) -> Result<(StatusCode, Json<AssignedTags>), ApiError> {
    refuse_unsupported(&body.other)?;
    let mut answer = AssignedTags::default();
    answer.build_id =
        api.node.assign_tags(&body.target, body.tags.clone()).await?.build.to_string();
    answer.tags = body.tags;
    Ok((StatusCode::CREATED, Json(answer)))
}

/// Removes tags. A template goes with its last.
#[utoipa::path(
    delete, path = "/templates/tags", operation_id = "removeTags", request_body = RemoveTags,
    responses(
        (status = 204, description = "It has none of them"),
        (status = 404, description = "The template does not exist"),
    ),
)]
pub(crate) async fn remove_tags(
    State(api): Shared,
    Body(body): Body<RemoveTags>,
) -> Result<StatusCode, ApiError> {
    refuse_unsupported(&body.other)?;
    api.node.remove_tags(&body.name, &body.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}
