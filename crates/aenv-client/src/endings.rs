//! The calls for sandboxes that have ended, and for ending many at once.

use std::collections::BTreeMap;

use api_types::{
    Blame, CleanSandboxes, CleanSnapshots, Cleaned, Connect, EndedSandbox, EndedSandboxDetail,
    Sandbox,
};
use http::Method;

use crate::client::{encode, metadata_query, word_query};
use crate::transport::read_json;
use crate::{Client, Error, Result};

/// Which ended sandboxes to list. By default, all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EndedFilter {
    /// Only those with all of these labels.
    pub metadata: BTreeMap<String, String>,
    /// Only those that came from this template or snapshot.
    pub template: Option<String>,
    /// Only those whose end is blamed on this party: the workload or the infrastructure.
    pub blame: Option<Blame>,
}

impl Client {
    /// Lists the ended sandboxes that match `filter` and that the server still remembers, latest first.
    pub async fn ended(&self, filter: &EndedFilter) -> Result<Vec<EndedSandbox>> {
        let parts = [
            metadata_query(&filter.metadata),
            word_query("template", filter.template.as_ref()),
            word_query("blame", filter.blame),
        ];
        self.all_pages("/ended-sandboxes", parts.into_iter().flatten().collect()).await
    }

    /// Returns all that is known of an ended sandbox, given its id or a prefix that is unique among ended
    /// sandboxes.
    pub async fn find_ended(&self, prefix: &str) -> Result<EndedSandboxDetail> {
        let get = async |id: &str| {
            read_json(self.call(Method::GET, &format!("/ended-sandboxes/{}", encode(id))).await?)
                .await
        };
        if prefix.is_empty() {
            return Err(Error::NoSuchSandbox(String::new()));
        }
        match get(prefix).await {
            Err(Error::Api { status: 404, .. }) => {}
            outcome => return outcome,
        }
        let query = Vec::from_iter(word_query("idPrefix", Some(prefix)));
        let matches: Vec<EndedSandbox> = self.all_pages("/ended-sandboxes", query).await?;
        match &matches[..] {
            [] => Err(Error::NoSuchSandbox(prefix.to_owned())),
            [only] => get(&only.sandbox_id).await,
            many => Err(Error::Ambiguous { prefix: prefix.to_owned(), count: many.len() }),
        }
    }

    /// Restarts a sandbox that ended unexpectedly, from its last durable snapshot. Its changes since that snapshot
    /// are gone. After a guest reboot or a kernel panic, it boots from the disk that the guest left instead, unless
    /// the request's `memory` is true.
    pub async fn restore(&self, id: &str, request: &Connect) -> Result<Sandbox> {
        read_json(self.post(&format!("/sandboxes/{}/restore", encode(id)), request).await?).await
    }

    /// Has the server forget an ended sandbox, and free the state that it kept for it.
    pub async fn forget(&self, id: &str) -> Result<()> {
        self.call(Method::DELETE, &format!("/ended-sandboxes/{}", encode(id))).await.map(drop)
    }

    /// Kills, pauses or forgets every sandbox that matches.
    pub async fn clean_sandboxes(&self, request: &CleanSandboxes) -> Result<Cleaned> {
        read_json(self.post("/cleanup/sandboxes", request).await?).await
    }

    /// Deletes every snapshot that matches.
    pub async fn clean_snapshots(&self, request: &CleanSnapshots) -> Result<Cleaned> {
        read_json(self.post("/cleanup/snapshots", request).await?).await
    }
}
