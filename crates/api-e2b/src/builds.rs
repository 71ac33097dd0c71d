//! The routes of a template's builds.

use api_types::{
    BuildFailure, BuildLogEntry, BuildProgress, BuildStatus, LogLevel, NewBuild, RequestedBuild,
    StartBuild, TemplateBuild,
};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use orchestrator::{Build, BuildEntry, Error, Level, Name, Version};
use serde::Deserialize;
use utoipa::IntoParams;
use uuid::Uuid;

use crate::Shared;
use crate::error::ApiError;
use crate::extract::{Body, Path, Query, TemplateName, parse, refuse_unsupported};
use crate::paging::{Order, Page, Paging};
use crate::recipe::recipe;

const MAX_ENTRIES: usize = 1000;

/// Notes a build, which then waits for its steps.
#[utoipa::path(
    post, path = "/v3/templates", operation_id = "requestBuild", request_body = NewBuild,
    responses((status = 202, description = "It is noted", body = RequestedBuild)),
)]
pub(crate) async fn request(
    State(api): Shared,
    Body(body): Body<NewBuild>,
) -> Result<(StatusCode, Json<RequestedBuild>), ApiError> {
    refuse_unsupported(&body.other)?;
    let (largest, mut tags) = (api.node.largest(), body.tags.unwrap_or_default());
    if body.max_cpu_count > Some(largest.cpus) || body.max_memory_mb > Some(largest.memory_mib) {
        let (cpus, mib) = (largest.cpus, largest.memory_mib);
        return Err(ApiError::bad_request(format!(
            "the limit on a sandbox is {cpus} CPUs and {mib} MiB of memory"
        )));
    }
    let text =
        body.name.or(body.alias).ok_or_else(|| ApiError::bad_request("a build needs a name"))?;
    let text = match tags.pop_if(|_| !text.contains(':')) {
        Some(tag) => format!("{text}:{tag}"),
        None => text,
    };
    let mut request = orchestrator::NewBuild::new(parse(&text)?);
    let shape = &mut request.shape;
    (shape.cpus, shape.memory_mib) = (body.cpu_count, body.memory_mb);
    (shape.disk_mib, shape.min_free_mib) = (body.disk_size_mb, body.min_free_disk_mb);
    request.more_tags = tags;

    let (build, mut answer) = (api.node.request_build(request).await?, RequestedBuild::default());
    (answer.template_id, answer.build_id) = (build.template().into(), build.id.to_string());
    (answer.names, answer.aliases) = (vec![build.template().into()], vec![build.template().into()]);
    answer.tags = build.names.iter().map(|name| name.tag().into()).collect();
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(crate) struct Which {
    /// The template.
    name: String,
    /// The build's id.
    build: String,
}

impl Which {
    fn id(&self) -> Result<Uuid, Error> {
        self.build.parse().map_err(|_| Error::NoSuchBuild(self.build.clone()))
    }
}

/// Gives a build its steps, and queues it.
#[utoipa::path(
    post, path = "/v2/templates/{name}/builds/{build}", operation_id = "startBuild",
    params(Which), request_body = StartBuild,
    responses((status = 202, description = "It is under way")),
)]
pub(crate) async fn start(
    State(api): Shared,
    Path(which): Path<Which>,
    Body(body): Body<StartBuild>,
) -> Result<StatusCode, ApiError> {
    api.node.start_build(&which.name, which.id()?, recipe(body)?).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Window {
    /// How many entries of the log to leave out.
    logs_offset: Option<usize>,
    /// The most entries to give, up to 1,000.
    limit: Option<usize>,
    /// The least level of those that count.
    level: Option<LogLevel>,
}

/// Tells how far a build has come, with its log.
#[utoipa::path(
    get, path = "/templates/{name}/builds/{build}/status", operation_id = "getBuildStatus", params(Which, Window),
    responses((status = 200, description = "Its status", body = BuildProgress)),
)]
pub(crate) async fn status(
    State(api): Shared,
    Path(which): Path<Which>,
    Query(window): Query<Window>,
) -> Result<Json<BuildProgress>, ApiError> {
    let (offset, limit) =
        (window.logs_offset.unwrap_or(0), window.limit.unwrap_or(MAX_ENTRIES).min(MAX_ENTRIES));
    // An offset counts only the entries of that level.
    let least = window.level.filter(|level| *level > LogLevel::Info);
    let (skipped, taken) = if least.is_some() { (0, usize::MAX) } else { (offset, limit) };
    let (build, entries) = api.node.build(&which.name, which.id()?, skipped, taken).await?;
    let entries = entries.into_iter().map(entry).filter(|it| Some(it.level) >= least);

    let mut body = BuildProgress::default();
    (body.template_id, body.build_id, body.status) =
        (which.name, build.id.to_string(), status_of(&build));
    body.log_entries = entries.skip(offset - skipped).take(limit).collect();
    if let orchestrator::BuildStatus::Failed(failure) = build.status {
        let reason = body.reason.insert(BuildFailure::default());
        (reason.step, reason.message) = (failure.step, failure.message);
    }
    Ok(Json(body))
}

fn entry(found: BuildEntry) -> BuildLogEntry {
    let mut body = BuildLogEntry::default();
    body.level = if found.level == Level::Info { LogLevel::Info } else { LogLevel::Warn };
    (body.timestamp, body.step, body.message) = (found.at, found.step, found.message);
    body
}

pub(crate) fn status_of(build: &Build) -> BuildStatus {
    match build.status {
        orchestrator::BuildStatus::Building => BuildStatus::Building,
        orchestrator::BuildStatus::Ready => BuildStatus::Ready,
        orchestrator::BuildStatus::Failed(_) => BuildStatus::Error,
        _ => BuildStatus::Waiting,
    }
}

/// `versions` are all those of its template.
pub(crate) fn described(build: &Build, versions: &[Version]) -> TemplateBuild {
    let own = Vec::from_iter(versions.iter().filter(|it| it.build == build.id));
    let (machine, mut body) =
        (own.first().map_or(build.machine, |it| it.machine), TemplateBuild::default());
    (body.build_id, body.status) = (build.id.to_string(), status_of(build));
    let tags = own.iter().map(|it| &it.tag.name).filter(|name: &&Name| name.build().is_none());
    body.tags = tags.map(|name| name.tag().into()).collect();
    body.tags.sort();
    (body.created_at, body.finished_at) = (build.created_at, build.finished_at);
    body.updated_at = build.finished_at.unwrap_or(build.created_at);
    (body.cpu_count, body.memory_mb) = (machine.cpus, machine.memory_mib);
    (body.disk_size_mb, body.envd_version) =
        own.first().map(|it| (it.disk_size >> 20, it.envd_version.clone())).unzip();
    body
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct Filter {
    /// Only those with one of these statuses, between commas.
    statuses: Option<String>,
    /// Only those with one of these tags, between commas.
    tags: Option<String>,
    /// The most items in a page, from 1 to 100.
    limit: Option<usize>,
    /// The last page's `X-Next-Token`.
    next_token: Option<String>,
}

/// Lists a template's builds, newest first: those that are kept, and the last day's others.
#[utoipa::path(
    get, path = "/templates/{name}/builds", operation_id = "listBuilds", params(TemplateName, Filter),
    responses((
        status = 200, description = "One page", body = [TemplateBuild],
        headers(("X-Next-Token" = Option<String>, description = "The next page's token, if there is one")),
    )),
)]
pub(crate) async fn list(
    State(api): Shared,
    TemplateName(name): TemplateName,
    Query(filter): Query<Filter>,
) -> Result<Page<TemplateBuild>, ApiError> {
    let status = |text: &str| {
        serde_json::from_value(text.into())
            .map_err(|it| ApiError::bad_request(format!("statuses is invalid: {it}")))
    };
    let statuses = filter
        .statuses
        .map(|it| it.split(',').map(status).collect::<Result<Vec<BuildStatus>, _>>())
        .transpose()?;
    let (versions, mut builds) =
        tokio::try_join!(api.node.versions(&name, true), api.node.builds(&name))?;
    builds.retain(|it| {
        status_of(it) != BuildStatus::Ready || versions.iter().any(|version| version.build == it.id)
    });
    for version in &versions {
        if builds.iter().all(|it| it.id != version.build) {
            builds.push(Build::of(version));
        }
    }
    if builds.is_empty() {
        return Err(Error::NoSuchTemplate(name).into());
    }
    let mut all = Vec::from_iter(builds.iter().map(|build| described(build, &versions)));
    all.retain(|it| {
        statuses.as_ref().is_none_or(|wanted| wanted.contains(&it.status))
            && filter.tags.as_ref().is_none_or(|wanted| {
                wanted.split(',').any(|tag| it.tags.iter().any(|own| own == tag))
            })
    });
    let paging = Paging { limit: filter.limit, next_token: filter.next_token };
    paging.cut(all, Order::Desc, |it| (it.created_at, it.build_id.clone()))
}
