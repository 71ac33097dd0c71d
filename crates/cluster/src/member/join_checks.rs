//! Checks whether a node may join. A node that is configured differently from the others would fail their
//! requests, or lose their sandboxes.

use super::etcd_cluster::EtcdCluster;
use crate::error::{Error, Result};
use crate::keys::{self, Format, Registration};

impl EtcdCluster {
    /// Checks that this node supports the cluster's format version and uses the cluster's repository. The
    /// first node to join records both. Once all nodes have left, a node with another repository may replace
    /// the record.
    pub(super) async fn check_format(&self, repository: &str) -> Result<()> {
        let etcd = &self.client.etcd;
        let ours = Format { version: keys::VERSION, repository: repository.to_owned() };
        etcd.transaction().if_absent(keys::FORMAT).put(keys::FORMAT, &ours, None).commit().await?;
        let missing = || Error::Etcd("it has lost the cluster's format".into());
        let Format { version, repository } =
            etcd.get(keys::FORMAT).await?.ok_or_else(missing)?.parse()?;
        if version > ours.version {
            return Err(Error::Settings(format!(
                "the cluster has format version {version}, from a later release: upgrade"
            )));
        }
        let if_empty = etcd.transaction().if_none(keys::NODES).if_none(keys::HOMES);
        if repository == ours.repository || if_empty.put(keys::FORMAT, &ours, None).commit().await?
        {
            return Ok(());
        }
        Err(Error::Settings(
            "this node's [repository] is not the one that the rest of the cluster has: they must all share one. If the others have the wrong one, delete their sandboxes and stop them first".into(),
        ))
    }

    /// Refuses a node that has been forgotten, that is, removed from the cluster for good. The cluster no longer
    /// knows which sandboxes were revoked from such a node, and the repository may have freed its files.
    pub(super) async fn check_not_forgotten(&self, me: &str) -> Result<()> {
        match self.client.etcd.get(&keys::forgotten(me)).await? {
            None => Ok(()),
            Some(_) => Err(Error::Settings(format!(
                "node {me} has been forgotten: run `aenv-server stop`, and empty its home, to join as a new node"
            ))),
        }
    }

    /// Checks that this node has the same API key and cluster secret as at least one other node. Only nodes
    /// that are currently registered count, and the check passes if there are none. So the key can be changed by
    /// stopping every server first.
    pub(super) async fn check_credentials(&self, me: &str) -> Result<()> {
        let (mut others, _) = self.client.etcd.list(keys::NODES).await?;
        others.retain(|it| it.key != keys::node(me));
        let others = Vec::from_iter(others.iter().filter_map(|it| it.parse::<Registration>().ok()));
        if keys::credentials_mismatch(&self.credentials, &others) {
            return Err(Error::Settings(
                "this node's API key or cluster secret is not that of the other nodes. To change either, end every server first".into(),
            ));
        }
        Ok(())
    }
}
