//! Sends a guest what a blocking writer makes, as it is made.

use std::io::{self, ErrorKind, Write};

use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::error::{Error, Result};

const BUFFER: usize = 256 << 10;

pub(super) type Archive = ReaderStream<DuplexStream>;

/// `send` must drop the stream when it returns. `action` completes "cannot …", if `write` fails.
pub(super) async fn piped<F: Future<Output = Result<()>>>(
    action: String,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    send: impl FnOnce(Archive) -> F,
) -> Result<()> {
    let (ours, theirs) = tokio::io::duplex(BUFFER);
    let mut output = io::BufWriter::with_capacity(BUFFER, SyncIoBridge::new(theirs));
    let writing =
        tokio::task::spawn_blocking(move || write(&mut output).and_then(|()| output.flush()));
    let sent = send(ReaderStream::with_capacity(ours, BUFFER)).await;
    // Whichever side failed first made the other fail too.
    match writing.await.map_err(io::Error::other).flatten() {
        Err(source) if sent.is_ok() || source.kind() != ErrorKind::BrokenPipe => {
            Err(Error::Io { action, source })
        }
        _ => sent,
    }
}
