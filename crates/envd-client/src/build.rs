//! The calls of [`envd_proto::build`].

use std::io;
use std::ops::Range;

use bytes::Bytes;
use envd_proto::build::{self, Destination, Sources, Task, Work};
use envd_proto::{connect, control};
use futures_util::{Stream, TryStreamExt};
use http_body_util::BodyExt;
use serde::Serialize;

use crate::client::{MAX_UNARY_ANSWER, collect, post};
use crate::{Client, Error};

impl Client {
    /// Applies an OCI layer, given as a plain tar archive, to the disk of a blank guest: one that has not
    /// mounted its disk as its root. Any other guest refuses the call.
    pub async fn apply_layer(
        &mut self,
        control_key: &str,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), Error> {
        self.upload(build::APPLY_LAYER, control_key, &connect::Empty {}, archive).await
    }

    /// Unpacks a tar archive in the guest.
    pub async fn copy_in(
        &mut self,
        control_key: &str,
        to: &Destination,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), Error> {
        self.upload(build::COPY_IN, control_key, to, archive).await
    }

    /// Packs the files of `sources` into an archive for another guest's [`copy_in`](Self::copy_in).
    /// The returned stream works only while this connection is open.
    pub async fn copy_out(
        &mut self,
        control_key: &str,
        sources: &Sources,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>, Error> {
        let head = post(build::COPY_OUT, connect::UNARY_CONTENT_TYPE)
            .header(control::KEY_HEADER, control_key);
        let answer = self.send(head, serde_json::to_vec(sources)?.into()).await?;
        Ok(answer.into_data_stream().map_err(io::Error::other))
    }

    /// Returns the byte ranges of the disk that its filesystem does not use. The guest must be blank, which
    /// means that it has not mounted the disk as its root.
    pub async fn unused_space(&mut self, control_key: &str) -> Result<Vec<Range<u64>>, Error> {
        const MAX_ANSWER: usize = 64 << 20;
        self.control(build::UNUSED_SPACE, control_key, &connect::Empty {}, MAX_ANSWER).await
    }

    /// Measures what the containers of these processes have done, or the whole guest if there are none.
    pub async fn work(&mut self, control_key: &str, pids: &[u32]) -> Result<Work, Error> {
        self.control(build::WORK, control_key, &pids, MAX_UNARY_ANSWER).await
    }

    /// Runs a task. Returns the answer if the task is a yes-or-no question, such as `Exists`, and `true`
    /// otherwise.
    pub async fn task(&mut self, control_key: &str, task: &Task) -> Result<bool, Error> {
        self.control(build::TASK, control_key, task, MAX_UNARY_ANSWER).await
    }

    async fn upload(
        &mut self,
        path: &str,
        key: &str,
        message: &impl Serialize,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<(), Error> {
        let answer = self.control_with_content(path, key, message, archive).await?;
        collect(answer.into_body(), MAX_UNARY_ANSWER).await.map(drop)
    }
}
