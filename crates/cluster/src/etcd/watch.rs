//! Watches a range of keys in etcd for changes.

use tonic::Streaming;

use super::members::{Answers, Requests, describe};
use super::messages::{DELETE, Event, WATCH, WatchCreateRequest, WatchRequest, WatchResponse};
use super::{Entry, Etcd};
use crate::error::{Error, Result};

pub(crate) enum Change {
    Put(Entry),
    Deleted(String),
}

pub(crate) struct Watch {
    etcd: Etcd,
    generation: usize,
    /// The response that opened the watch, until [`next`](Self::next) has returned it.
    first: Option<WatchResponse>,
    rest: Streaming<WatchResponse>,
}

impl Etcd {
    /// Watches all keys under `prefix` for changes after `revision`.
    pub(crate) async fn watch(&self, prefix: &str, revision: i64) -> Result<Watch> {
        let (key, range_end) = self.range(prefix);
        let create = WatchCreateRequest { key, range_end, start_revision: revision + 1 };
        let request = WatchRequest { create_request: Some(create) };
        let Answers { first, rest, generation } =
            self.members.call(WATCH, request, Requests::StayOpen).await?;
        Ok(Watch { etcd: self.clone(), generation, first: Some(first), rest })
    }
}

impl Watch {
    /// Whether, since the watch began, another call has failed on the etcd member that serves the watch. If so,
    /// that member may have stopped sending changes.
    pub(crate) fn may_be_stale(&self) -> bool {
        self.etcd.members.generation() != self.generation
    }

    /// Waits for the next changes. This is cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Vec<Change>> {
        let ended = |why: &str| Error::Etcd(format!("it has ended a watch: {why}"));
        let message = match self.first.take() {
            Some(first) => first,
            None => {
                let next = self.rest.message().await.map_err(|status| ended(&describe(&status)))?;
                next.ok_or_else(|| ended("the stream closed"))?
            }
        };
        if message.canceled {
            return Err(ended(&message.cancel_reason));
        }
        let change = |event: Event| {
            let entry = self.etcd.entry(event.kv?);
            Some(if event.kind == DELETE { Change::Deleted(entry.key) } else { Change::Put(entry) })
        };
        Ok(message.events.into_iter().filter_map(change).collect())
    }
}
