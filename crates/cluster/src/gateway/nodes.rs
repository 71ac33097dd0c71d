//! Routes the requests about the nodes themselves, and about garbage collection in the repository.

use api_types::{Garbage, NodeState, NodeStatus};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::future::{join_all, try_join_all};
use serde_json::Value;
use tokio::time::timeout;

use super::GatewayState;
use super::delivery::{Destination, read_json, with_json};
use crate::client::QUICK_CALL_TIMEOUT;
use crate::directory::Node;
use crate::error::{Error, Result};
use crate::forwarded_request::ForwardedRequest;
use crate::protocol::Release;

impl GatewayState {
    pub(super) async fn nodes(&self, request: &ForwardedRequest) -> Result<Response> {
        let members = self.client.directory.members();
        if members.homes.is_empty() {
            self.client.directory.check()?;
        }
        let mut asked = Vec::new();
        for (id, url) in &members.homes {
            asked.push(self.status(request, id, url, members.nodes.get(id).map(AsRef::as_ref)));
        }
        Ok(Json(join_all(asked).await).into_response())
    }

    async fn status(
        &self,
        request: &ForwardedRequest,
        id: &str,
        url: &str,
        node: Option<&Node>,
    ) -> NodeStatus {
        let mut status = NodeStatus::default();
        match node {
            None => status.state = NodeState::Lost,
            Some(node) if !node.registration.is_serving => status.state = NodeState::Starting,
            Some(node) => {
                let ask = async {
                    read_json::<[NodeStatus; 1]>(request.send(&self.client, node).await?).await
                };
                match timeout(QUICK_CALL_TIMEOUT, ask).await {
                    Ok(Ok((_, [told]))) => status = told,
                    _ => status.state = NodeState::Unreachable,
                }
            }
        }
        status.node_id = id.to_owned();
        status.url = Some(url.to_owned());
        status
    }

    pub(super) async fn route_by_node(
        &self,
        request: &ForwardedRequest,
        id: &str,
    ) -> Result<Response> {
        if !self.client.directory.members().nodes.contains_key(id) {
            return Err(Error::refused(
                StatusCode::NOT_FOUND,
                format!("node {id:?} is not in the cluster"),
            ));
        }
        self.deliver(request, Destination::Node(id)).await
    }

    /// Collects garbage. Every node first releases the files that it holds only as a cache, and then one node
    /// runs the collection.
    pub(super) async fn collect(
        &self,
        request: &ForwardedRequest,
        body: &Value,
    ) -> Result<Response> {
        let members = self.client.directory.members();
        let release = Release { dry_run: body["dryRun"] == true };
        let released =
            Vec::from_iter(members.serving().map(|node| self.client.ask(node, &release)));
        try_join_all(released).await?;
        let (head, mut garbage) =
            read_json::<Garbage>(self.deliver(request, Destination::Any).await?).await?;
        garbage.other_nodes.retain(|id| !members.nodes.contains_key(id));
        Ok(with_json(head, &garbage))
    }
}
