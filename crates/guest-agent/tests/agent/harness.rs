//! An agent for each test, and a client that speaks raw JSON, so that tests pin the wire form.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, Request, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use envd_client::Client;
use envd_proto::connect::{self, Code, Decoder, Frame};
use envd_proto::control::Init;
use envd_proto::process;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

pub(crate) const KEY: &str = "control key";
pub(crate) const TOKEN: &str = "token";

pub(crate) type Headers<'a> = &'a [(&'a str, &'a str)];

pub(crate) struct Envd {
    address: SocketAddr,
    /// The sandbox's default working directory.
    pub(crate) dir: TempDir,
}

impl Envd {
    pub(crate) fn uninitialized() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(|| guest_agent::serve(listener));
        Self { address, dir: TempDir::new().unwrap() }
    }

    pub(crate) async fn start() -> Self {
        let envd = Self::uninitialized();
        envd.client().await.init(KEY, &envd.identity(TOKEN)).await.unwrap();
        envd
    }

    pub(crate) fn identity(&self, token: &str) -> Init {
        let mut init = Init::new("box".into(), "base".into(), token.into(), vec![7; 32]);
        init.default_user = Some(rustix::process::geteuid().as_raw().to_string());
        init.default_workdir = Some(self.dir.path().to_str().unwrap().into());
        init
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) async fn client(&self) -> Client {
        Client::over(TcpStream::connect(self.address).await.unwrap()).await.unwrap()
    }

    /// Sends a request on a new connection, with the token unless `headers` has another.
    async fn send(
        &self,
        verb: &str,
        uri: &str,
        headers: Headers<'_>,
        body: Body,
    ) -> Response<Incoming> {
        let stream = TokioIo::new(TcpStream::connect(self.address).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let head = Request::builder().method(verb).uri(uri).header("host", "envd");
        let all = headers.iter().chain(&[("x-access-token", TOKEN)]);
        let request = all.fold(head, |head, &(name, value)| head.header(name, value)).body(body);
        soon(sender.send_request(request.unwrap())).await.unwrap()
    }

    pub(crate) async fn http(
        &self,
        verb: &str,
        uri: &str,
        headers: Headers<'_>,
        body: impl Into<Body>,
    ) -> Answer {
        let (head, body) = self.send(verb, uri, headers, body.into()).await.into_parts();
        let body = soon(body.collect()).await.unwrap().to_bytes();
        Answer { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub(crate) async fn call(&self, path: &str, request: Value) -> Result<Value, Code> {
        let json = [("content-type", "application/json")];
        let answer = self.http("POST", path, &json, request.to_string()).await;
        if answer.status == 200 {
            return Ok(answer.json());
        }
        let error: connect::Error = serde_json::from_value(answer.json()).unwrap();
        assert_eq!(answer.status, error.code.http_status());
        Err(error.code)
    }

    pub(crate) async fn stream(
        &self,
        path: &str,
        headers: Headers<'_>,
        requests: &[Value],
    ) -> Events {
        let headers = [headers, &[("content-type", "application/connect+json")]].concat();
        let body: Vec<u8> = requests.iter().flat_map(|m| connect::encode(m).unwrap()).collect();
        let response = self.send("POST", path, &headers, body.into()).await;
        assert_eq!(response.status(), 200);
        Events { body: response.into_body(), decoder: Decoder::new(1 << 20) }
    }

    /// Starts a process, and returns its selector and the events after its start.
    pub(crate) async fn launch(&self, headers: Headers<'_>, request: Value) -> (Value, Events) {
        let mut events = self.stream(process::START, headers, &[request]).await;
        (events.message().await["event"]["start"].take(), events)
    }

    /// Connects to a process, and returns the events after its start.
    pub(crate) async fn follow(&self, headers: Headers<'_>, process: &Value) -> Events {
        let mut events =
            self.stream(process::CONNECT, headers, &[json!({"process": process})]).await;
        assert!(events.message().await["event"]["start"]["pid"].is_u64());
        events
    }

    pub(crate) async fn listed(&self) -> Vec<Value> {
        let list = self.call(process::LIST, json!({})).await.unwrap();
        list["processes"].as_array().unwrap().iter().map(|p| json!({"pid": p["pid"]})).collect()
    }
}

pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Answer {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub(crate) struct Events {
    body: Incoming,
    decoder: Decoder,
}

/// The rest of a process's stream.
#[derive(Default)]
pub(crate) struct Transcript {
    /// Standard output, or the terminal's.
    pub(crate) output: Vec<u8>,
    pub(crate) end: Value,
}

impl Events {
    /// The next frame, or `None` if the connection broke.
    pub(crate) async fn next(&mut self) -> Option<Frame<Value>> {
        loop {
            if let Some(frame) = self.decoder.next_frame().unwrap() {
                return Some(frame);
            }
            self.decoder.push(&soon(self.body.frame()).await?.ok()?.into_data().unwrap());
        }
    }

    pub(crate) async fn message(&mut self) -> Value {
        match self.next().await {
            Some(Frame::Message(message)) => message,
            other => panic!("expected a message, got {other:?}"),
        }
    }

    pub(crate) async fn finish(mut self) -> Result<Transcript, Code> {
        let mut transcript = Transcript::default();
        loop {
            let mut event = match self.next().await.expect("the connection broke") {
                Frame::Message(mut message) => message["event"].take(),
                Frame::End(outcome) => return outcome.map(|()| transcript).map_err(|e| e.code),
            };
            if let Some(data) = event["data"]["stdout"].as_str().or(event["data"]["pty"].as_str()) {
                transcript.output.extend(STANDARD.decode(data).unwrap());
            }
            transcript.end = event["end"].take();
        }
    }
}

/// A request to run `script` without a login shell's noise.
pub(crate) fn sh(script: &str) -> Value {
    json!({"process": {"cmd": "sh", "args": ["-c", script]}})
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("timed out")
}

pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// Starts a process that writes for ever, and waits until it blocks because nobody reads its stream.
pub(crate) async fn stalled_flood(envd: &Envd) -> (Value, Events) {
    let (process, events) = envd.launch(&[], sh("exec yes")).await;
    let io = format!("/proc/{}/io", process["pid"]);
    let mut last = String::new();
    let mut unchanged = 0;
    until(async || {
        let written = std::fs::read_to_string(&io).unwrap();
        unchanged = if written == last { unchanged + 1 } else { 0 };
        last = written;
        unchanged == 30
    })
    .await;
    (process, events)
}
