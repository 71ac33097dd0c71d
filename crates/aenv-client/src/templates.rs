//! The calls for images, templates and their builds.

use std::io;

use api_types::{
    AssignTags, AssignedTags, BuildProgress, FileUpload, MissingLayers, NewBuild, Pull, Pulled,
    Push, Pushed, RequestedBuild, StartBuild, Template, TemplateBuild, TemplateTag,
};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::Method;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;

use crate::client::encode;
use crate::transport::read_json;
use crate::{Client, Error, Result};

impl Client {
    /// Has the server make an image into a template, unless it has already done so. Follow the build's
    /// progress with [`Self::build`].
    pub async fn pull(&self, request: &Pull) -> Result<Pulled> {
        read_json(self.post("/images/pull", request).await?).await
    }

    /// Uploads a manifest, a configuration or a layer of an image that is not in a registry.
    pub async fn upload_blob(
        &self,
        digest: &str,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        self.put(&format!("/images/blobs/{}", encode(digest)), content).await
    }

    /// Returns the digests of the layers that the server lacks, for a manifest that was uploaded.
    pub async fn missing_layers(&self, request: &MissingLayers) -> Result<Vec<String>> {
        read_json(self.post("/images/missing-layers", request).await?).await
    }

    /// Publishes a template's disk as an overlaybd image.
    pub async fn push(&self, request: &Push) -> Result<Pushed> {
        read_json(self.post("/images/push", request).await?).await
    }

    /// Registers a build, which then waits to be [started](Self::start_build).
    pub async fn request_build(&self, request: &NewBuild) -> Result<RequestedBuild> {
        read_json(self.post("/v3/templates", request).await?).await
    }

    /// Uploads a tar archive of a build's files, unless the server already has an archive with this `hash`.
    pub async fn upload_files(
        &self,
        template: &str,
        hash: &str,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let asked = format!("/templates/{}/files/{}", encode(template), encode(hash));
        let FileUpload { present, url, .. } =
            read_json(self.call(Method::GET, &asked).await?).await?;
        // Use only the URL's path, so that the upload goes to this server whatever host the URL names.
        let path = url
            .rfind("/uploads/")
            .map(|at| &url[at..])
            .ok_or_else(|| Error::malformed("it has no URL to upload to"))?;
        if present { Ok(()) } else { self.put(path, content).await }
    }

    /// Sends a registered build its steps, and so starts it.
    pub async fn start_build(
        &self,
        template: &str,
        build: &str,
        request: &StartBuild,
    ) -> Result<()> {
        self.post(&format!("/v2/templates/{}/builds/{}", encode(template), encode(build)), request)
            .await
            .map(drop)
    }

    /// Returns a build's status, with a page of its log that skips the first `offset` entries.
    pub async fn build(&self, template: &str, build: &str, offset: usize) -> Result<BuildProgress> {
        let path = format!(
            "/templates/{}/builds/{}/status?logsOffset={offset}",
            encode(template),
            encode(build)
        );
        read_json(self.call(Method::GET, &path).await?).await
    }

    /// A template's builds, newest first.
    pub async fn builds(&self, template: &str) -> Result<Vec<TemplateBuild>> {
        self.all_pages(&format!("/templates/{}/builds", encode(template)), Vec::new()).await
    }

    /// Returns the name, without a tag, of the template that `name` refers to. `name` may be a template's name with
    /// or without a tag, or a pulled image's reference.
    pub async fn template_id(&self, name: &str) -> Result<String> {
        let path = format!("/templates/aliases/{}", encode(name));
        let alias: api_types::TemplateAlias =
            read_json(self.call(Method::GET, &path).await?).await?;
        Ok(alias.template_id)
    }

    /// Lists every template, ordered by name.
    pub async fn templates(&self) -> Result<Vec<Template>> {
        read_json(self.call(Method::GET, "/templates").await?).await
    }

    /// A template's tags, including those of builds that are under way.
    pub async fn tags(&self, template: &str) -> Result<Vec<TemplateTag>> {
        let path = format!("/templates/{}/tags", encode(template));
        read_json(self.call(Method::GET, &path).await?).await
    }

    /// Adds tags to a build.
    pub async fn assign_tags(&self, request: &AssignTags) -> Result<AssignedTags> {
        read_json(self.post("/templates/tags", request).await?).await
    }

    pub(crate) async fn put(
        &self,
        path: &str,
        content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    ) -> Result<()> {
        let mut headers = self.headers.clone();
        headers.remove(http::header::CONTENT_TYPE);
        let body = StreamBody::new(content.map_ok(Frame::data)).boxed_unsync();
        self.transport.stream(Method::PUT, path, headers, body).await.map(drop)
    }
}
