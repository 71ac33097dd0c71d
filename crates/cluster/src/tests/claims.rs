use orchestrator::{ClaimStatus, ClaimStore, Holdings, Receipt, ReceiptStore};

use super::*;
use crate::keys;

/// Deletes a node's registration, as the expiry of its lease would.
async fn lose(cluster: &EtcdCluster, node: &str) {
    assert!(cluster.client.etcd.transaction().delete(&keys::node(node)).commit().await.unwrap());
}

async fn patient_etcd() -> Option<EtcdServer> {
    let mut etcd = EtcdServer::start().await?;
    etcd.options.lease = Duration::from_secs(3600);
    Some(etcd)
}

#[tokio::test]
async fn a_node_that_is_back_in_time_keeps_its_sandbox_and_one_that_is_not_cannot_claim_it_again() {
    let Some(etcd) = patient_etcd().await else { return };
    let (a, _) = etcd.node("a", "").await;
    let (b, _) = etcd.node("b", "").await;
    assert!(a.write("box", &ClaimStatus::default(), Some(&claim("a"))).await.unwrap());
    assert!(!b.write("box", &ClaimStatus::default(), Some(&claim("b"))).await.unwrap());
    assert!(!b.read("box").await.unwrap().is_orphan);

    lose(&b, "a").await;
    let orphan = b.read("box").await.unwrap();
    let own = a.read("box").await.unwrap();
    assert!(!a.write("box", &own, Some(&claim("a"))).await.unwrap(), "it has no lease");
    let (a, _) = etcd.node("a", "").await;
    assert!(!b.write("box", &orphan, Some(&claim("b"))).await.unwrap(), "it is back");

    lose(&b, "a").await;
    assert!(b.write("box", &orphan, Some(&claim("b"))).await.unwrap());
    assert!(b.write("box", &b.read("box").await.unwrap(), None).await.unwrap());
    etcd.node("a", "").await;
    let ended = a.read("box").await.unwrap();
    assert!(ended.is_revoked && ended.claim.is_none());
    assert!(!a.write("box", &ended, Some(&claim("a"))).await.unwrap(), "it has ended elsewhere");
    assert_eq!(
        a.holdings().await.unwrap(),
        Holdings { owned: vec![], revoked: vec!["box".to_owned()] }
    );
    a.acknowledge_revocation("box").await.unwrap();
    assert_eq!(a.holdings().await.unwrap(), Holdings::default());
}

#[tokio::test]
async fn a_receipt_is_every_nodes_and_that_of_a_lost_node_has_no_outcome() {
    let Some(etcd) = patient_etcd().await else { return };
    let (a, _) = etcd.node("a", "").await;
    let (b, _) = etcd.node("b", "").await;
    let receipt = |outcome: Option<&str>| {
        Some(Receipt { digest: "it".into(), outcome: outcome.map(Into::into) })
    };
    for key in ["done", "failed", "cut off"] {
        assert_eq!(a.get_or_insert(key, "it").await.unwrap(), None);
    }
    let (repeat, settled) =
        tokio::join!(b.get_or_insert("done", "it"), a.complete("done", Some("made".into())));
    assert_eq!((repeat.unwrap(), settled.unwrap()), (receipt(Some("made")), ()));
    a.complete("failed", None).await.unwrap();
    assert_eq!(b.get_or_insert("failed", "it").await.unwrap(), None);
    lose(&b, "a").await;
    assert_eq!(b.get_or_insert("cut off", "it").await.unwrap(), receipt(None));
}

#[tokio::test]
async fn a_list_longer_than_a_page_is_whole_and_stays_inside_its_prefix() {
    let Some(etcd) = patient_etcd().await else { return };
    let etcd = EtcdCluster::new(&etcd.options, KEY).unwrap().client.etcd;
    let names = Vec::from_iter((0..4100).map(|number| format!("{number:04}")));
    for batch in names.chunks(100) {
        let change = etcd.transaction().put("a0", &(), None).put("a", &(), None);
        batch
            .iter()
            .fold(change, |change, name| change.put(&format!("a/{name}"), &(), None))
            .commit()
            .await
            .unwrap();
    }
    assert_eq!(etcd.names("a/").await.unwrap(), names);
}
