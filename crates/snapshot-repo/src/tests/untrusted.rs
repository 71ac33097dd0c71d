//! Documents that are well formed, and give names or sizes that no file can have.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde_json::{Value, json};

use super::*;
use crate::blob::{PIECE, to_usize};
use crate::checked::MAX_FILE_SIZE;

/// Commits a snapshot, edits its document, and looks it up.
async fn edited(shared: &TempDir, edit: impl FnOnce(&mut Value)) -> (Node, Result<Option<Named>>) {
    let node = Node::join(shared, 1).await;
    node.commit(&node.capture(None, b"layer"), "it").await.unwrap();
    let path = shared.path().join("names/it/default.json");
    let mut document = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    edit(&mut document);
    fs::write(path, document.to_string()).unwrap();
    let named = node.repository.resolve(&name("it")).await;
    (node, named)
}

async fn is_refused(edit: impl FnOnce(&mut Value)) -> bool {
    matches!(edited(&tempfile::tempdir().unwrap(), edit).await.1, Err(Error::Malformed { .. }))
}

#[tokio::test]
async fn a_document_cannot_name_a_file_outside_the_staging_folder() {
    for file in ["../a", "/a", "a/b", "..", ".", "", "a\0"] {
        let add = |it: &mut Value| it["files"][file] = it["files"]["test.kernel"].clone();
        assert!(is_refused(add).await, "{file:?}");
    }
    assert!(is_refused(|it| it["manifest"]["guest"]["assets"] = json!("../a")).await);
    assert!(!is_refused(|it| it["manifest"]["guest"]["assets"] = json!("")).await);
}

#[tokio::test]
async fn a_size_that_would_overflow_is_refused() {
    assert!(is_refused(|it| it["files"]["test.kernel"]["size"] = json!(u64::MAX)).await);

    struct Endless;
    #[async_trait::async_trait]
    impl Foreign for Endless {
        fn name(&self) -> &str {
            "endless"
        }
        fn size(&self) -> u64 {
            u64::MAX
        }
        async fn read(&self, _: Range<u64>) -> Result<bytes::Bytes> {
            unreachable!()
        }
    }
    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    assert!(node.cache(0).foreign(Endless).is_err_and(|error| !error.is_outage()));
}

#[tokio::test]
async fn a_file_that_is_smaller_than_it_is_said_to_be_fails_after_little_work() {
    let shared = tempfile::tempdir().unwrap();
    let enlarge = |it: &mut Value| it["files"]["test.kernel"]["size"] = json!(MAX_FILE_SIZE);
    let (node, named) = edited(&shared, enlarge).await;
    let cache = node.cache(1 << 20);
    let blob = named.unwrap().unwrap().snapshot.files["test.kernel"];
    let open = move || {
        cache.expect_layer(blob);
        cache.prefetch([(blob, 0..u64::MAX)]);
        cache.file("test.kernel", blob, false).is_err()
    };
    assert!(blocking(open).await);
    assert!(node.store.blob_reads.load(std::sync::atomic::Ordering::SeqCst) < 10);
}

#[tokio::test]
async fn a_file_that_is_as_large_as_it_is_said_to_be_opens() {
    const SIZE: u64 = 2 << 30;
    let zeros = crc_fast::crc32_iscsi(&[0; 16 << 10]).to_le_bytes();
    let table = zeros.repeat(to_usize(SIZE / PIECE));
    let blob =
        json!({"sha256": "0".repeat(64), "size": SIZE, "crc32c": crc_fast::crc32_iscsi(&table)});
    let blob: Blob = serde_json::from_value(blob).unwrap();

    let shared = tempfile::tempdir().unwrap();
    let node = Node::join(&shared, 1).await;
    let object = fs::File::create(shared.path().join(blob.path().as_ref())).unwrap();
    object.write_all_at(&table, SIZE).unwrap();
    let cache = node.cache(1 << 20);
    blocking(move || cache.file("large", blob, false)?.read_exact_at(&mut [0], SIZE - 1))
        .await
        .unwrap();
}
