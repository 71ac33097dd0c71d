//! Makes gRPC calls to the members of etcd, with failover and authentication.
//!
//! One member is in use at a time. When a call to it fails, the client opens a new connection to the next member.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use axum::http::Uri;
use axum::http::uri::PathAndQuery;
use futures_util::{StreamExt, stream};
use http_client::Connector;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use prost::Message;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::messages::{AUTHENTICATE, AuthenticateRequest, AuthenticateResponse};
use crate::error::{Error, Result, root_cause};
use crate::http::{self, CONNECT_LIMIT, SILENCE_LIMIT};
use crate::options::Options;

/// The timeout for a call to one member. It is longer than a leader election takes.
const LIMIT: Duration = Duration::from_secs(3);
/// The interval between HTTP/2 pings, which detect a member that has stopped responding during a watch. etcd
/// closes the connection if pings are less than 5 s apart.
const PING_EVERY: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 256 << 20;

pub(super) struct Members {
    urls: Vec<Uri>,
    connector: Connector,
    current: Mutex<Connection>,
    login: Option<AuthenticateRequest>,
    /// The token from the last login. Every member accepts it until it expires.
    token: tokio::sync::Mutex<Option<AsciiMetadataValue>>,
}

#[derive(Clone)]
struct Connection {
    /// Increases by one at each failover. Modulo the number of members, it is the index of the connected member.
    generation: usize,
    url: Uri,
    grpc: Grpc<Client<Connector, tonic::body::Body>>,
}

/// The first response to a call, and the stream of the responses that follow.
pub(super) struct Answers<A> {
    pub(super) first: A,
    pub(super) rest: Streaming<A>,
    /// The [generation](Members::generation) of the connection on which the responses arrive.
    pub(super) generation: usize,
}

/// Whether a call's request stream ends after the first message, or stays open, as a watch requires.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Requests {
    End,
    StayOpen,
}

impl Members {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let parse = |url| Ok(http::base_url("etcd's URL", url)?.parse().expect("it was checked"));
        let urls = options.etcd.iter().map(|url| parse(url)).collect::<Result<Vec<Uri>>>()?;
        let mut tls = options.tls().config()?;
        tls.alpn_protocols = vec![b"h2".into()];
        let connector = http_client::direct(tls, CONNECT_LIMIT, Some(SILENCE_LIMIT));
        let current = Connection::new(&urls, &connector, fastrand::usize(..urls.len())).into();
        Ok(Self { urls, connector, current, login: read_login(options)?, token: None.into() })
    }

    fn current(&self) -> MutexGuard<'_, Connection> {
        self.current.lock().expect("not poisoned")
    }

    /// Returns a number that changes at each failover, that is, whenever a call to the current member has failed.
    pub(super) fn generation(&self) -> usize {
        self.current().generation
    }

    /// Tries the call on each member in turn, until one answers.
    pub(super) async fn call<Q, A>(
        &self,
        method: &'static str,
        question: Q,
        requests: Requests,
    ) -> Result<Answers<A>>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        let mut failure = String::new();
        for _ in &self.urls {
            let member = self.current().clone();
            let url = member.url.to_string();
            let url = url.trim_end_matches('/');
            failure = match timeout(LIMIT, self.ask(&member, method, &question, requests)).await {
                Ok(Ok(answers)) => return Ok(answers),
                Ok(Err(status)) => format!("{url}: {}", describe(&status)),
                Err(_) => format!("{url} does not answer"),
            };
            let mut current = self.current();
            if current.generation == member.generation {
                *current = Connection::new(&self.urls, &self.connector, member.generation + 1);
            }
        }
        Err(Error::Etcd(failure))
    }

    async fn ask<Q, A>(
        &self,
        member: &Connection,
        method: &'static str,
        question: &Q,
        requests: Requests,
    ) -> Result<Answers<A>, Status>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        let token = self.token.lock().await.clone();
        // If a call has no token, etcd takes the name in the client's certificate as the user. So a
        // permission error may only mean that this client has not logged in yet.
        let could_log_in = token.is_none() && self.login.is_some();
        let is_anonymous =
            |status: &Status| could_log_in && status.code() == Code::PermissionDenied;
        match member.send(method, question.clone(), requests, token.clone()).await {
            Err(status) if wants_login(&status) || is_anonymous(&status) => {
                let token = self.log_in(member, token).await?;
                member.send(method, question.clone(), requests, token).await
            }
            outcome => outcome,
        }
    }

    /// Logs in to replace the `refused` token, unless another call has already replaced it.
    async fn log_in(
        &self,
        member: &Connection,
        refused: Option<AsciiMetadataValue>,
    ) -> Result<Option<AsciiMetadataValue>, Status> {
        let advice = "it wants a login: set cluster.etcd_user and cluster.etcd_password_file";
        let login = self.login.clone().ok_or_else(|| Status::unauthenticated(advice))?;
        let mut token = self.token.lock().await;
        if *token == refused {
            *token = None;
            let granted: AuthenticateResponse =
                member.send(AUTHENTICATE, login, Requests::End, None).await?.first;
            *token = granted.token.parse().ok();
        }
        Ok(token.clone())
    }
}

impl Connection {
    fn new(urls: &[Uri], connector: &Connector, generation: usize) -> Self {
        let url = urls[generation % urls.len()].clone();
        let mut builder = Client::builder(TokioExecutor::new());
        builder.http2_only(true).timer(TokioTimer::new()).http2_keep_alive_interval(PING_EVERY);
        let grpc = Grpc::with_origin(builder.build(connector.clone()), url.clone());
        Self { generation, url, grpc: grpc.max_decoding_message_size(MAX_ANSWER) }
    }

    async fn send<Q, A>(
        &self,
        method: &'static str,
        question: Q,
        requests: Requests,
        token: Option<AsciiMetadataValue>,
    ) -> Result<Answers<A>, Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let more = stream::pending().take(usize::from(requests == Requests::StayOpen));
        let mut request = Request::new(stream::iter([question]).chain(more));
        // With this flag, a member that is cut off from the others fails the call and ends its watches.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = token {
            request.metadata_mut().insert("token", token);
        }
        let mut grpc = self.grpc.clone();
        let path = PathAndQuery::from_static(method);
        let mut rest = grpc.streaming(request, path, ProstCodec::default()).await?.into_inner();
        let first = rest.message().await?.ok_or_else(|| Status::unknown("it gave no answer"))?;
        if requests == Requests::End {
            // Read the stream to its end. Dropping it earlier would reset it, and etcd limits the number of
            // resets.
            rest.message().await?;
        }
        Ok(Answers { first, rest, generation: self.generation })
    }
}

/// Whether etcd refused a call for lack of a valid token. It reports two of the three such errors as
/// `InvalidArgument`, so those can only be recognised by their messages.
fn wants_login(status: &Status) -> bool {
    let phrases = ["user name is empty", "revision of auth store is old"];
    status.code() == Code::Unauthenticated || phrases.iter().any(|it| status.message().contains(it))
}

pub(super) fn describe(status: &Status) -> String {
    std::error::Error::source(status).map_or_else(|| status.message().to_owned(), root_cause)
}

fn read_login(options: &Options) -> Result<Option<AuthenticateRequest>> {
    let Some((name, file)) = &options.login else { return Ok(None) };
    let text = text_file::read(file)
        .map_err(|error| Error::Settings(format!("cannot read {}: {error}", file.display())))?;
    let password = text.trim_matches(['\r', '\n']).to_owned();
    Ok(Some(AuthenticateRequest { name: name.clone(), password }))
}
