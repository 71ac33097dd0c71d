//! A stream of changes.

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
    turn: usize,
    /// The answer that opened the watch, until it has been handed on.
    first: Option<WatchResponse>,
    rest: Streaming<WatchResponse>,
}

impl Etcd {
    /// Follows all under `prefix`, from after `revision`.
    pub(crate) async fn watch(&self, prefix: &str, revision: i64) -> Result<Watch> {
        let (key, range_end) = self.range(prefix);
        let create = WatchCreateRequest { key, range_end, start_revision: revision + 1 };
        let request = WatchRequest { create_request: Some(create) };
        let Answers { first, rest, turn } =
            self.members.call(WATCH, request, Requests::StayOpen).await?;
        Ok(Watch { etcd: self.clone(), turn, first: Some(first), rest })
    }
}

impl Watch {
    /// Whether some request has failed on its member since, which may have fallen silent.
    pub(crate) fn is_doubtful(&self) -> bool {
        self.etcd.members.turn() != self.turn
    }

    /// Waits for more. Cancelling this loses nothing.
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
