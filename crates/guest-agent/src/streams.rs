//! Lets blocking code read the body of a control call, or write that of its answer.

use std::io::{self, BufReader, BufWriter, Read, Write};

use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use crate::error::{Context, Result, invalid};
use crate::runtime::blocking;

const BUFFER: usize = 256 << 10;

/// Parses the message of a call whose body is a stream. The message is its query string, as percent-encoded JSON.
pub(crate) fn message_in_query<T: DeserializeOwned>(request: &Request) -> Result<T> {
    let query = percent_encoding::percent_decode_str(request.uri().query().unwrap_or_default());
    serde_json::from_slice(&Vec::from_iter(query)).map_err(invalid)
}

/// Wraps a request's body in a blocking reader, for use off the event loop.
pub(crate) fn reader_of(request: Request) -> impl Read + Send + 'static {
    let chunks = request.into_body().into_data_stream().map_err(io::Error::other);
    // A small buffer saves the small reads a trip through the runtime, and a large read bypasses it.
    BufReader::new(SyncIoBridge::new(StreamReader::new(chunks)))
}

/// Starts `write` on a thread that may block, and returns a body with all that it writes.
pub(crate) fn body_written_by(
    write: impl FnOnce(&mut (dyn Write + Send)) -> Result<()> + Send + 'static,
) -> Body {
    let (ours, theirs) = tokio::io::duplex(BUFFER);
    let mut output = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(theirs));
    let writing =
        blocking(move || write(&mut output).and_then(|()| output.flush().doing("send the answer")));
    // If writing fails, end the body with an error. That breaks the connection, so the host cannot mistake a
    // part of the body for all of it.
    let end = async { writing.await.map(|()| Bytes::new()).map_err(io::Error::other) };
    Body::from_stream(ReaderStream::with_capacity(ours, BUFFER).chain(stream::once(end)))
}
