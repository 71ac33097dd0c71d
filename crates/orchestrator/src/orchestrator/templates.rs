//! What can be asked of a node about images, templates and their builds.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use futures_util::Stream;
use image_oci::{Digest, Login, Reference};
use jiff::Timestamp;
use snapshot_repo::Name;
use template_builder::{Build, BuildEntry, NewBuild, Pull, Recipe, Shape, Upload, Version};
use uuid::Uuid;

use super::Orchestrator;
use crate::error::Result;

impl Orchestrator {
    /// Records a build, which then waits for its [recipe](Self::start_build).
    pub async fn request_build(&self, request: NewBuild) -> Result<Build> {
        Ok(self.0.builder.builds.request(request).await?)
    }

    /// Queues a requested build. Once the build has succeeded, its tags name the result. Starting
    /// it again does nothing.
    pub async fn start_build(&self, template: &str, id: Uuid, recipe: Recipe) -> Result<()> {
        let template = template.to_owned();
        self.operate("start_build", |parts| async move {
            Ok(parts.builder.builds.start(&template, id, recipe).await?)
        })
        .await
    }

    /// Returns a build, with up to `limit` entries of its log from `offset` on.
    pub async fn build(
        &self,
        template: &str,
        id: Uuid,
        offset: usize,
        limit: usize,
    ) -> Result<(Build, Vec<BuildEntry>)> {
        Ok(self.0.builder.builds.status(template, id, offset, limit).await?)
    }

    /// Returns the builds of a template that this node was asked for in the last day, in no particular order.
    pub async fn builds(&self, template: &str) -> Result<Vec<Build>> {
        Ok(self.0.builder.builds.of_template(template).await?)
    }

    /// Returns the name under which an image is kept, and starts a build unless the image is there already.
    pub async fn pull(&self, pull: Pull) -> Result<(Name, Option<Build>)> {
        self.operate("pull", |parts| async move { Ok(parts.builder.builds.pull(pull).await?) })
            .await
    }

    /// Returns the layers of an uploaded manifest that are neither converted nor uploaded yet.
    pub async fn missing_layers(&self, manifest: Digest, shape: Shape) -> Result<Vec<Digest>> {
        Ok(self.0.builder.builds.missing_layers(manifest, shape).await?)
    }

    /// Whether this node has received `upload`. If so, asking keeps the upload for another hour.
    pub fn has_upload(&self, upload: Upload) -> bool {
        self.0.builder.uploads.has(upload)
    }

    /// Stores `content` as `upload`, whole or not at all.
    pub async fn upload(
        &self,
        upload: Upload,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        Ok(self.0.builder.uploads.receive(upload, content).await?)
    }

    /// Publishes the disk of a template or snapshot as an overlaybd image, and returns that image's digest.
    pub async fn push(
        &self,
        template: &str,
        to: Reference,
        logins: BTreeMap<String, Login>,
    ) -> Result<Digest> {
        let template = template.to_owned();
        self.operate("push", |parts| async move {
            Ok(parts
                .tasks
                .unless_closing(parts.builder.pusher.push(&template, &to, logins))
                .await??)
        })
        .await
    }

    /// Describes every template and named snapshot, in no particular order.
    pub async fn all_versions(&self) -> Result<Vec<Version>> {
        Ok(self.0.builder.templates.list(|_| true).await?)
    }

    /// Like `all_versions`, but leaves out the snapshots that were taken of sandboxes.
    pub async fn template_versions(&self) -> Result<Vec<Version>> {
        Ok(self.0.builder.templates.list(|tag| tag.sandbox.is_none()).await?)
    }

    /// Describes a template's tags, in no particular order. If `with_builds` is set, its builds are included.
    pub async fn versions(&self, template: &str, with_builds: bool) -> Result<Vec<Version>> {
        Ok(self.0.builder.templates.versions(template, with_builds).await?)
    }

    /// Describes what a sandbox would start from, if it were created with the name `template`.
    pub async fn version(&self, template: &str) -> Result<Version> {
        Ok(self.0.builder.templates.describe(template).await?)
    }

    /// Adds `tags` to the version that `target` names. The new tags belong to the same template.
    pub async fn assign_tags(&self, target: &str, tags: Vec<String>) -> Result<Version> {
        let target = target.to_owned();
        self.operate("tag", |parts| async move {
            Ok(parts.builder.templates.assign_tags(&target, &tags).await?)
        })
        .await
    }

    /// Removes those of `tags` that a template has.
    pub async fn remove_tags(&self, template: &str, tags: &[String]) -> Result<()> {
        Ok(self.0.builder.templates.remove_tags(template, tags).await?)
    }

    /// How many creates have asked for a template since this node was opened, and when the last one did.
    /// Returns `None` if none has, or if the count was dropped to make room for more recent templates.
    pub fn starts_of(&self, template: &str) -> Option<(u64, Timestamp)> {
        self.0.builder.templates.starts_of(template)
    }
}
