//! Watches, streamed and polled.

use std::fs;

use envd_proto::connect::Code;
use envd_proto::filesystem::{CREATE_WATCHER, GET_WATCHER_EVENTS, REMOVE_WATCHER, WATCH_DIR};
use serde_json::{Value, json};

use crate::harness::Envd;

/// A watcher's new events, each as its type and name, with repeats folded.
async fn poll(envd: &Envd, watcher: &Value) -> Result<Vec<String>, Code> {
    let answer = envd.call(GET_WATCHER_EVENTS, watcher.clone()).await?;
    let show = |event: &Value| {
        let kind = event["type"].as_str().unwrap().trim_start_matches("EVENT_TYPE_");
        format!("{kind} {}", event["name"].as_str().unwrap())
    };
    let mut events: Vec<_> = answer["events"].as_array().unwrap().iter().map(show).collect();
    events.dedup();
    Ok(events)
}

#[tokio::test]
async fn a_stream_reports_changes_with_their_entries() {
    let envd = Envd::start().await;
    let mut events = envd.stream(WATCH_DIR, &[], &[json!({"includeEntry": true})]).await;
    assert_eq!(events.message().await, json!({"start": {}}));
    fs::create_dir(envd.path("é d")).unwrap();
    let event = events.message().await["filesystem"].take();
    assert_eq!((&event["name"], &event["type"]), (&json!("é d"), &json!("EVENT_TYPE_CREATE")));
    assert_eq!(event["entry"]["path"], json!(envd.path("é d")));

    fs::write(envd.path("é d/unwatched"), "").unwrap();
    fs::remove_dir_all(envd.path("é d")).unwrap();
    let removed = json!({"filesystem": {"name": "é d", "type": "EVENT_TYPE_REMOVE"}});
    assert_eq!(events.message().await, removed);
}

#[tokio::test]
async fn a_recursive_watcher_follows_new_and_moved_directories() {
    let envd = Envd::start().await;
    let watcher = envd.call(CREATE_WATCHER, json!({"recursive": true})).await.unwrap();
    fs::create_dir_all(envd.path("a/b")).unwrap();
    fs::write(envd.path("a/b/f"), "").unwrap();
    assert!(poll(&envd, &watcher).await.unwrap().contains(&"CREATE a/b/f".into()));

    fs::rename(envd.path("a"), envd.path("z")).unwrap();
    assert_eq!(poll(&envd, &watcher).await.unwrap(), ["RENAME a", "CREATE z"]);
    fs::write(envd.path("z/b/f"), "x").unwrap();
    rustix::fs::chmod(envd.path("z/b"), rustix::fs::Mode::RWXU).unwrap();
    assert_eq!(poll(&envd, &watcher).await.unwrap(), ["WRITE z/b/f", "CHMOD z/b"]);

    envd.call(REMOVE_WATCHER, watcher.clone()).await.unwrap();
    assert_eq!(poll(&envd, &watcher).await, Err(Code::NotFound));
}

#[tokio::test]
async fn only_a_directory_can_be_watched() {
    let envd = Envd::start().await;
    fs::write(envd.path("file"), "").unwrap();
    for (name, code) in [("missing", Code::NotFound), ("file", Code::InvalidArgument)] {
        assert_eq!(envd.call(CREATE_WATCHER, json!({"path": envd.path(name)})).await, Err(code));
    }
}
