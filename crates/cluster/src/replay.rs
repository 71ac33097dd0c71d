//! A request's body that streams as it comes, and can be sent again while little of it has been read.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, ready};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};

pub(crate) struct Replay(Arc<Mutex<Tape>>);

struct Tape {
    source: Body,
    has_ended: bool,
    recorded: Vec<Bytes>,
    /// How many more bytes may be recorded, or `None` once some were not.
    room: Option<usize>,
    /// Only the latest copy is given anything, so that an abandoned one takes nothing from it.
    copies: u32,
}

struct Copy {
    tape: Arc<Mutex<Tape>>,
    number: u32,
    /// How many of the recorded parts it has given.
    position: usize,
}

fn lock(tape: &Mutex<Tape>) -> MutexGuard<'_, Tape> {
    tape.lock().expect("not poisoned")
}

impl Replay {
    pub(crate) fn new(source: Body, limit: usize) -> Self {
        let tape =
            Tape { source, has_ended: false, recorded: Vec::new(), room: Some(limit), copies: 0 };
        Self(Arc::new(tape.into()))
    }

    /// The body from its start, unless more than the limit has been read of it.
    pub(crate) fn rewind(&self) -> Option<Body> {
        let mut tape = lock(&self.0);
        tape.room?;
        tape.copies += 1;
        Some(Body::new(Copy { tape: Arc::clone(&self.0), number: tape.copies, position: 0 }))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        lock(&self.0).room = None;
    }
}

impl HttpBody for Copy {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { tape, number, position } = self.get_mut();
        let mut tape = lock(tape);
        if tape.copies != *number {
            return Poll::Ready(Some(Err(axum::Error::new("the request has gone elsewhere"))));
        }
        if let Some(part) = tape.recorded.get(*position) {
            *position += 1;
            return Poll::Ready(Some(Ok(Frame::data(part.clone()))));
        }
        if tape.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut tape.source).poll_frame(context));
        tape.has_ended = frame.is_none();
        if let Some(frame) = &frame {
            let part = frame.as_ref().ok().and_then(Frame::data_ref);
            tape.room = tape.room.zip(part).and_then(|(room, part)| room.checked_sub(part.len()));
            match part.filter(|_| tape.room.is_some()) {
                Some(part) => tape.recorded.push(part.clone()),
                None => tape.recorded = Vec::new(),
            }
            *position = tape.recorded.len();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let tape = lock(&self.tape);
        self.position >= tape.recorded.len() && (tape.has_ended || tape.source.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let tape = lock(&self.tape);
        let recorded: usize = tape.recorded.iter().skip(self.position).map(Bytes::len).sum();
        let unread = tape.source.size_hint().exact();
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
