//! The part of etcd's API that a cluster uses, through the JSON gateway that it has had since 3.4.
//!
//! The gRPC clients need `protoc` to build, and the server must build with Rust and a C compiler alone.
//!
//! Keys are relative to the cluster's prefix, and every read is linearizable. A request that one member
//! fails goes to the next, so a transaction that says `false` may have been beaten by its own first try.

mod watch;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

pub(crate) use self::watch::Change;
use self::wire::{Answer, KeyValue, encode};
use crate::error::{Error, Result};
use crate::http::{self, Http};
use crate::options::Options;

/// Longer than an election takes.
const LIMIT: Duration = Duration::from_secs(3);
const PAGE: usize = 2000;

#[derive(Clone)]
pub(crate) struct Etcd {
    http: Http,
    urls: Arc<[String]>,
    /// Counts the moves from one member to the next, and so says which is in use.
    turn: Arc<AtomicUsize>,
    prefix: Arc<str>,
}

pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) value: Vec<u8>,
    /// Of its last change.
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
    pub(crate) fn new(options: &Options, http: Http) -> Result<Self> {
        let urls = options.etcd.iter().map(|url| http::base_url("etcd's URL", url));
        let urls: Arc<[String]> = urls.collect::<Result<_>>()?;
        let turn = AtomicUsize::new(fastrand::usize(..urls.len())).into();
        Ok(Self { http, urls, turn, prefix: format!("/aenv/{}/", options.name).into() })
    }

    fn key(&self, key: &str) -> String {
        encode(format!("{}{key}", self.prefix))
    }

    /// `prefix` ends in a slash.
    fn range(&self, prefix: &str) -> Value {
        let end = format!("{}0", prefix.trim_end_matches('/'));
        json!({ "key": self.key(prefix), "range_end": self.key(&end) })
    }

    fn entry(&self, found: KeyValue) -> Entry {
        let key = String::from_utf8_lossy(found.key.get(self.prefix.len()..).unwrap_or_default());
        Entry { key: key.into_owned(), value: found.value, revision: found.mod_revision }
    }

    pub(crate) async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let mut answer = self.call("kv/range", &json!({ "key": self.key(key) })).await?;
        Ok(answer.kvs.pop().map(|it| self.entry(it)))
    }

    /// Reads them at one instant.
    pub(crate) async fn get_both(&self, keys: [&str; 2]) -> Result<[Option<Entry>; 2]> {
        let reads = keys.map(|key| json!({ "request_range": { "key": self.key(key) } }));
        let mut found =
            self.call("kv/txn", &json!({ "success": reads })).await?.responses.into_iter();
        Ok([(); 2].map(|()| Some(self.entry(found.next()?.response_range.kvs.pop()?))))
    }

    /// All under `prefix` as it was at one revision, and that revision.
    pub(crate) async fn list(&self, prefix: &str) -> Result<(Vec<Entry>, i64)> {
        let (mut request, mut entries, mut revision) = (self.range(prefix), Vec::new(), None);
        request["limit"] = PAGE.into();
        loop {
            let page = self.call("kv/range", &request).await?;
            let revision = *revision.get_or_insert(page.header.revision);
            let after =
                page.kvs.last().filter(|_| page.more).map(|it| [&it.key[..], &[0]].concat());
            entries.extend(page.kvs.into_iter().map(|it| self.entry(it)));
            let Some(after) = after else { return Ok((entries, revision)) };
            (request["key"], request["revision"]) =
                (encode(after).into(), revision.to_string().into());
        }
    }

    /// What follows `prefix` in each key under it.
    pub(crate) async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let (entries, _) = self.list(prefix).await?;
        Ok(entries
            .into_iter()
            .filter_map(|it| Some(it.key.strip_prefix(prefix)?.to_owned()))
            .collect())
    }

    pub(crate) fn transaction(&self) -> Transaction<'_> {
        Transaction { etcd: self, conditions: Vec::new(), changes: Vec::new() }
    }

    pub(crate) async fn grant(&self, time: Duration) -> Result<Lease> {
        Ok(Lease(self.call("lease/grant", &json!({ "TTL": time.as_secs() })).await?.lease))
    }

    /// Says `false` if it has run out.
    pub(crate) async fn renew(&self, lease: Lease) -> Result<bool> {
        let answer = self.call("lease/keepalive", &json!({ "ID": lease.0.to_string() })).await?;
        let result = answer.result.ok_or_else(|| Error::Etcd("it did not renew a lease".into()))?;
        Ok(result.seconds > 0)
    }

    async fn call(&self, path: &str, request: &Value) -> Result<Answer> {
        let (first, mut failure) = (self.turn.load(Ordering::Relaxed), String::new());
        for turn in first..first + self.urls.len() {
            let url = &self.urls[turn % self.urls.len()];
            let exchange = async {
                let (head, body) = self.post(url, path, request).await?.into_parts();
                wire::parse(&http::read(url, body).await?).map_err(|cause| {
                    Error::Etcd(format!("{url} answered {}: {cause}", head.status))
                })
            };
            failure = match timeout(LIMIT, exchange).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(Error::Etcd(cause))) => cause,
                Ok(Err(Error::Broken { cause, .. })) => format!("{url} broke off: {cause}"),
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("{url} does not answer"),
            };
            self.turn.fetch_max(turn + 1, Ordering::Relaxed);
        }
        Err(Error::Etcd(failure))
    }

    async fn post(&self, url: &str, path: &str, body: &Value) -> Result<Response> {
        // A member that is cut off from the others then says so, and ends its watches.
        let request =
            Request::post(format!("/v3/{path}")).header("grpc-metadata-hasleader", "true");
        self.http.send(url, request.body(Body::from(body.to_string())).expect("a valid path")).await
    }
}

/// Changes that are all made if every condition holds, and else none.
#[must_use]
pub(crate) struct Transaction<'a> {
    etcd: &'a Etcd,
    conditions: Vec<Value>,
    changes: Vec<Value>,
}

impl Transaction<'_> {
    fn compare(mut self, key: &str, result: &str, revision: i64) -> Self {
        let (key, revision) = (self.etcd.key(key), revision.to_string());
        self.conditions.push(
            json!({ "key": key, "target": "MOD", "result": result, "mod_revision": revision }),
        );
        self
    }

    /// A key that is absent has the revision 0.
    pub(crate) fn if_revision(self, key: &str, revision: i64) -> Self {
        self.compare(key, "EQUAL", revision)
    }

    pub(crate) fn if_absent(self, key: &str) -> Self {
        self.if_revision(key, 0)
    }

    /// That no key is under `prefix`.
    pub(crate) fn if_none(mut self, prefix: &str) -> Self {
        let mut condition = self.etcd.range(prefix);
        (condition["target"], condition["result"]) = ("MOD".into(), "EQUAL".into());
        condition["mod_revision"] = "0".into();
        self.conditions.push(condition);
        self
    }

    pub(crate) fn if_present(self, key: &str) -> Self {
        self.compare(key, "GREATER", 0)
    }

    pub(crate) fn put(mut self, key: &str, value: &impl Serialize, lease: Option<Lease>) -> Self {
        let value = encode(serde_json::to_vec(value).expect("what etcd holds is JSON"));
        let (key, lease) = (self.etcd.key(key), lease.map_or(0, |it| it.0).to_string());
        self.changes.push(json!({ "request_put": { "key": key, "value": value, "lease": lease } }));
        self
    }

    pub(crate) fn delete(mut self, key: &str) -> Self {
        self.changes.push(json!({ "request_delete_range": { "key": self.etcd.key(key) } }));
        self
    }

    pub(crate) fn delete_all(mut self, prefix: &str) -> Self {
        self.changes.push(json!({ "request_delete_range": self.etcd.range(prefix) }));
        self
    }

    /// Says whether the conditions held.
    pub(crate) async fn commit(self) -> Result<bool> {
        let request = json!({ "compare": self.conditions, "success": self.changes });
        Ok(self.etcd.call("kv/txn", &request).await?.succeeded)
    }
}
