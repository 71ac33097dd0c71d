//! The API's calls. Ids, names and filters are percent-encoded, so that no argument can select another route.

use std::collections::BTreeMap;

use api_types::{
    API_KEY_HEADER, Collect, Connect, Diff, Fork, ForkResult, Garbage, LogEntries, LogEntry,
    NEXT_TOKEN_HEADER, NewSandbox, NewSnapshot, Node, Pause, Relative, Rollback, Sandbox,
    SandboxDetail, SetTimeout, Snapshot, State,
};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::envd::Envd;
use crate::transport::{Response, Transport, read_json, secret, to_json};
use crate::{Command, Credentials, Error, Events, Process, Result};

/// A client for one server's API. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) transport: Transport,
    pub(crate) headers: HeaderMap,
}

/// Which sandboxes to list. By default, all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Only those in this state.
    pub state: Option<State>,
    /// Only those with all of these labels.
    pub metadata: BTreeMap<String, String>,
    /// Only those that came from this template or snapshot.
    pub template: Option<String>,
}

/// How to compare two filesystems.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// The folder to look in. By default that is the root.
    pub path: Option<String>,
    /// Whether to also compare the contents of files whose size and timestamps are the same.
    pub read_all: bool,
}

impl Client {
    /// Makes a client. It does not connect until its first call.
    pub fn new(credentials: &Credentials) -> Result<Self> {
        let mut headers = HeaderMap::new();
        headers.insert(API_KEY_HEADER, secret("API key", &credentials.api_key)?);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ok(Self { transport: Transport::new(credentials.url.clone())?, headers })
    }

    /// Returns how the server runs sandboxes: its VM engine, and how it exports disks to the VMs.
    pub async fn node(&self) -> Result<Node> {
        read_json(self.call(Method::GET, "/node").await?).await
    }

    /// Starts a sandbox from a template or a snapshot.
    pub async fn create(&self, request: &NewSandbox) -> Result<Sandbox> {
        read_json(self.post("/v2/sandboxes", request).await?).await
    }

    /// Looks up a sandbox by its whole id.
    pub async fn get(&self, id: &str) -> Result<SandboxDetail> {
        read_json(self.call(Method::GET, &sandbox_path(id, "")).await?).await
    }

    /// Looks up a sandbox by its id, or by a unique prefix of its id. An empty prefix matches nothing.
    pub async fn find(&self, prefix: &str) -> Result<SandboxDetail> {
        if prefix.is_empty() {
            return Err(Error::NoSuchSandbox(String::new()));
        }
        match self.get(prefix).await {
            Err(Error::Api { status: 404, .. }) => {}
            outcome => return outcome,
        }
        let mut matches = self.list(&Filter::default()).await?;
        matches.retain(|listed| listed.sandbox.sandbox_id.starts_with(prefix));
        match &matches[..] {
            [] => Err(Error::NoSuchSandbox(prefix.to_owned())),
            // Fetch the sandbox again, because a list leaves out the access tokens.
            [only] => self.get(&only.sandbox.sandbox_id).await,
            many => Err(Error::Ambiguous { prefix: prefix.to_owned(), count: many.len() }),
        }
    }

    /// Lists every sandbox that matches `filter`, newest first.
    pub async fn list(&self, filter: &Filter) -> Result<Vec<SandboxDetail>> {
        let parts = [
            word_query("state", filter.state),
            metadata_query(&filter.metadata),
            word_query("template", filter.template.as_ref()),
        ];
        self.all_pages("/v2/sandboxes", parts.into_iter().flatten().collect()).await
    }

    /// Saves a running sandbox and stops its VM. Fails with the status 409 if the sandbox is already paused.
    pub async fn pause(&self, id: &str, request: &Pause) -> Result<()> {
        self.post(&sandbox_path(id, "/pause"), request).await.map(drop)
    }

    /// Keeps a sandbox running for at least the request's timeout, and resumes it if it is paused.
    pub async fn connect(&self, id: &str, request: &Connect) -> Result<Sandbox> {
        read_json(self.post(&sandbox_path(id, "/connect"), request).await?).await
    }

    /// Sets a running sandbox's deadline to the request's timeout from now, whether that is sooner or later
    /// than before.
    pub async fn set_timeout(&self, id: &str, request: &SetTimeout) -> Result<()> {
        self.post(&sandbox_path(id, "/timeout"), request).await.map(drop)
    }

    /// Starts copies of a sandbox. Each copy succeeds or fails independently.
    pub async fn fork(&self, id: &str, request: &Fork) -> Result<Vec<Result<Sandbox>>> {
        let response = self.post(&sandbox_path(id, "/fork"), request).await?;
        let children = read_json::<Vec<_>>(response).await?.into_iter().map(|child| match child {
            ForkResult::Sandbox(sandbox) => Ok(sandbox),
            ForkResult::Error(it) => Err(Error::api(it)),
        });
        Ok(children.collect())
    }

    /// A sandbox's log, oldest first, from `since` milliseconds after the Unix epoch.
    pub async fn log(&self, id: &str, since: i64) -> Result<Vec<LogEntry>> {
        let path = format!("/v2{}?cursor={since}", sandbox_path(id, "/logs"));
        Ok(read_json::<LogEntries>(self.call(Method::GET, &path).await?).await?.logs)
    }

    /// Ends a sandbox for good, whether it runs or is paused.
    pub async fn delete(&self, id: &str) -> Result<()> {
        self.call(Method::DELETE, &sandbox_path(id, "")).await.map(drop)
    }

    /// Ends a sandbox, and leaves the volumes that it is the writer of as they were before it.
    pub async fn delete_and_discard_writes(&self, id: &str) -> Result<()> {
        self.call(Method::DELETE, &sandbox_path(id, "?discardWrites=true")).await.map(drop)
    }

    /// Saves a sandbox's state as a named snapshot, from which other sandboxes can start.
    pub async fn snapshot(&self, id: &str, request: &NewSnapshot) -> Result<Snapshot> {
        read_json(self.post(&sandbox_path(id, "/snapshots"), request).await?).await
    }

    /// Every named snapshot, newest first.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.all_pages("/snapshots", Vec::new()).await
    }

    /// Deletes a template or a snapshot, given as `name` or `name:tag`, or a pulled image. A name without a tag
    /// deletes every tag and build of that name.
    pub async fn delete_snapshot(&self, name: &str) -> Result<()> {
        self.call(Method::DELETE, &format!("/templates/{}", encode(name))).await.map(drop)
    }

    /// Rolls a sandbox back to a snapshot.
    pub async fn roll_back(&self, id: &str, request: &Rollback) -> Result<()> {
        self.post(&sandbox_path(id, "/rollback"), request).await.map(drop)
    }

    /// Lists every snapshot, fork point and sandbox with its parent, oldest first.
    pub async fn lineage(&self) -> Result<Vec<Relative>> {
        read_json(self.call(Method::GET, "/lineage").await?).await
    }

    /// The files that differ between two sandboxes or snapshots.
    pub async fn diff(&self, from: &str, to: &str, how: &Comparison) -> Result<Diff> {
        let [from, to, path] = [from, to, how.path.as_deref().unwrap_or("/")].map(encode);
        let read_all = how.read_all;
        let query = format!("/diff?from={from}&to={to}&path={path}&readAll={read_all}");
        read_json(self.call(Method::GET, &query).await?).await
    }

    /// Deletes the files in the repository that nothing refers to.
    pub async fn collect_garbage(&self, request: &Collect) -> Result<Garbage> {
        read_json(self.post("/repository/gc", request).await?).await
    }

    /// Starts `command` in a running sandbox. `sandbox` must include its access token, which [`Self::list`]
    /// leaves out.
    ///
    /// The process has no time limit, and keeps running if both [`Process`] and [`Events`] are dropped.
    pub async fn spawn(&self, sandbox: &Sandbox, command: Command) -> Result<(Process, Events)> {
        let envd = Envd::new(self.transport.clone(), sandbox, command.user.as_deref())?;
        command.start(envd).await
    }

    pub(crate) async fn all_pages<T: DeserializeOwned>(
        &self,
        path: &str,
        query: Vec<String>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        let mut page = query.clone();
        loop {
            let response = self.call(Method::GET, &format!("{path}?{}", page.join("&"))).await?;
            let next = response.headers().get(NEXT_TOKEN_HEADER).map(encode);
            items.extend(read_json::<Vec<T>>(response).await?);
            let Some(next) = next else { return Ok(items) };
            page = [&query[..], &[format!("nextToken={next}")]].concat();
        }
    }

    pub(crate) async fn call(&self, method: Method, path: &str) -> Result<Response> {
        self.transport.send(method, path, self.headers.clone(), Bytes::new()).await
    }

    pub(crate) async fn post(&self, path: &str, body: &impl Serialize) -> Result<Response> {
        self.transport.send(Method::POST, path, self.headers.clone(), to_json(body)?).await
    }
}

/// Formats a string or a unit enum variant as the query parameter `name`. Returns `None` if there is no value.
pub(crate) fn word_query(name: &str, value: Option<impl Serialize>) -> Option<String> {
    Some(format!("{name}={}", encode(serde_json::to_value(value).ok()?.as_str()?)))
}

/// Formats the `metadata` parameter as E2B does. Each key and value is percent-encoded, the pairs are
/// form-encoded, and the whole form is encoded again as the parameter's value.
pub(crate) fn metadata_query(metadata: &BTreeMap<String, String>) -> Option<String> {
    let field = |text| encode(encode(text));
    let form: Vec<_> = metadata.iter().map(|(k, v)| format!("{}={}", field(k), field(v))).collect();
    word_query("metadata", (!form.is_empty()).then(|| form.join("&")))
}

pub(crate) fn sandbox_path(id: &str, action: &str) -> String {
    format!("/sandboxes/{}{action}", encode(id))
}

pub(crate) fn encode(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), NON_ALPHANUMERIC).to_string()
}
