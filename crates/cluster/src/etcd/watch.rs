//! A stream of changes, as lines of JSON.

use std::sync::atomic::Ordering;

use axum::body::Body;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::time::timeout;

use super::{Entry, Etcd, LIMIT, wire};
use crate::error::{Error, Result};

pub(crate) enum Change {
    Put(Entry),
    Deleted(String),
}

pub(crate) struct Watch {
    etcd: Etcd,
    turn: usize,
    body: Body,
    unread: Vec<u8>,
}

impl Etcd {
    /// Follows all under `prefix`, from after `revision`.
    pub(crate) async fn watch(&self, prefix: &str, revision: i64) -> Result<Watch> {
        let (mut range, turn) = (self.range(prefix), self.turn.load(Ordering::Relaxed));
        range["start_revision"] = (revision + 1).to_string().into();
        let (url, request) =
            (&self.urls[turn % self.urls.len()], json!({ "create_request": range }));
        let opened = timeout(LIMIT, self.post(url, "watch", &request)).await;
        let response = opened.map_err(|_| Error::Etcd(format!("{url} does not answer")))??;
        Ok(Watch { etcd: self.clone(), turn, body: response.into_body(), unread: Vec::new() })
    }
}

impl Watch {
    /// Whether some request has failed on its member since, which may have fallen silent.
    pub(crate) fn is_doubtful(&self) -> bool {
        self.etcd.turn.load(Ordering::Relaxed) != self.turn
    }

    /// Waits for more. Cancelling this loses nothing.
    pub(crate) async fn next(&mut self) -> Result<Vec<Change>> {
        let ended = || Error::Etcd("it has ended a watch".into());
        let line = loop {
            if let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
                break Vec::from_iter(self.unread.drain(..=end));
            }
            let frame = self.body.frame().await.and_then(Result::ok).ok_or_else(ended)?;
            self.unread.extend(frame.into_data().unwrap_or_default());
        };
        let message = wire::parse(&line).map_err(Error::Etcd)?.result;
        let change = |event: wire::Event| match (&*event.kind, self.etcd.entry(event.kv)) {
            ("DELETE", entry) => Change::Deleted(entry.key),
            (_, entry) => Change::Put(entry),
        };
        Ok(message
            .filter(|it| !it.canceled)
            .ok_or_else(ended)?
            .events
            .into_iter()
            .map(change)
            .collect())
    }
}
