//! The description of a route.
//!
//! To add a route, write its handler in `handlers`, with `#[utoipa::path]` for its method and path. Describe
//! the route just above the handler with [`route!`], and add that constant to `handlers::ROUTES`. No field
//! has a default, so a route that does not say who may call it, or how a gateway routes it, does not compile.
//! Last, run `AENV_BLESS=1 cargo test -p api-e2b` to rewrite `docs/openapi.json`, and describe the route in
//! `docs/api.md`.
//!
//! If no [`Routing`] fits, add one. The compiler then points to each place that has to handle it.

use std::sync::Arc;

use utoipa_axum::router::UtoipaMethodRouter;

use crate::auth::Access;
use crate::state::Api;

pub(crate) struct Route {
    pub(crate) access: Access,
    pub(crate) routing: Routing,
    /// Returns the handler, with its method, its path and its part of the OpenAPI document.
    pub(crate) handler: fn() -> UtoipaMethodRouter<Arc<Api>>,
}

/// Makes a [`Route`] from a handler, its [`Access`] and its [`Routing`].
macro_rules! route {
    ($handler:ident, $access:expr, $routing:expr) => {
        $crate::route::Route {
            access: $access,
            routing: $routing,
            handler: || utoipa_axum::routes!($handler),
        }
    };
}
pub(crate) use route;

/// How a cluster's gateway chooses the node or nodes that handle a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routing {
    /// The gateway handles the request itself.
    Local(Local),
    /// Any node can handle the request, because the route needs only the shared repository.
    AnyNode,
    /// The request starts a new sandbox, and a scheduler chooses the node.
    Placed,
    /// The request goes to the node that has the sandbox `{id}`.
    BySandbox,
    /// The request forks the sandbox `{id}`, and goes to the node that has that sandbox.
    ByParent,
    /// The request goes to a node that has one of the sandboxes in the query's `from` and `to`.
    ByComparedSandbox,
    /// The request goes to the node that the template's name hashes to. A build and its uploads exist only on
    /// that node.
    ByTemplate(NameSource),
    /// The request goes to the node that has the build `{build}` of the template `{name}`.
    ByBuild,
    /// Like [`ByTemplate`](Self::ByTemplate), but the gateway also adds the node's id to the upload URL in
    /// the response.
    ToUploadLink,
    /// The request goes to the node that the upload URL names. The body is streamed.
    ByUploadUrl,
    /// The request goes to the node that the body's `image` hashes to. If the body has a `manifest`, it goes
    /// to the same node as [`ToImageBlobs`](Self::ToImageBlobs) instead.
    ByImage,
    /// The request goes to the one node that receives the blobs of all images that are not in a registry. The
    /// body is streamed.
    ToImageBlobs,
    /// The request goes to the node that `{volume}` hashes to, which changes that volume's files one request at a time.
    /// The body is streamed.
    ByVolume,
    /// The request goes to the node `{node}`.
    ByNode,
    /// The request goes to every node, and the gateway merges the responses.
    FanOut(Merge),
    /// The request collects garbage. Every node first releases the repository files that it keeps only as a cache,
    /// and then any one node handles the request.
    AfterRelease,
}

impl Routing {
    /// Whether the request is about the sandbox `{id}`, and so follows that sandbox if it moves.
    pub fn follows_sandbox(self) -> bool {
        match self {
            Self::BySandbox | Self::ByParent => true,
            Self::Placed
            | Self::Local(_)
            | Self::AnyNode
            | Self::ByComparedSandbox
            | Self::ByTemplate(_)
            | Self::ByBuild
            | Self::ToUploadLink
            | Self::ByUploadUrl
            | Self::ByImage
            | Self::ToImageBlobs
            | Self::ByVolume
            | Self::ByNode
            | Self::FanOut(_)
            | Self::AfterRelease => false,
        }
    }

    /// Whether the request starts new sandboxes. If the response to such a request is lost, the client never learns
    /// their ids.
    pub fn starts_sandboxes(self) -> bool {
        match self {
            Self::Placed | Self::ByParent => true,
            Self::BySandbox
            | Self::Local(_)
            | Self::AnyNode
            | Self::ByComparedSandbox
            | Self::ByTemplate(_)
            | Self::ByBuild
            | Self::ToUploadLink
            | Self::ByUploadUrl
            | Self::ByImage
            | Self::ToImageBlobs
            | Self::ByVolume
            | Self::ByNode
            | Self::FanOut(_)
            | Self::AfterRelease => false,
        }
    }
}

/// The requests that a gateway handles itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    /// Whether the gateway can serve requests.
    Health,
    /// The gateway's own metrics.
    Metrics,
    /// The OpenAPI document.
    OpenApi,
}

/// Where in a request the template's name is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameSource {
    /// In the path, as `{name}`.
    Path,
    /// In the first of these fields that the body has.
    Body(&'static [&'static str]),
}

/// What each node's response contains, which decides how a gateway merges the responses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// One page of the node's sandboxes.
    SandboxPages,
    /// All of the node's running sandboxes, without paging.
    RunningSandboxes,
    /// One page of the node's ended sandboxes.
    EndingPages,
    /// The latest metrics of some sandboxes.
    LatestMetrics,
    /// The result of a clean-up.
    Cleanups,
    /// Snapshots and sandboxes with their parents.
    Lineages,
    /// The node's own status.
    NodeStatuses,
}
