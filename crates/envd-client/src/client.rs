//! One HTTP/1.1 connection to envd, carrying one call at a time.

use bytes::Bytes;
use envd_proto::connect::{self, Code, Empty};
use envd_proto::control::{self, Clock, Init, InitReply, InitRequest};
use envd_proto::report::{self, Report};
use futures_util::{Stream, TryStreamExt};
use http::header::{CONTENT_TYPE, HOST};
use http::{Request, Response, request};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;

pub(crate) const MAX_UNARY_ANSWER: usize = 16 << 10;

type Body = UnsyncBoxBody<Bytes, std::io::Error>;

/// A connection to envd. Dropping it closes the socket.
#[derive(Debug)]
pub struct Client {
    driver: AbortOnDropHandle<hyper::Result<TcpStream>>,
    sender: http1::SendRequest<Body>,
}

impl Client {
    /// Makes a client for the envd at the other end of `stream`.
    pub async fn over(stream: TcpStream) -> Result<Self, Error> {
        stream.set_nodelay(true).map_err(Error::Socket)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        let driver = async { Ok(connection.without_shutdown().await?.io.into_inner()) };
        Ok(Self { sender, driver: AbortOnDropHandle::new(tokio::spawn(driver)) })
    }

    /// Returns the underlying connection, ready for any other request. No call may be in progress.
    pub async fn into_stream(self) -> Result<TcpStream, Error> {
        drop(self.sender);
        Ok(self.driver.await.map_err(|error| Error::Socket(error.into()))??)
    }

    /// Gives the guest its identity, entropy and the time. envd drops all its other connections.
    ///
    /// The call is safe to repeat. The first such call after boot also sets the control key, which all later
    /// control calls must present.
    pub async fn init(&mut self, control_key: &str, init: &Init) -> Result<InitReply, Error> {
        let request = InitRequest::new(init.clone());
        self.control(control::INIT, control_key, &request, MAX_UNARY_ANSWER).await
    }

    /// Sets the guest's clock to this machine's time, plus any offset by which the workload has stepped that
    /// clock.
    pub async fn set_clock(&mut self, control_key: &str) -> Result<(), Error> {
        let Empty {} =
            self.control(control::CLOCK, control_key, &Clock::now(), MAX_UNARY_ANSWER).await?;
        Ok(())
    }

    /// Returns the guest's resource usage, and as many of the events numbered above `after` as fit in a report.
    /// envd discards the events up to and including `after`.
    ///
    /// Fails with [`Error::TooLarge`] if the report exceeds the protocol's limits.
    pub async fn report(&mut self, control_key: &str, after: u64) -> Result<Report, Error> {
        let mut request = report::Request::default();
        request.after = after;
        let report: Report =
            self.control(control::REPORT, control_key, &request, report::MAX_REPORT).await?;
        let fits = |event: &report::Event| {
            let fields = event.fields.iter().map(|(name, value)| name.len() + value.len());
            event.source.len() <= 16
                && event.message.len() + fields.sum::<usize>() <= report::MAX_EVENT_TEXT
        };
        if report.events.len() <= report::MAX_EVENTS && report.events.iter().all(fits) {
            Ok(report)
        } else {
            Err(Error::TooLarge { limit: report::MAX_EVENT_TEXT })
        }
    }

    /// Has the guest flush its caches. Returns once everything that the guest had written is on its disk.
    pub async fn flush(&mut self, control_key: &str) -> Result<(), Error> {
        let Empty {} =
            self.control(control::FLUSH, control_key, &Empty {}, MAX_UNARY_ANSWER).await?;
        Ok(())
    }

    /// Has the guest free its clean caches, which gives their memory back to the host.
    pub async fn reclaim(&mut self, control_key: &str) -> Result<(), Error> {
        let Empty {} =
            self.control(control::RECLAIM, control_key, &Empty {}, MAX_UNARY_ANSWER).await?;
        Ok(())
    }

    /// Returns the guest's signs of activity, from which the caller can decide whether the guest is idle.
    pub async fn activity(&mut self, control_key: &str) -> Result<report::Activity, Error> {
        self.control(control::ACTIVITY, control_key, &Empty {}, MAX_UNARY_ANSWER).await
    }

    /// Asks how many background jobs a pause would hold up.
    pub async fn jobs(&mut self, control_key: &str) -> Result<report::Jobs, Error> {
        self.control(control::JOBS, control_key, &Empty {}, MAX_UNARY_ANSWER).await
    }

    /// Has the guest's programs trust a certificate authority.
    pub async fn trust(
        &mut self,
        control_key: &str,
        trust: &control::Trust,
    ) -> Result<control::TrustReply, Error> {
        self.control(control::TRUST, control_key, trust, MAX_UNARY_ANSWER).await
    }

    pub(crate) async fn control<T: DeserializeOwned>(
        &mut self,
        path: &str,
        key: &str,
        request: &impl Serialize,
        limit: usize,
    ) -> Result<T, Error> {
        let head = post(path, connect::UNARY_CONTENT_TYPE).header(control::KEY_HEADER, key);
        let answer = self.send(head, serde_json::to_vec(request)?.into()).await?;
        Ok(serde_json::from_slice(&collect(answer, limit).await?)?)
    }

    /// Sends a request, and returns the body of a successful answer.
    pub(crate) async fn send(
        &mut self,
        head: request::Builder,
        body: Bytes,
    ) -> Result<Incoming, Error> {
        let body = Full::new(body).map_err(|never| match never {}).boxed_unsync();
        Ok(self.exchange(head.body(body)?).await?.into_body())
    }

    /// Makes a control call whose `message` is in the query string, so that `content` can be its body.
    pub(crate) async fn control_with_content(
        &mut self,
        path: &str,
        key: &str,
        message: &impl Serialize,
        content: impl Stream<Item = std::io::Result<Bytes>> + Send + 'static,
    ) -> Result<Response<Incoming>, Error> {
        let query = serde_json::to_vec(message)?;
        let target = format!("{path}?{}", percent_encode(&query, NON_ALPHANUMERIC));
        let head = post(&target, "application/octet-stream").header(control::KEY_HEADER, key);
        self.exchange(head.body(StreamBody::new(content.map_ok(Frame::data)).boxed_unsync())?).await
    }

    async fn exchange(&mut self, request: Request<Body>) -> Result<Response<Incoming>, Error> {
        self.sender.ready().await?;
        let response = self.sender.send_request(request).await?;
        if response.status().is_success() { Ok(response) } else { Err(refusal(response).await) }
    }
}

/// Reads the error from the response to a failed call.
pub(crate) async fn refusal(response: Response<Incoming>) -> Error {
    let unknown = Code::Unknown.because(format!("status {}", response.status()));
    match collect(response.into_body(), MAX_UNARY_ANSWER).await {
        Ok(body) => serde_json::from_slice(&body).unwrap_or(unknown).into(),
        Err(error) => error,
    }
}

pub(crate) fn post(path: &str, content_type: &str) -> request::Builder {
    Request::post(path)
        .header(HOST, "envd")
        .header(CONTENT_TYPE, content_type)
        .header("connect-protocol-version", "1")
}

pub(crate) async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>, Error> {
    Ok(body.frame().await.transpose()?.and_then(|frame| frame.into_data().ok()))
}

pub(crate) async fn collect(mut body: Incoming, limit: usize) -> Result<Vec<u8>, Error> {
    let mut answer = Vec::new();
    while let Some(chunk) = next_chunk(&mut body).await? {
        if answer.len() + chunk.len() > limit {
            return Err(Error::TooLarge { limit });
        }
        answer.extend_from_slice(&chunk);
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use envd_proto::process::{self, Event, EventResponse};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;
    use crate::run::MAX_OUTPUT;

    /// A client whose peer answers the first request with `status` and `body`.
    async fn answered_with(status: u16, body: Vec<u8>) -> Client {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(async move {
            let (mut peer, _) = listener.accept().await?;
            peer.read_u8().await?;
            let head = format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n", body.len());
            peer.write_all(&[head.into_bytes(), body].concat()).await?;
            peer.read_to_end(&mut Vec::new()).await
        });
        Client::over(stream).await.unwrap()
    }

    #[tokio::test]
    async fn oversized_answers_are_errors() {
        let mut client = answered_with(200, vec![b' '; MAX_UNARY_ANSWER + 1]).await;
        assert!(matches!(client.set_clock("key").await, Err(Error::TooLarge { .. })));

        let mut client = answered_with(200, b"\0\xff\xff\xff\xff".into()).await;
        assert!(matches!(client.run("token", None, "").await, Err(Error::Frame(_))));

        let event = Event::Data(process::Output::Stderr(vec![0; MAX_OUTPUT / 32]));
        let flood = connect::encode(&EventResponse { event }).unwrap().repeat(33);
        let result = answered_with(200, flood).await.run("token", None, "").await;
        assert!(matches!(result, Err(Error::TooLarge { limit: MAX_OUTPUT })));
    }

    #[tokio::test]
    async fn the_stream_that_it_gives_back_is_still_open() {
        let mut client = answered_with(200, b"{}".into()).await;
        client.set_clock("key").await.unwrap();
        client.into_stream().await.unwrap().write_all(b"more").await.unwrap();
    }

    #[tokio::test]
    async fn a_stream_without_an_exit_is_not_a_success() {
        let mut client = answered_with(200, connect::encode_end(Ok(())).unwrap().into()).await;
        assert!(matches!(client.run("token", None, "").await, Err(Error::NoExit)));
    }

    #[tokio::test]
    async fn a_guests_message_cannot_forge_log_lines() {
        let refusal = serde_json::to_vec(&Code::Internal.because("a\n\x1bb")).unwrap();
        let error = answered_with(500, refusal).await.set_clock("key").await.unwrap_err();
        assert_eq!(error.to_string(), "envd refused the call: a  b");
    }
}
