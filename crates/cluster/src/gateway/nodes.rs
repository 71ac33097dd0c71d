//! The requests about the nodes themselves, and about what they keep in the repository.

use api_types::{Garbage, NodeState, NodeStatus};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::future::{join_all, try_join_all};
use serde_json::Value;
use tokio::time::timeout;

use super::Shared;
use super::delivery::{To, read_json, with_json};
use crate::calls::QUICK;
use crate::directory::Node;
use crate::error::{Error, Result};
use crate::exchange::Exchange;
use crate::protocol::Release;

impl Shared {
    pub(super) async fn nodes(&self, exchange: &Exchange) -> Result<Response> {
        let members = self.calls.directory.members();
        if members.homes.is_empty() {
            self.calls.directory.check()?;
        }
        let mut asked = Vec::new();
        for (id, url) in &members.homes {
            asked.push(self.status(exchange, id, url, members.nodes.get(id).map(AsRef::as_ref)));
        }
        Ok(Json(join_all(asked).await).into_response())
    }

    async fn status(
        &self,
        exchange: &Exchange,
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
                    read_json::<[NodeStatus; 1]>(exchange.send(&self.calls, node).await?).await
                };
                match timeout(QUICK, ask).await {
                    Ok(Ok((_, [told]))) => status = told,
                    _ => status.state = NodeState::Unreachable,
                }
            }
        }
        (status.node_id, status.url) = (id.to_owned(), Some(url.to_owned()));
        status
    }

    pub(super) async fn drain(&self, exchange: &Exchange, id: &str) -> Result<Response> {
        if !self.calls.directory.members().nodes.contains_key(id) {
            return Err(Error::refused(
                StatusCode::NOT_FOUND,
                format!("node {id:?} is not in the cluster"),
            ));
        }
        self.deliver(exchange, To::Node(id)).await
    }

    /// Every node lets go of what it keeps for speed, and then one collects.
    pub(super) async fn collect(&self, exchange: &Exchange, body: &Value) -> Result<Response> {
        let (members, release) =
            (self.calls.directory.members(), Release { dry_run: body["dryRun"] == true });
        let released = Vec::from_iter(members.serving().map(|node| self.calls.ask(node, &release)));
        try_join_all(released).await?;
        let (head, mut garbage) =
            read_json::<Garbage>(self.deliver(exchange, To::Any).await?).await?;
        garbage.other_nodes.retain(|id| !members.nodes.contains_key(id));
        Ok(with_json(head, &garbage))
    }
}
