use orchestrator::{Cluster, Receipt, Standing};

use super::*;
use crate::keys;

/// As its lease would.
async fn lose(ledger: &Ledger, node: &str) {
    assert!(ledger.calls.etcd.transaction().delete(&keys::node(node)).commit().await.unwrap());
}

async fn patient_etcd() -> Option<EtcdServer> {
    let mut etcd = EtcdServer::start().await?;
    etcd.options.lease = Duration::from_secs(3600);
    Some(etcd)
}

#[tokio::test]
async fn a_node_that_is_back_in_time_keeps_its_sandbox_and_one_that_is_not_cannot_claim_it_again() {
    let Some(etcd) = patient_etcd().await else { return };
    let ((a, _), (b, _)) = (etcd.node("a", "").await, etcd.node("b", "").await);
    assert!(a.write("box", &Standing::default(), Some(&claim("a"))).await.unwrap());
    assert!(!b.write("box", &Standing::default(), Some(&claim("b"))).await.unwrap());
    assert!(!b.read("box").await.unwrap().is_orphan);

    lose(&b, "a").await;
    let (orphan, own) = (b.read("box").await.unwrap(), a.read("box").await.unwrap());
    assert!(!a.write("box", &own, Some(&claim("a"))).await.unwrap(), "it has no lease");
    let (a, _) = etcd.node("a", "").await;
    assert!(!b.write("box", &orphan, Some(&claim("b"))).await.unwrap(), "it is back");

    lose(&b, "a").await;
    assert!(b.write("box", &orphan, Some(&claim("b"))).await.unwrap());
    assert!(b.write("box", &b.read("box").await.unwrap(), None).await.unwrap());
    etcd.node("a", "").await;
    let ended = a.read("box").await.unwrap();
    assert!(ended.is_forfeit && ended.claim.is_none());
    assert!(!a.write("box", &ended, Some(&claim("a"))).await.unwrap(), "it has ended elsewhere");
    assert_eq!(a.holdings().await.unwrap(), [vec![], vec!["box".to_owned()]]);
    a.acknowledge("box").await.unwrap();
    assert!(a.holdings().await.unwrap().concat().is_empty());
}

#[tokio::test]
async fn a_receipt_is_every_nodes_and_that_of_a_lost_node_has_no_outcome() {
    let Some(etcd) = patient_etcd().await else { return };
    let ((a, _), (b, _)) = (etcd.node("a", "").await, etcd.node("b", "").await);
    let receipt = |outcome: Option<&str>| {
        Some(Receipt { digest: "it".into(), outcome: outcome.map(Into::into) })
    };
    for key in ["done", "failed", "cut off"] {
        assert_eq!(a.claim_key(key, "it").await.unwrap(), None);
    }
    let (repeat, settled) =
        tokio::join!(b.claim_key("done", "it"), a.settle_key("done", Some("made".into())));
    assert_eq!((repeat.unwrap(), settled.unwrap()), (receipt(Some("made")), ()));
    a.settle_key("failed", None).await.unwrap();
    assert_eq!(b.claim_key("failed", "it").await.unwrap(), None);
    lose(&b, "a").await;
    assert_eq!(b.claim_key("cut off", "it").await.unwrap(), receipt(None));
}

#[tokio::test]
async fn a_list_longer_than_a_page_is_whole_and_stays_inside_its_prefix() {
    let Some(etcd) = patient_etcd().await else { return };
    let etcd = Ledger::new(&etcd.options, KEY).unwrap().calls.etcd;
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
