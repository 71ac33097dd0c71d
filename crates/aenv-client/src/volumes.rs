//! The calls for volumes. Each takes a volume's name or its id.

use std::io;

use api_types::{EXPECTED_LENGTH_HEADER, NewMount, NewVolume, Volume, VolumeEntry, VolumeUpdate};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::Method;
use http_body_util::BodyExt;

use crate::client::{encode, sandbox_path};
use crate::transport::{read_json, to_json};
use crate::{Client, Error, Result};

impl Client {
    /// Creates a volume.
    pub async fn create_volume(&self, request: &NewVolume) -> Result<Volume> {
        read_json(self.post("/volumes", request).await?).await
    }

    /// Lists every volume, in the order of their names.
    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        read_json(self.call(Method::GET, "/volumes").await?).await
    }

    /// Looks up a volume.
    pub async fn volume(&self, volume: &str) -> Result<Volume> {
        read_json(self.call(Method::GET, &volume_path(volume)).await?).await
    }

    /// Changes a volume's settings.
    pub async fn update_volume(&self, volume: &str, request: &VolumeUpdate) -> Result<Volume> {
        let path = volume_path(volume);
        let sent =
            self.transport.send(Method::PATCH, &path, self.headers.clone(), to_json(request)?);
        read_json(sent.await?).await
    }

    /// Deletes a volume that no sandbox uses.
    pub async fn delete_volume(&self, volume: &str) -> Result<()> {
        self.call(Method::DELETE, &volume_path(volume)).await.map(drop)
    }

    /// Mounts a volume read-only in the running sandbox `id`.
    pub async fn attach_volume(&self, id: &str, request: &NewMount) -> Result<()> {
        self.post(&sandbox_path(id, "/volumes"), request).await.map(drop)
    }

    /// Describes what is at `path` in a volume.
    pub async fn volume_entry(&self, volume: &str, path: &str) -> Result<VolumeEntry> {
        read_json(self.call(Method::GET, &content_path(volume, "path", path)).await?).await
    }

    /// Unpacks a tar archive into `folder` in a volume. The volume gets all of it or nothing.
    pub async fn unpack_into_volume(
        &self,
        volume: &str,
        folder: &str,
        archive: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        self.put(&content_path(volume, "archive", folder), archive).await
    }

    /// Reads what is at and under `path` in a volume, as a tar archive. Also returns about how long that is.
    pub async fn pack_from_volume(
        &self,
        volume: &str,
        path: &str,
    ) -> Result<(impl Stream<Item = Result<Bytes>> + Send + use<>, Option<u64>)> {
        let response = self.call(Method::GET, &content_path(volume, "archive", path)).await?;
        let length = response.headers().get(EXPECTED_LENGTH_HEADER);
        let length = length.and_then(|text| text.to_str().ok()?.parse().ok());
        let archive = response.into_body().into_data_stream();
        Ok((archive.map_err(|error| Error::Broken(error.into())), length))
    }
}

fn volume_path(volume: &str) -> String {
    format!("/volumes/{}", encode(volume))
}

fn content_path(volume: &str, route: &str, path: &str) -> String {
    format!("/volumecontent/{}/{route}?path={}", encode(volume), encode(path))
}
