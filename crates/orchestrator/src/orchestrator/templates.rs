//! What can be asked of a node about images, templates and their builds.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use futures_util::Stream;
use image_oci::{Digest, Login, Reference};
use jiff::Timestamp;
use snapshot_repo::Name;
use uuid::Uuid;

use super::Orchestrator;
use crate::build::{self, Build, BuildEntry, NewBuild, Pull, Recipe, Shape, Upload};
use crate::error::{Error, Result};
use crate::names;
use crate::templates::{self, Version};

impl Orchestrator {
    /// Notes a build, which waits for its [recipe](Self::start_build).
    pub async fn request_build(&self, request: NewBuild) -> Result<Build> {
        build::request(&self.node, request).await
    }

    /// Queues a build. Its tags move once it has succeeded. Starting it again does nothing.
    pub async fn start_build(&self, template: &str, id: Uuid, recipe: Recipe) -> Result<()> {
        let template = template.to_owned();
        self.operate("start_build", |node| async move {
            build::start(&node, &template, id, recipe).await
        })
        .await
    }

    /// A build, with up to `limit` entries of its log from `offset` on.
    pub async fn build(
        &self,
        template: &str,
        id: Uuid,
        offset: usize,
        limit: usize,
    ) -> Result<(Build, Vec<BuildEntry>)> {
        build::status(&self.node, template, id, offset, limit).await
    }

    /// The builds of a template that this node was asked for in the last day, in no particular order.
    pub async fn builds(&self, template: &str) -> Result<Vec<Build>> {
        build::of_template(&self.node, template).await
    }

    /// Gives the name under which an image is kept, and a build unless it is there already.
    pub async fn pull(&self, pull: Pull) -> Result<(Name, Option<Build>)> {
        self.operate("pull", |node| async move { build::pull(&node, pull).await }).await
    }

    /// The layers of an uploaded manifest that are neither converted nor uploaded yet.
    pub async fn missing_layers(&self, manifest: Digest, shape: Shape) -> Result<Vec<Digest>> {
        build::missing_layers(&self.node, manifest, shape).await
    }

    /// Whether an upload is here. If so, it stays for another hour.
    pub fn has_upload(&self, upload: Upload) -> bool {
        build::has_upload(&self.node, upload)
    }

    /// Takes an upload, whole or not at all.
    pub async fn upload(
        &self,
        upload: Upload,
        content: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<()> {
        build::receive(&self.node, upload, content).await
    }

    /// Publishes the disk of a template or snapshot as an overlaybd image, and gives that one's digest.
    pub async fn push(
        &self,
        template: &str,
        to: Reference,
        logins: BTreeMap<String, Login>,
    ) -> Result<Digest> {
        let template = template.to_owned();
        self.operate("push", |node| async move {
            node.closing
                .run_until_cancelled(build::push(&node, &template, &to, logins))
                .await
                .ok_or(Error::ShuttingDown)?
        })
        .await
    }

    /// What every name refers to, in no particular order.
    pub async fn all_versions(&self) -> Result<Vec<Version>> {
        templates::all(&self.node, |_| true).await
    }

    /// The same, without the snapshots that were taken of sandboxes.
    pub async fn template_versions(&self) -> Result<Vec<Version>> {
        templates::all(&self.node, |tag| tag.sandbox.is_none()).await
    }

    /// A template's tags, and `with_builds` its builds too, in no particular order.
    pub async fn versions(&self, template: &str, with_builds: bool) -> Result<Vec<Version>> {
        match template.parse::<Name>() {
            Ok(name) if name.template() == template => {
                templates::versions(&self.node, &name, with_builds).await
            }
            _ => Ok(Vec::new()),
        }
    }

    /// What a sandbox would start from, given `template`.
    pub async fn version(&self, template: &str) -> Result<Version> {
        for name in names::meanings(template) {
            if let Some(version) = templates::look_up(&self.node, &name).await? {
                return Ok(version);
            }
        }
        Err(Error::NoSuchTemplate(template.to_owned()))
    }

    /// Gives what `target` names further tags of its template.
    pub async fn assign_tags(&self, target: &str, tags: Vec<String>) -> Result<Version> {
        let target = target.to_owned();
        self.operate("tag", |node| async move { templates::assign(&node, &target, &tags).await })
            .await
    }

    /// Removes those of `tags` that a template has.
    pub async fn remove_tags(&self, template: &str, tags: &[String]) -> Result<()> {
        let Some(any) = self.versions(template, false).await?.pop() else {
            return Err(Error::NoSuchTemplate(template.to_owned()));
        };
        let doomed = templates::tagged(&any.tag.name, tags)?;
        names::remove(&self.node, &any.tag.name, |name| doomed.contains(name)).await.map(drop)
    }

    /// How often a template was asked for since this node was opened, and when last.
    pub fn starts_of(&self, template: &str) -> Option<(u64, Timestamp)> {
        self.node.builds.starts_of(template)
    }
}
