use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;

use super::*;

#[tokio::test]
async fn another_node_reads_what_was_committed_and_uploads_only_what_it_adds() {
    let shared = tempfile::tempdir().unwrap();
    let first = Node::join(&shared, 1).await;
    let second = Node::join(&shared, 2).await;
    // The file is large enough to be uploaded in several parts.
    let bytes = content(1, (17 << 20) + 5);
    first.commit(&first.capture(None, &bytes), "parent").await.unwrap();

    let parent = second.check_out("parent").await.unwrap();
    assert!(second.read(&top(&parent)).await.unwrap() == bytes);
    let child = second.capture(Some(&parent), b"more");
    let (one, two) =
        tokio::join!(second.commit(&child, "child:a"), second.commit(&child, "child:b"));
    assert_eq!((one.and(two).unwrap(), second.store.blob_writes.load(SeqCst)), ((), 1));
    let named = first.repository.all_named().await.unwrap();
    let mut names = Vec::from_iter(named.into_iter().map(|it| it.tag.name));
    names.sort();
    assert_eq!(names, ["child:a", "child:b", "parent"].map(name));
}

#[tokio::test]
async fn a_commit_that_is_cut_off_anywhere_leaves_the_old_snapshot_or_the_new() {
    let shared = tempfile::tempdir().unwrap();
    let writer = Node::join(&shared, 1).await;
    let reader = Node::join(&shared, 2).await;
    writer.commit(&writer.capture(None, b"old"), "it").await.unwrap();
    for allowance in 0.. {
        let new = writer.capture(None, b"new");
        writer.store.faults.allowance.store(allowance, SeqCst);
        let finished = writer.commit(&new, "it").await.is_ok();
        writer.store.faults.allowance.store(i64::MAX, SeqCst);
        writer.drop_everything().await;
        reader.repository.collect(false).await.unwrap();

        let found = reader.check_out("it").await.unwrap();
        assert_eq!(
            reader.read(&top(&found)).await.unwrap(),
            if finished { b"new" } else { b"old" }
        );
        reader.drop_everything().await;
        if finished {
            return assert!(allowance > 3);
        }
    }
}

#[tokio::test]
async fn a_collection_spares_what_a_name_a_paused_sandbox_or_a_node_has() {
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    let user = Node::join(&shared, 2).await;
    let repository = &node.repository;
    let parent = node.capture(None, b"parent");
    node.commit(&parent, "parent").await.unwrap();
    node.commit(&node.capture(Some(&parent), b"child"), "child").await.unwrap();
    let paused = node.capture(None, b"paused");
    node.staging.commit_paused(repository, &paused, "box", 1, json!({})).await.unwrap();
    repository.put_working_set(parent.id, &WorkingSet::default()).await.unwrap();
    user.check_out("child").await.unwrap();
    node.drop_everything().await;
    let freed = async || repository.collect(false).await.unwrap().files;

    assert!(repository.untag(&name("parent")).await.unwrap());
    assert_eq!((freed().await, repository.working_set(parent.id).await.unwrap()), (0, None));
    repository.untag(&name("child")).await.unwrap();
    assert_eq!(freed().await, 0);
    assert_eq!(user.read(&top(&parent)).await.unwrap(), b"parent");

    assert_eq!(Vec::from_iter(repository.holders().await.unwrap()), ["node1", "node2"]);
    repository.forget_node("node2").await.unwrap();
    let dry = repository.collect(true).await.unwrap();
    assert_eq!((dry.files, dry.kept_files), (2, 3));
    assert_eq!(repository.collect(false).await.unwrap(), dry);
    repository.forget_node("node1").await.unwrap();
    assert_eq!(freed().await, 3);
    assert_eq!(repository.objects.list("").await.unwrap().len(), 1);
}

#[tokio::test]
async fn an_epoch_is_written_once_and_the_highest_counts() {
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    let manifest = node.capture(None, b"state");
    let commit = |epoch, owner| {
        node.staging.commit_paused(&node.repository, &manifest, "box", epoch, json!(owner))
    };
    for epoch in [9, 10, 10] {
        commit(epoch, "first").await.unwrap();
    }
    assert!(matches!(commit(10, "second").await, Err(Error::Superseded(_))));
    node.repository.forget_paused("box", 9).await.unwrap();
    let latest = node.repository.paused("box").await.unwrap().unwrap();
    assert_eq!((latest.epoch, latest.record), (10, json!("first")));
}

#[tokio::test]
async fn what_cannot_be_understood_is_named_and_nothing_is_deleted() {
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    node.commit(&node.capture(None, b"kept"), "it").await.unwrap();
    node.drop_everything().await;
    for (text, cause) in [("{", "is damaged"), (r#"{"version":3}"#, "has format version 3")] {
        fs::write(shared.path().join("names/it/default.json"), text).unwrap();
        let error = node.repository.collect(false).await.unwrap_err().to_string();
        assert!(error.starts_with(&format!("names/it/default.json {cause}")), "{error}");
    }
    fs::remove_file(shared.path().join("repository.json")).unwrap();
    assert!(matches!(node.repository.identify().await, Err(Error::NotARepository(_))));
    assert_eq!(node.repository.objects.list("blobs").await.unwrap().len(), 3);
}

#[tokio::test]
async fn a_share_that_has_gone_takes_no_commit() {
    let shared = tempfile::tempdir().unwrap();
    let mut node = Node::join(&shared, 1).await;
    node.repository = node.repository.clone().pinned(node.repository.identify().await.unwrap());
    fs::remove_file(shared.path().join("repository.json")).unwrap();
    let manifest = node.capture(None, b"only here");
    assert!(matches!(node.commit(&manifest, "it").await, Err(Error::Replaced)));
    assert!(!node.staging.is_committed(&top(&manifest)));
    assert!(matches!(node.repository.collect(false).await, Err(Error::Replaced)));
}

#[tokio::test]
async fn a_node_that_was_wrongly_forgotten_holds_again_or_at_least_breaks_no_name() {
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    fs::write(shared.path().join("condemned/.DS_Store"), "a stray file").unwrap();
    let lost = node.capture(None, b"lost");
    node.commit(&lost, "lost").await.unwrap();
    node.commit(&node.capture(None, b"kept"), "kept").await.unwrap();
    node.repository.untag(&name("lost")).await.unwrap();

    node.repository.forget_node("node1").await.unwrap();
    node.staging.release(&node.repository).await.unwrap();
    assert_eq!(node.repository.collect(false).await.unwrap().files, 0);

    node.repository.forget_node("node1").await.unwrap();
    assert_eq!(node.repository.collect(false).await.unwrap().files, 1);
    assert!(matches!(node.commit(&lost, "kept").await, Err(Error::Missing(_))));
    assert_eq!(node.read(&top(&node.check_out("kept").await.unwrap())).await.unwrap(), b"kept");
}

#[tokio::test]
async fn half_written_files_go_after_a_day_and_a_sandboxs_record_goes_with_it() {
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    let leave = |name: &str, hours_ago: u64| {
        let path = shared.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let written = std::time::SystemTime::now() - Duration::from_secs(3600 * hours_ago);
        fs::File::create(&path).unwrap().set_modified(written).unwrap();
        fs::File::open(path.parent().unwrap()).unwrap().set_modified(written).unwrap();
        path
    };
    let old = ["blobs/a#1", "holds/node/a.b#1", "names/a/b.json#2"].map(|name| leave(name, 25));
    let recent = leave("blobs/b#1", 1);
    let record = leave("sandboxes/box/00000000000000000001.json#1", 0);

    node.repository.collect(false).await.unwrap();
    assert!(old.iter().all(|path| !path.exists()) && recent.exists() && record.exists());
    assert!(!shared.path().join("names/a").exists());
    node.repository.forget_paused("box", 1).await.unwrap();
    assert!(!record.parent().unwrap().exists());
}

#[tokio::test]
async fn a_change_on_top_of_an_outdated_revision_never_counts() {
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    let secrets = node.repository.secrets::<u32>();
    let mut outdated = Vec::new();
    for value in 0..4 {
        let seen = secrets.read("it").await.unwrap();
        assert!(secrets.replace(&seen, Some(&value)).await.unwrap());
        outdated.push(seen);
    }
    for seen in &outdated {
        assert!(!secrets.replace(seen, Some(&9)).await.unwrap());
        assert_eq!(secrets.read("it").await.unwrap().value, Some(3));
    }
}
