//! The parts of this crate that a cluster's gateway uses, so that it interprets a request exactly as a node does.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use utoipa::openapi::PathItem;

pub use crate::auth::{Access, authenticate};
pub use crate::convert::requests::template_of;
use crate::error::ApiError;
pub use crate::error::{INCOMPATIBLE_SNAPSHOT, Misdirected};
pub use crate::extract::MAX_BODY;
use crate::handlers;
pub use crate::observe::request_id;
pub use crate::paging::{MAX_LIMIT, Order, Page, Position};
pub use crate::proxy::relay::{drop_hop_headers, join, to_http1};
pub use crate::proxy::resume::resuming;
pub use crate::proxy::target::{Addressee, bearer};
use crate::route::Route;
pub use crate::route::{Local, Merge, NameSource, Routing};

/// The routes that share one path, each with its method.
type Methods = Vec<(Method, &'static Route)>;

/// All routes, indexed by path in the same matcher that axum uses.
static PATHS: LazyLock<matchit::Router<Methods>> = LazyLock::new(|| {
    let mut by_path = BTreeMap::<String, Methods>::new();
    for route in handlers::ROUTES {
        let (_, paths, _) = (route.handler)();
        for (path, item) in paths.paths {
            by_path
                .entry(path)
                .or_default()
                .extend(methods_of(&item).map(|method| (method, route)));
        }
    }
    let mut router = matchit::Router::new();
    for (path, methods) in by_path {
        router.insert(path, methods).expect("axum takes the same paths");
    }
    router
});

fn methods_of(item: &PathItem) -> impl Iterator<Item = Method> {
    let operations = [
        (Method::GET, &item.get),
        // axum answers HEAD with the handler for GET.
        (Method::HEAD, &item.get),
        (Method::POST, &item.post),
        (Method::PUT, &item.put),
        (Method::PATCH, &item.patch),
        (Method::DELETE, &item.delete),
    ];
    operations.into_iter().filter(|(_, operation)| operation.is_some()).map(|(method, _)| method)
}

/// The route that a request matches, with the parameters of its path.
#[derive(Debug)]
pub struct MatchedRoute {
    /// Who may call the route.
    pub access: Access,
    /// How a gateway chooses the nodes for the request.
    pub routing: Routing,
    parameters: BTreeMap<String, String>,
}

impl MatchedRoute {
    /// Returns the decoded value of a parameter of the route's path.
    ///
    /// # Panics
    /// If the path has no such parameter.
    pub fn parameter(&self, name: &str) -> &str {
        &self.parameters[name]
    }

    /// Returns the id of the sandbox that the request is routed by, if there is one.
    pub fn sandbox(&self) -> Option<&str> {
        self.routing.follows_sandbox().then(|| self.parameter("id"))
    }
}

/// Finds the route that a request matches. If there is none, respond with [`answer_without_route`].
pub fn find_route(method: &Method, uri: &Uri) -> Option<MatchedRoute> {
    let matched = PATHS.at(uri.path()).ok()?;
    let (_, route) = matched.value.iter().find(|(allowed, _)| allowed == method)?;
    let decode = |value| percent_decode_str(value).decode_utf8_lossy().into_owned();
    let parameters =
        matched.params.iter().map(|(name, value)| (name.to_owned(), decode(value))).collect();
    Some(MatchedRoute { access: route.access, routing: route.routing, parameters })
}

/// Returns a node's response to a request that has a valid API key but matches no route.
pub async fn answer_without_route(method: Method, uri: Uri) -> Response {
    if PATHS.at(uri.path()).is_ok() {
        handlers::wrong_method(method, uri).await.into_response()
    } else {
        handlers::unknown_route(method, uri).await.into_response()
    }
}

/// Returns the response that a node gives for `error`.
pub fn answer_to(error: orchestrator::Error) -> Response {
    ApiError::from(error).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(method: Method, path: &str) -> Option<MatchedRoute> {
        find_route(&method, &path.parse().unwrap())
    }

    #[test]
    fn each_path_has_exactly_the_parameters_that_its_routing_reads() {
        for route in handlers::ROUTES {
            let path = (route.handler)().1.paths.into_keys().next().unwrap();
            let needed: &[&str] = match route.routing {
                Routing::BySandbox | Routing::ByParent => &["{id}"],
                Routing::ByTemplate(NameSource::Path) | Routing::ToUploadLink => &["{name}"],
                Routing::ByBuild => &["{name}", "{build}"],
                Routing::ByNode => &["{node}"],
                Routing::ByVolume => &["{volume}"],
                _ => &[],
            };
            for parameter in ["{id}", "{name}", "{build}"] {
                assert_eq!(path.contains(parameter), needed.contains(&parameter), "{path}");
            }
            assert!(needed.iter().all(|parameter| path.contains(parameter)), "{path}");
        }
    }

    #[test]
    fn a_fixed_part_of_a_path_wins_over_a_parameter() {
        let metrics = find(Method::GET, "/sandboxes/metrics").unwrap();
        assert_eq!(
            (metrics.routing, metrics.sandbox()),
            (Routing::FanOut(Merge::LatestMetrics), None)
        );
        assert_eq!(find(Method::HEAD, "/sandboxes/a%62c").unwrap().sandbox(), Some("abc"));
    }

    #[tokio::test]
    async fn a_request_that_matches_no_route_is_refused_as_a_node_would() {
        for (method, path, status) in [
            (Method::PATCH, "/sandboxes", 405),
            (Method::GET, "/other", 404),
            (Method::GET, "/teams", 501),
        ] {
            assert!(find(method.clone(), path).is_none());
            assert_eq!(answer_without_route(method, path.parse().unwrap()).await.status(), status);
        }
    }
}
