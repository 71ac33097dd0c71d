//! The calls of [`envd_proto::volume`].

use std::io;

use bytes::Bytes;
use envd_proto::connect::Empty;
use envd_proto::volume::{self, Call, Mount};
use futures_util::Stream;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;

use crate::client::{MAX_UNARY_ANSWER, collect, next_chunk};
use crate::{Client, Error};

/// The most bytes of an answer in JSON.
const MAX_LISTING: usize = 64 << 20;

/// The answer to an operation on a volume. It can be read only while its client is open.
pub struct VolumeAnswer {
    /// The file's length, or about that of the archive, if it is one of those.
    pub expected_length: Option<u64>,
    body: Incoming,
}

impl VolumeAnswer {
    /// Reads an answer that is JSON.
    pub async fn parse<T: DeserializeOwned>(self) -> Result<T, Error> {
        Ok(serde_json::from_slice(&collect(self.body, MAX_LISTING).await?)?)
    }

    /// Returns the next part of a file or an archive, or `None` once all of it has arrived.
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        next_chunk(&mut self.body).await
    }
}

impl Client {
    /// Has the guest mount a volume.
    pub async fn mount(&mut self, control_key: &str, mount: &Mount) -> Result<(), Error> {
        let Empty {} = self.control(volume::MOUNT, control_key, mount, MAX_UNARY_ANSWER).await?;
        Ok(())
    }

    /// Does an operation on a volume that the guest has not mounted. `content` is empty unless the operation takes any.
    pub async fn operate_on_volume(
        &mut self,
        control_key: &str,
        call: &Call,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<VolumeAnswer, Error> {
        let answer = self.control_with_content(volume::OPERATE, control_key, call, content).await?;
        let length = answer.headers().get(volume::LENGTH_HEADER);
        let expected_length = length.and_then(|text| text.to_str().ok()?.parse().ok());
        Ok(VolumeAnswer { expected_length, body: answer.into_body() })
    }
}
