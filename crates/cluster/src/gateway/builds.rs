//! The requests about templates and images.
//!
//! What is built is in the repository, for every node. But a build, and what was uploaded for it, is on
//! one. So all requests with the same name go to the same node, and a build is looked for if it is not there.

use axum::http::StatusCode;
use axum::response::Response;
use serde_json::Value;

use super::delivery::{To, answerer, has_json, read_json, with_json};
use super::{Shared, parameter};
use crate::error::Result;
use crate::exchange::Exchange;

/// The blobs of an image that is in no registry are sent without its name.
pub(super) const LOCAL_IMAGES: To<'static> = To::Key("local images");

fn without_tag(name: &str) -> &str {
    name.split(':').next().unwrap_or(name)
}

impl Shared {
    /// `rest` is the path after `templates`.
    pub(super) async fn about_template(
        &self,
        exchange: &Exchange,
        rest: &[&str],
        body: &Value,
    ) -> Result<Response> {
        let in_body =
            ["name", "alias", "target"].into_iter().find_map(|field| body[field].as_str());
        let name = match rest {
            [] | ["tags"] => in_body,
            ["aliases", name] | [name, ..] => Some(*name),
        };
        let to = name.map_or(To::Any, |name| To::Key(without_tag(name)));
        match rest {
            [_, "builds", build, ..] => self.about_build(exchange, to, build).await,
            [_, "files", _] => self.link_to_upload(exchange, to).await,
            _ => self.note_build(self.deliver(exchange, to).await?).await,
        }
    }

    pub(super) async fn pull(&self, exchange: &Exchange, body: &Value) -> Result<Response> {
        let to = match body["manifest"].is_null() {
            true => To::Key(body["image"].as_str().unwrap_or_default()),
            false => LOCAL_IMAGES,
        };
        self.note_build(self.deliver(exchange, to).await?).await
    }

    async fn note_build(&self, answer: Response) -> Result<Response> {
        let node = answerer(&answer).filter(|_| answer.status() == StatusCode::ACCEPTED);
        let Some(node) = node.filter(|_| has_json(&answer)) else { return Ok(answer) };
        let (head, body) = read_json::<Value>(answer).await?;
        if let Some(build) = body["buildID"].as_str() {
            self.locations.note(&format!("build {build}"), &node.id);
        }
        Ok(with_json(head, &body))
    }

    async fn about_build(
        &self,
        exchange: &Exchange,
        usual: To<'_>,
        build: &str,
    ) -> Result<Response> {
        let key = format!("build {build}");
        let known = self
            .locations
            .get(&key)
            .filter(|it| self.calls.directory.members().nodes.contains_key(it));
        let mut answer = self.deliver(exchange, known.as_deref().map_or(usual, To::Node)).await?;
        if answer.status() == StatusCode::NOT_FOUND {
            let _turn = self.searches.acquire().await;
            let mut answers = self.deliver_to_all(exchange).await?.into_iter();
            answer = answers.find(|it| it.status() != StatusCode::NOT_FOUND).unwrap_or(answer);
        }
        if let Some(node) = answerer(&answer).filter(|_| answer.status().is_success()) {
            self.locations.note(&key, &node.id);
        }
        Ok(answer)
    }

    /// The URL has no template in it, so it is given the node.
    async fn link_to_upload(&self, exchange: &Exchange, to: To<'_>) -> Result<Response> {
        let answer = self.deliver(exchange, to).await?;
        let Some(node) = answerer(&answer).filter(|_| has_json(&answer)) else { return Ok(answer) };
        let (head, mut link) = read_json::<api_types::FileUpload>(answer).await?;
        link.url = format!("{}&node={}", link.url, node.id);
        Ok(with_json(head, &link))
    }

    pub(super) async fn upload(&self, exchange: &Exchange) -> Result<Response> {
        self.deliver(exchange, parameter(exchange, "node").as_deref().map_or(To::Any, To::Node))
            .await
    }
}
