use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::folder::Folder;

/// Few names and few contents, so that one node often needs just what the other is deleting.
const CHOICES: u64 = 2;

async fn use_snapshots(node: &Node, steps: u32) -> u32 {
    let random = |below| node.store.faults.random(below);
    let mut reads = 0;
    for _ in 0..steps {
        let text = format!("name{}", random(CHOICES));
        let in_use = match random(3) {
            0 => node.check_out(&text).await,
            _ => {
                let parent = node.check_out(&format!("name{}", random(4 * CHOICES))).await;
                let manifest = node.capture(parent.as_ref(), &content(random(CHOICES), 100));
                node.commit(&manifest, &text).await.unwrap();
                Some(manifest)
            }
        };
        if random(4) > 0 {
            node.repository.untag(&name(&text)).await.unwrap();
        }
        // Read the files as a running sandbox does, whether or not its snapshot still has a name.
        for file in in_use.iter().flat_map(Manifest::file_names) {
            node.read(&file).await.unwrap();
            reads += 1;
        }
        node.drop_everything().await;
    }
    reads
}

async fn keep_collecting(node: &Node, freed: &mut u64) {
    loop {
        node.staging.release(&node.repository).await.unwrap();
        *freed += node.repository.collect(false).await.unwrap().files;
    }
}

#[tokio::test]
async fn two_nodes_that_commit_delete_and_collect_at_once_lose_no_live_layer() {
    for seed in 0..3 {
        let shared = tempfile::tempdir().unwrap();
        let nodes = [Node::join(&shared, 2 * seed).await, Node::join(&shared, 2 * seed + 1).await];
        nodes.iter().for_each(|node| node.store.faults.jitter.store(20, SeqCst));
        let [first, second] = &nodes;
        let mut by_first = 0;
        let mut by_second = 0;
        let work = async { tokio::join!(use_snapshots(first, 40), use_snapshots(second, 40)) };
        let reads = tokio::select! {
            reads = work => reads,
            () = keep_collecting(first, &mut by_first) => unreachable!(),
            () = keep_collecting(second, &mut by_second) => unreachable!(),
        };
        assert!(
            reads.0 > 0 && reads.1 > 0 && by_first + by_second > 0,
            "seed {seed} raced nothing"
        );
        for named in first.repository.all_named().await.unwrap() {
            for blob in named.snapshot.files.values() {
                assert!(first.repository.objects.size(&blob.path()).await.unwrap().is_some());
            }
        }
    }
}

/// Counts a document up to 3, deletes it, and begins again. Returns the value that each of its changes replaced.
async fn count_round(node: &Node, changes: usize) -> Vec<Option<u32>> {
    let documents = node.repository.secrets::<u32>();
    let mut replaced = Vec::new();
    while replaced.len() < changes {
        let old = documents.read("counter").await.unwrap();
        let next = Some(old.value.unwrap_or_default() + 1).filter(|it| *it <= 3);
        if documents.replace(&old, next.as_ref()).await.unwrap() {
            replaced.push(old.value);
        }
    }
    replaced
}

#[tokio::test]
async fn each_change_and_deletion_counts_once_when_nodes_make_them_at_once() {
    for seed in 0..10 {
        let shared = tempfile::tempdir().unwrap();
        let mut nodes =
            [Node::join(&shared, 2 * seed).await, Node::join(&shared, 2 * seed + 1).await];
        for node in &mut nodes {
            node.store.faults.jitter.store(20, SeqCst);
            node.repository.objects.folder = Some(Folder::new(shared.path()).unwrap());
        }
        let [first, second] = &nodes;
        let rounds = [first, first, second, second].map(|node| count_round(node, 7));
        let mut replaced = futures_util::future::join_all(rounds).await.concat();
        replaced.sort();
        assert_eq!(replaced, [None, Some(1), Some(2), Some(3)].map(|it| [it; 7]).concat());
    }
}
