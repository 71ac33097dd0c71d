//! The answers that are made of every node's.

use std::collections::HashSet;

use api_types::{Cleaned, LatestMetrics, NEXT_TOKEN_HEADER, Relative};
use axum::Json;
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::Value;

use super::{Shared, parameter};
use crate::error::Result;
use crate::exchange::Exchange;

/// What a node gives if no `limit` is asked for.
const DEFAULT_LIMIT: usize = 100;

#[derive(Clone, Copy)]
pub(super) enum List {
    Sandboxes,
    Endings,
}

/// A time, and the id that breaks ties. A page's token is that of its last item, on every node alike.
type Place = (Timestamp, String);

impl List {
    fn place(self, item: &Value) -> Place {
        let time = match self {
            Self::Sandboxes => &item["startedAt"],
            Self::Endings => &item["endedAt"],
        };
        let time = time.as_str().and_then(|it| it.parse().ok()).unwrap_or_default();
        (time, item["sandboxID"].as_str().unwrap_or_default().to_owned())
    }

    /// The first `limit` of `items`, and the next page's token. `has_more` says whether any node has.
    fn cut(
        self,
        mut items: Vec<Value>,
        ascends: bool,
        limit: usize,
        has_more: bool,
    ) -> (Vec<Value>, Option<String>) {
        items.sort_by_cached_key(|item| self.place(item));
        if !ascends {
            items.reverse();
        }
        let has_more = has_more || items.len() > limit;
        // Cut first, or the page could reach past a node's last item.
        items.truncate(limit);
        // One that is moving may be on two nodes' lists.
        items.dedup_by_key(|item| self.place(item));
        let last = items.last().filter(|_| has_more).map(|item| self.place(item));
        (items, last.map(|(time, id)| format!("{time}~{id}")))
    }
}

impl Shared {
    pub(super) async fn list(&self, exchange: &Exchange, list: List) -> Result<Response> {
        let pages = self.gather::<Vec<Value>>(exchange).await?;
        let has_more = pages.iter().any(|(head, _)| head.headers.contains_key(NEXT_TOKEN_HEADER));
        let limit = match exchange.head.uri.path() {
            "/sandboxes" => usize::MAX,
            _ => {
                parameter(exchange, "limit").and_then(|it| it.parse().ok()).unwrap_or(DEFAULT_LIMIT)
            }
        };
        let ascends = parameter(exchange, "order").is_some_and(|it| it == "asc");
        let items = pages.into_iter().flat_map(|(_, items)| items).collect();
        let (items, token) = list.cut(items, ascends, limit, has_more);
        let mut page = items.into();
        self.adopt(&mut page);
        let token = token.and_then(|it| HeaderValue::try_from(it).ok());
        Ok((token.map(|it| [(NEXT_TOKEN_HEADER, it)]), Json(page)).into_response())
    }

    pub(super) async fn latest_metrics(&self, exchange: &Exchange) -> Result<Response> {
        let mut all = LatestMetrics::default();
        for (_, part) in self.gather::<LatestMetrics>(exchange).await? {
            all.sandboxes.extend(part.sandboxes);
        }
        Ok(Json(all).into_response())
    }

    pub(super) async fn clean_up(&self, exchange: &Exchange) -> Result<Response> {
        let mut all = Cleaned::default();
        for (_, part) in self.gather::<Cleaned>(exchange).await? {
            all.dry_run = part.dry_run;
            all.done.extend(part.done);
            all.failed.extend(part.failed);
        }
        Ok(Json(all).into_response())
    }

    /// Each node has every named snapshot, and the forks among its own sandboxes.
    pub(super) async fn lineage(&self, exchange: &Exchange) -> Result<Response> {
        let parts = self.gather::<Vec<Relative>>(exchange).await?;
        let (mut all, mut seen) =
            (Vec::from_iter(parts.into_iter().flat_map(|(_, part)| part)), HashSet::new());
        all.sort_by(|one, other| (one.created_at, &one.id).cmp(&(other.created_at, &other.id)));
        all.retain(|relative| seen.insert(relative.id.clone()));
        Ok(Json(all).into_response())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn cut(seconds: &[i64], ascends: bool, has_more: bool) -> (Vec<String>, Option<String>) {
        let item = |it: &i64| json!({ "startedAt": Timestamp::from_second(*it).unwrap(), "sandboxID": it.to_string() });
        let (items, token) =
            List::Sandboxes.cut(seconds.iter().map(item).collect(), ascends, 3, has_more);
        (items.iter().map(|it| List::Sandboxes.place(it).1).collect(), token)
    }

    #[test]
    fn the_pages_of_several_nodes_make_one_with_the_token_that_each_would_read() {
        let (ids, token) = cut(&[9, 4, 1, 8, 7], false, false);
        assert_eq!((ids.concat(), token.unwrap()), ("987".into(), "1970-01-01T00:00:07Z~7".into()));
        assert_eq!(cut(&[2, 1, 3], true, false), (vec!["1".into(), "2".into(), "3".into()], None));
        assert!(cut(&[2, 1, 3], true, true).1.is_some());
    }

    #[test]
    fn a_sandbox_that_two_nodes_list_is_shown_once() {
        let (ids, token) = cut(&[1, 2, 2, 3], true, false);
        assert_eq!((ids.concat(), token.is_some()), ("12".into(), true));
    }
}
