//! The calls for the nodes of a cluster.

use api_types::{Adopted, Drained, NodeStatus};
use http::Method;

use crate::client::encode;
use crate::transport::read_json;
use crate::{Client, Result};

impl Client {
    /// Lists every node, ordered by id. A server that is not in a cluster lists only itself.
    pub async fn nodes(&self) -> Result<Vec<NodeStatus>> {
        read_json(self.call(Method::GET, "/nodes").await?).await
    }

    /// Stops a node from accepting sandboxes, and waits while it moves its sandboxes to other nodes.
    pub async fn drain(&self, node: &str) -> Result<Drained> {
        read_json(self.call(Method::POST, &drain_path(node)).await?).await
    }

    /// Has the server take over the sandboxes of a node that is gone for good. Each sandbox comes back as it was at
    /// its last pause that reached the repository.
    pub async fn adopt(&self, node: &str) -> Result<Adopted> {
        read_json(self.call(Method::POST, &format!("/nodes/{}/adopt", encode(node))).await?).await
    }

    /// Lets a drained node accept sandboxes again.
    pub async fn undrain(&self, node: &str) -> Result<()> {
        self.call(Method::DELETE, &drain_path(node)).await.map(drop)
    }
}

fn drain_path(node: &str) -> String {
    format!("/nodes/{}/drain", encode(node))
}
