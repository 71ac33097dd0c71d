//! A client for the part of etcd's API that a cluster needs. Like `etcdctl`, it uses gRPC.
//!
//! Keys are relative to the cluster's prefix, and every read is linearizable. A request that fails on one member
//! of etcd is retried on the next. So a transaction may return `false` although its changes were made: the first
//! attempt took effect but its answer was lost, and the retry found that the conditions no longer held.

mod members;
mod messages;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::members::{Members, Requests};
use self::messages::{
    Compare, DeleteRangeRequest, EQUAL, GREATER, KeyValue, LEASE_GRANT, LEASE_KEEP_ALIVE,
    LeaseGrantRequest, LeaseKeepAliveRequest, LeaseResponse, MOD_REVISION, PutRequest, RANGE,
    RangeRequest, RangeResponse, RequestOp, TXN, TxnRequest, TxnResponse,
};
pub(crate) use self::watch::Change;
use crate::error::{Error, Result};
use crate::options::Options;

const PAGE: i64 = 2000;

#[derive(Clone)]
pub(crate) struct Etcd {
    members: Arc<Members>,
    prefix: Arc<str>,
}

pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) value: Vec<u8>,
    /// The revision at which the key was last modified.
    pub(crate) revision: i64,
}

#[derive(Clone, Copy)]
pub(crate) struct Lease(i64);

impl Entry {
    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.value)
            .map_err(|error| Error::Etcd(format!("its key {} is malformed: {error}", self.key)))
    }
}

impl Etcd {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let prefix = format!("/aenv/{}/", options.name).into();
        Ok(Self { members: Members::new(options)?.into(), prefix })
    }

    fn key(&self, key: &str) -> Vec<u8> {
        format!("{}{key}", self.prefix).into()
    }

    /// Returns the start and the exclusive end of the range of keys under `prefix`, which must end in a slash.
    fn range(&self, prefix: &str) -> (Vec<u8>, Vec<u8>) {
        (self.key(prefix), self.key(&format!("{}0", prefix.trim_end_matches('/'))))
    }

    fn read_of(&self, key: &str) -> RangeRequest {
        RangeRequest { key: self.key(key), ..RangeRequest::default() }
    }

    fn entry(&self, found: KeyValue) -> Entry {
        let key = String::from_utf8_lossy(found.key.get(self.prefix.len()..).unwrap_or_default());
        Entry { key: key.into_owned(), value: found.value, revision: found.mod_revision }
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let mut answer: RangeResponse = self.call(RANGE, self.read_of(key)).await?;
        Ok(answer.kvs.pop().map(|it| self.entry(it)))
    }

    /// Reads two keys atomically.
    pub(crate) async fn get_both(&self, keys: [&str; 2]) -> Result<[Option<Entry>; 2]> {
        let read =
            |key| RequestOp { request_range: Some(self.read_of(key)), ..RequestOp::default() };
        let request = TxnRequest { compare: Vec::new(), success: keys.map(read).into() };
        let answer: TxnResponse = self.call(TXN, request).await?;
        let mut found = answer.responses.into_iter();
        Ok([(); 2].map(|()| Some(self.entry(found.next()?.response_range?.kvs.pop()?))))
    }

    /// Returns all entries under `prefix` as they were at one revision, and that revision.
    pub(crate) async fn list(&self, prefix: &str) -> Result<(Vec<Entry>, i64)> {
        let (key, range_end) = self.range(prefix);
        let mut request = RangeRequest { key, range_end, limit: PAGE, revision: 0 };
        let mut entries = Vec::new();
        loop {
            let page: RangeResponse = self.call(RANGE, request.clone()).await?;
            if request.revision == 0 {
                request.revision = page.header.unwrap_or_default().revision;
            }
            let after = if page.more {
                page.kvs.last().map(|it| [&it.key[..], &[0]].concat())
            } else {
                None
            };
            entries.extend(page.kvs.into_iter().map(|it| self.entry(it)));
            let Some(after) = after else { return Ok((entries, request.revision)) };
            request.key = after;
        }
    }

    /// Lists the keys under `prefix`, with the prefix removed.
    pub(crate) async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let (entries, _) = self.list(prefix).await?;
        Ok(entries
            .into_iter()
            .filter_map(|it| Some(it.key.strip_prefix(prefix)?.to_owned()))
            .collect())
    }

    pub(crate) fn transaction(&self) -> Transaction<'_> {
        Transaction { etcd: self, request: TxnRequest::default() }
    }

    pub(crate) async fn grant(&self, time: Duration) -> Result<Lease> {
        let request = LeaseGrantRequest { ttl: time.as_secs().cast_signed() };
        let granted: LeaseResponse = self.call(LEASE_GRANT, request).await?;
        Ok(Lease(granted.id))
    }

    /// Renews a lease. Returns `false` if the lease has already expired.
    pub(crate) async fn renew(&self, Lease(id): Lease) -> Result<bool> {
        let renewed: LeaseResponse =
            self.call(LEASE_KEEP_ALIVE, LeaseKeepAliveRequest { id }).await?;
        Ok(renewed.ttl > 0)
    }

    async fn call<A: Message + Default + 'static>(
        &self,
        method: &'static str,
        question: impl Message + Clone + 'static,
    ) -> Result<A> {
        Ok(self.members.call(method, question, Requests::End).await?.first)
    }
}

/// A set of changes that etcd applies atomically, and only if every condition holds.
#[must_use]
pub(crate) struct Transaction<'a> {
    etcd: &'a Etcd,
    request: TxnRequest,
}

/// The first key of a range, and its exclusive end. If the end is empty, the range is just the first key.
type KeyRange = (Vec<u8>, Vec<u8>);

impl Transaction<'_> {
    fn only(&self, key: &str) -> KeyRange {
        (self.etcd.key(key), Vec::new())
    }

    fn compare(mut self, (key, range_end): KeyRange, result: i32, revision: i64) -> Self {
        let mod_revision = Some(revision);
        let condition = Compare { result, target: MOD_REVISION, key, mod_revision, range_end };
        self.request.compare.push(condition);
        self
    }

    /// Requires that `key` was last modified at `revision`. An absent key has the revision 0.
    pub(crate) fn if_revision(self, key: &str, revision: i64) -> Self {
        let keys = self.only(key);
        self.compare(keys, EQUAL, revision)
    }

    pub(crate) fn if_absent(self, key: &str) -> Self {
        self.if_revision(key, 0)
    }

    /// Requires that there is no key under `prefix`.
    pub(crate) fn if_none(self, prefix: &str) -> Self {
        let keys = self.etcd.range(prefix);
        self.compare(keys, EQUAL, 0)
    }

    pub(crate) fn if_present(self, key: &str) -> Self {
        let keys = self.only(key);
        self.compare(keys, GREATER, 0)
    }

    pub(crate) fn put(mut self, key: &str, value: &impl Serialize, lease: Option<Lease>) -> Self {
        let value = serde_json::to_vec(value).expect("what etcd holds is JSON");
        let put = PutRequest { key: self.etcd.key(key), value, lease: lease.map_or(0, |it| it.0) };
        self.request.success.push(RequestOp { request_put: Some(put), ..RequestOp::default() });
        self
    }

    pub(crate) fn delete(self, key: &str) -> Self {
        let keys = self.only(key);
        self.delete_range(keys)
    }

    pub(crate) fn delete_all(self, prefix: &str) -> Self {
        let keys = self.etcd.range(prefix);
        self.delete_range(keys)
    }

    fn delete_range(mut self, (key, range_end): KeyRange) -> Self {
        let request_delete_range = Some(DeleteRangeRequest { key, range_end });
        self.request.success.push(RequestOp { request_delete_range, ..RequestOp::default() });
        self
    }

    /// Runs the transaction. Returns whether the conditions held, and so the changes were made. After a retry on
    /// another member of etcd, it may return `false` although the first attempt made the changes.
    pub(crate) async fn commit(self) -> Result<bool> {
        let answer: TxnResponse = self.etcd.call(TXN, self.request).await?;
        Ok(answer.succeeded)
    }
}
