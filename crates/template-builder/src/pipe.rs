//! Streams the output of a blocking writer to a guest.

use std::io::{self, ErrorKind, Write};

use sandbox_model::IoError;
use tokio::io::DuplexStream;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::error::Result;

const BUFFER: usize = 256 << 10;

pub(crate) type Archive = ReaderStream<DuplexStream>;

/// Runs `write` on a blocking thread, and gives its output to `send`, which must drop the stream when it
/// returns. If `write` fails, `action` completes the message "cannot …".
pub(crate) async fn piped<F: Future<Output = Result<()>>>(
    action: &str,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    send: impl FnOnce(Archive) -> F,
) -> Result<()> {
    let (ours, theirs) = tokio::io::duplex(BUFFER);
    let mut output = io::BufWriter::with_capacity(BUFFER, SyncIoBridge::new(theirs));
    let writing =
        tokio::task::spawn_blocking(move || write(&mut output).and_then(|()| output.flush()));
    let sent = send(ReaderStream::with_capacity(ours, BUFFER)).await;
    // The side that failed first made the other fail too, so report the first.
    match writing.await.map_err(io::Error::other).flatten() {
        Err(source) if sent.is_ok() || source.kind() != ErrorKind::BrokenPipe => {
            Err(IoError::new(action, source).into())
        }
        _ => sent,
    }
}
