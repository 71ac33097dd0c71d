//! The internal routes of a node, which the rest of the cluster calls.

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use orchestrator::{Child, Committed, Need, Offer, Orchestrator, Sandbox, SandboxId};
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::open_requests::follow_feed;
use crate::protocol::{
    AskForReport, Credential, Describe, FindReader, Has, HasLiving, Inventory, Lend, LendCopy,
    Locate, OPEN_REQUESTS_PATH, Release, Report, Undo, path,
};

/// The size limit for a call. It is large because the call that starts a fork's child carries the parent's
/// environment variables and metadata, escaped as JSON.
const MAX_BODY: usize = 16 << 20;

type Node = State<Orchestrator>;
type Answer<T> = Result<Json<T>>;

pub(super) fn router(node: Orchestrator) -> Router {
    Router::new()
        .route(&path::<AskForReport>(), post(report))
        .route(&path::<Describe>(), post(describe))
        .route(&path::<Has>(), post(has))
        .route(&path::<Credential>(), post(identify))
        .route(&path::<Locate>(), post(locate))
        .route(&path::<Offer>(), post(accept))
        .route(&path::<Child>(), post(receive))
        .route(&path::<Lend>(), post(lend))
        .route(&path::<LendCopy>(), post(lend_copy))
        .route(&path::<HasLiving>(), post(has_living))
        .route(&path::<FindReader>(), post(find_reader))
        .route(&path::<Undo>(), post(undo))
        .route(&path::<Release>(), post(release))
        .route(OPEN_REQUESTS_PATH, post(open_requests))
        .fallback(async || {
            Error::refused(StatusCode::NOT_FOUND, "this node does not know that call")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(node)
}

async fn report(
    State(node): Node,
    Json(AskForReport { known }): Json<AskForReport>,
) -> Answer<Report> {
    let provenance = node.provenance().clone();
    let layers = node.layers();
    let inventory = Inventory {
        provenance,
        others: node.other_provenances(),
        format_version: orchestrator::FORMAT_VERSION,
        layers,
        peer_address: node.peer_address().await?,
    };
    let digest = xxh3_64(&serde_json::to_vec(&inventory).expect("it is JSON"));
    let inventory = (known != Some(digest)).then_some(inventory);
    Ok(Json(Report { load: node.load(), digest, inventory }))
}

async fn describe(State(node): Node, Json(call): Json<Describe>) -> Answer<Need> {
    Ok(Json(node.need_of(&call.template).await?))
}

async fn has(State(node): Node, Json(call): Json<Has>) -> Answer<bool> {
    Ok(Json(node.has(&call.sandbox).await?))
}

async fn identify(State(node): Node, Json(call): Json<Credential>) -> Json<Option<String>> {
    let mut request = Request::builder().method(&*call.method).uri(call.target);
    if let Some(token) = call.token {
        request = request.header(envd_proto::ACCESS_TOKEN_HEADER, token);
    }
    Json(request.body(Body::empty()).ok().and_then(|it| api_e2b::gateway::bearer(&node, &it)))
}

async fn locate(State(node): Node, Json(call): Json<Locate>) -> Answer<Option<String>> {
    Ok(Json(node.locate(&call.sandbox, call.if_running).await?))
}

async fn accept(State(node): Node, Json(offer): Json<Offer>) -> Answer<()> {
    Ok(Json(node.accept(offer).await?))
}

async fn receive(State(node): Node, Json(child): Json<Child>) -> Answer<Sandbox> {
    Ok(Json(node.receive(child).await?))
}

async fn lend(State(node): Node, Json(call): Json<Lend>) -> Answer<Committed> {
    Ok(Json(node.lend(&call.sandbox).await?))
}

async fn lend_copy(State(node): Node, Json(call): Json<LendCopy>) -> Answer<Option<Committed>> {
    Ok(Json(node.lend_copy(call.sandbox, call.which).await?))
}

async fn has_living(State(node): Node, Json(call): Json<HasLiving>) -> Json<bool> {
    Json(node.has_living(&call.sandbox).await)
}

async fn find_reader(State(node): Node, Json(call): Json<FindReader>) -> Json<Option<SandboxId>> {
    Json(node.reader_of(&call.volume))
}

async fn undo(State(node): Node, Json(call): Json<Undo>) -> Answer<()> {
    node.kill(&call.sandbox).await?;
    Ok(Json(node.forget(&call.sandbox).await?))
}

async fn release(State(node): Node, Json(call): Json<Release>) -> Answer<()> {
    Ok(Json(node.release(call.dry_run).await?))
}

async fn open_requests(State(node): Node, feed: Body) {
    // This handler is dropped when its connection breaks, which is just when there is work to do.
    let _ = tokio::spawn(follow_feed(node, feed)).await;
}
