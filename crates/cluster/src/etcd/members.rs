//! gRPC calls to the members of etcd: which one is asked, and the login.
//!
//! One member is in use at a time. When it fails a call, the next takes its place, on a new connection.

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

/// Longer than an election takes.
const LIMIT: Duration = Duration::from_secs(3);
/// Finds out a member that has fallen silent on a watch. etcd hangs up on pings less than 5 s apart.
const PING_EVERY: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 256 << 20;

pub(super) struct Members {
    urls: Vec<Uri>,
    connector: Connector,
    current: Mutex<Connection>,
    login: Option<AuthenticateRequest>,
    /// What the last login gave. Every member accepts it, until it expires.
    token: tokio::sync::Mutex<Option<AsciiMetadataValue>>,
}

#[derive(Clone)]
struct Connection {
    /// Counts the moves from one member to the next, and so says which this leads to.
    turn: usize,
    url: Uri,
    grpc: Grpc<Client<Connector, tonic::body::Body>>,
}

/// A call's first answer, and the stream of those that follow.
pub(super) struct Answers<A> {
    pub(super) first: A,
    pub(super) rest: Streaming<A>,
    /// The [turn](Members::turn) of the member that gives them.
    pub(super) turn: usize,
}

/// Whether a call's requests end after the first, or stay open, as a watch needs them to.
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

    /// Changes whenever a member has failed a call.
    pub(super) fn turn(&self) -> usize {
        self.current().turn
    }

    /// Asks each member in turn, until one answers.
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
            if current.turn == member.turn {
                *current = Connection::new(&self.urls, &self.connector, member.turn + 1);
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
        // Without a token, etcd takes the name in a client's certificate for the user.
        let could_log_in = token.is_none() && self.login.is_some();
        let is_nobody = |status: &Status| could_log_in && status.code() == Code::PermissionDenied;
        match member.exchange(method, question.clone(), requests, token.clone()).await {
            Err(status) if wants_login(&status) || is_nobody(&status) => {
                let token = self.log_in(member, token).await?;
                member.exchange(method, question.clone(), requests, token).await
            }
            outcome => outcome,
        }
    }

    /// Gets a token in place of the `refused` one, unless another call has done so meanwhile.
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
                member.exchange(AUTHENTICATE, login, Requests::End, None).await?.first;
            *token = granted.token.parse().ok();
        }
        Ok(token.clone())
    }
}

impl Connection {
    fn new(urls: &[Uri], connector: &Connector, turn: usize) -> Self {
        let url = urls[turn % urls.len()].clone();
        let mut builder = Client::builder(TokioExecutor::new());
        builder.http2_only(true).timer(TokioTimer::new()).http2_keep_alive_interval(PING_EVERY);
        let grpc = Grpc::with_origin(builder.build(connector.clone()), url.clone());
        Self { turn, url, grpc: grpc.max_decoding_message_size(MAX_ANSWER) }
    }

    async fn exchange<Q, A>(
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
        // A member that is cut off from the others then says so, and ends its watches.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = token {
            request.metadata_mut().insert("token", token);
        }
        let (mut grpc, path) = (self.grpc.clone(), PathAndQuery::from_static(method));
        let mut rest = grpc.streaming(request, path, ProstCodec::default()).await?.into_inner();
        let first = rest.message().await?.ok_or_else(|| Status::unknown("it gave no answer"))?;
        if requests == Requests::End {
            // A stream that is dropped before its end is reset, and etcd limits how many may be.
            rest.message().await?;
        }
        Ok(Answers { first, rest, turn: self.turn })
    }
}

/// etcd gives two of these three refusals the code of a bad argument, so only their words tell.
fn wants_login(status: &Status) -> bool {
    let phrases = ["user name is empty", "revision of auth store is old"];
    status.code() == Code::Unauthenticated || phrases.iter().any(|it| status.message().contains(it))
}

pub(super) fn describe(status: &Status) -> String {
    std::error::Error::source(status).map_or_else(|| status.message().to_owned(), root_cause)
}

fn read_login(options: &Options) -> Result<Option<AuthenticateRequest>> {
    let Some((name, file)) = &options.login else { return Ok(None) };
    let text = std::fs::read_to_string(file)
        .map_err(|error| Error::Settings(format!("cannot read {}: {error}", file.display())))?;
    let password = text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']).to_owned();
    Ok(Some(AuthenticateRequest { name: name.clone(), password }))
}
