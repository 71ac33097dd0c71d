//! Routes the requests that go to every node, and merges the responses.

use std::collections::HashSet;

use api_e2b::gateway::{MAX_LIMIT, Merge, Order, Page, Position};
use api_types::{Cleaned, LatestMetrics, NEXT_TOKEN_HEADER, Relative};
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::{GatewayState, parameter};
use crate::error::Result;
use crate::forwarded_request::ForwardedRequest;

impl GatewayState {
    pub(super) async fn fan_out(
        &self,
        request: &ForwardedRequest,
        merge: Merge,
    ) -> Result<Response> {
        let limit = parameter(request, "limit").and_then(|it| it.parse().ok()).unwrap_or(MAX_LIMIT);
        match merge {
            Merge::SandboxPages => self.page(request, "startedAt", limit).await,
            Merge::RunningSandboxes => self.page(request, "startedAt", usize::MAX).await,
            Merge::EndingPages => self.page(request, "endedAt", limit).await,
            Merge::LatestMetrics => self.latest_metrics(request).await,
            Merge::Cleanups => self.clean_up(request).await,
            Merge::Lineages => self.lineage(request).await,
            Merge::NodeStatuses => self.nodes(request).await,
        }
    }

    /// Merges lists of sandboxes that are ordered by `time_field`. The items stay plain JSON, so that the fields
    /// of a newer node's answer pass through.
    async fn page(
        &self,
        request: &ForwardedRequest,
        time_field: &str,
        limit: usize,
    ) -> Result<Response> {
        let pages = self.gather::<Vec<Value>>(request).await?;
        let has_more = pages.iter().any(|(head, _)| head.headers.contains_key(NEXT_TOKEN_HEADER));
        let order = if parameter(request, "order").is_some_and(|it| it == "asc") {
            Order::Asc
        } else {
            Order::Desc
        };
        let items = pages.into_iter().flat_map(|(_, items)| items).collect();
        let position = |item: &Value| -> Position {
            let time = item[time_field].as_str().and_then(|it| it.parse().ok()).unwrap_or_default();
            (time, item["sandboxID"].as_str().unwrap_or_default().to_owned())
        };
        let page = Page::first(items, order, limit, has_more, position).map(|mut item| {
            self.note_sandboxes(&mut item);
            item
        });
        Ok(page.into_response())
    }

    async fn latest_metrics(&self, request: &ForwardedRequest) -> Result<Response> {
        let mut all = LatestMetrics::default();
        for (_, part) in self.gather::<LatestMetrics>(request).await? {
            all.sandboxes.extend(part.sandboxes);
        }
        Ok(Json(all).into_response())
    }

    async fn clean_up(&self, request: &ForwardedRequest) -> Result<Response> {
        let mut all = Cleaned::default();
        for (_, part) in self.gather::<Cleaned>(request).await? {
            all.dry_run = part.dry_run;
            all.done.extend(part.done);
            all.failed.extend(part.failed);
        }
        Ok(Json(all).into_response())
    }

    /// Merges the nodes' lineages and removes duplicates. Each node lists every named snapshot, but only its
    /// own sandboxes and their forks.
    async fn lineage(&self, request: &ForwardedRequest) -> Result<Response> {
        let parts = self.gather::<Vec<Relative>>(request).await?;
        let mut all = Vec::from_iter(parts.into_iter().flat_map(|(_, part)| part));
        let mut seen = HashSet::new();
        all.sort_by(|one, other| (one.created_at, &one.id).cmp(&(other.created_at, &other.id)));
        all.retain(|relative| seen.insert(relative.id.clone()));
        Ok(Json(all).into_response())
    }
}
