//! A request body that is streamed as it arrives, but can be sent again from the start as long as no more
//! than a limit has been read.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};

pub(crate) struct Replay(Arc<Mutex<Buffer>>);

struct Buffer {
    source: Body,
    has_ended: bool,
    recorded: Vec<Bytes>,
    /// How many more bytes may be recorded, or `None` once recording has stopped and the body cannot be replayed.
    room: Option<usize>,
    /// How many copies of the body `rewind` has returned, which is also the number of the latest copy. Only the
    /// latest may read, so that an abandoned copy cannot consume data that the latest needs.
    copies: u32,
}

struct ReplayBody {
    buffer: Arc<Mutex<Buffer>>,
    number: u32,
    /// How many of the recorded chunks this copy has returned.
    position: usize,
}

fn lock(buffer: &Mutex<Buffer>) -> MutexGuard<'_, Buffer> {
    buffer.lock().expect("not poisoned")
}

impl Replay {
    pub(crate) fn new(source: Body, limit: usize) -> Self {
        let buffer =
            Buffer { source, has_ended: false, recorded: Vec::new(), room: Some(limit), copies: 0 };
        Self(Arc::new(buffer.into()))
    }

    /// Returns a body that reads from the start, or `None` if more than the limit has been read. The bodies
    /// that earlier calls returned can no longer be read.
    pub(crate) fn rewind(&self) -> Option<Body> {
        let mut buffer = lock(&self.0);
        buffer.room?;
        buffer.copies += 1;
        Some(Body::new(ReplayBody {
            buffer: Arc::clone(&self.0),
            number: buffer.copies,
            position: 0,
        }))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        lock(&self.0).room = None;
    }
}

impl HttpBody for ReplayBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { buffer, number, position } = self.get_mut();
        let mut buffer = lock(buffer);
        if buffer.copies != *number {
            return Poll::Ready(Some(Err(axum::Error::new("the request has gone elsewhere"))));
        }
        if let Some(part) = buffer.recorded.get(*position) {
            *position += 1;
            return Poll::Ready(Some(Ok(Frame::data(part.clone()))));
        }
        if buffer.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut buffer.source).poll_frame(context));
        buffer.has_ended = frame.is_none();
        if let Some(frame) = &frame {
            let part = frame.as_ref().ok().and_then(Frame::data_ref);
            buffer.room =
                buffer.room.zip(part).and_then(|(room, part)| room.checked_sub(part.len()));
            match part {
                Some(part) if buffer.room.is_some() => buffer.recorded.push(part.clone()),
                _ => buffer.recorded = Vec::new(),
            }
            *position = buffer.recorded.len();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let buffer = lock(&self.buffer);
        self.position >= buffer.recorded.len()
            && (buffer.has_ended || buffer.source.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let buffer = lock(&self.buffer);
        let recorded: usize = buffer.recorded.iter().skip(self.position).map(Bytes::len).sum();
        let unread = buffer.source.size_hint().exact();
        unread.map_or_else(SizeHint::new, |unread| SizeHint::with_exact(unread + recorded as u64))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::BodyExt;

    use super::*;

    fn replay(limit: usize) -> Replay {
        let parts = ["ab", "cd", "ef"].map(Ok::<_, std::io::Error>);
        Replay::new(Body::from_stream(stream::iter(parts)), limit)
    }

    async fn all_of(body: Body) -> Bytes {
        body.collect().await.unwrap().to_bytes()
    }

    #[tokio::test]
    async fn a_body_that_was_partly_read_is_whole_again_and_its_old_copy_gets_no_more() {
        let replay = replay(6);
        let mut first = replay.rewind().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = replay.rewind().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(all_of(second).await, "abcdef");
        assert_eq!(all_of(replay.rewind().unwrap()).await, "abcdef");
    }

    #[tokio::test]
    async fn a_long_body_passes_whole_but_only_once() {
        let replay = replay(3);
        assert_eq!(all_of(replay.rewind().unwrap()).await, "abcdef");
        assert!(replay.rewind().is_none());
    }
}
