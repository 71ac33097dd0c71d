//! Pagination of lists that are ordered by time.
//!
//! A page token holds the last item's position in that order, not an offset. So when items are added or
//! removed between two requests, no other item is skipped or repeated. A token also means the same on every
//! node of a cluster.

use api_types::NEXT_TOKEN_HEADER;
use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use orchestrator::SandboxId;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ApiError;

/// The maximum number of items in a page, which is also the default.
pub const MAX_LIMIT: usize = 100;

pub(crate) struct Paging {
    pub(crate) limit: Option<usize>,
    pub(crate) next_token: Option<String>,
}

/// The order of a list, by time.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// The oldest comes first.
    Asc,
    /// The newest comes first.
    #[default]
    Desc,
}

/// An item's position in a list: a time, and a unique name that breaks ties.
pub type Position = (Timestamp, String);

/// One page of a list. As a response, it carries the next page's token in a header.
pub struct Page<T> {
    items: Vec<T>,
    next_token: Option<String>,
}

impl Paging {
    pub(crate) fn limit(&self) -> Result<usize, ApiError> {
        match self.limit.unwrap_or(MAX_LIMIT) {
            limit @ 1..=MAX_LIMIT => Ok(limit),
            other => Err(ApiError::bad_request(format!(
                "limit must be from 1 to {MAX_LIMIT}, not {other}"
            ))),
        }
    }

    /// Decodes the page token into the position of the previous page's last item. Returns `None` for the first
    /// page, and fails with a 400 if the token is malformed.
    pub(crate) fn last(&self) -> Result<Option<Position>, ApiError> {
        let foreign = || ApiError::bad_request("nextToken is not one of this server's");
        let token = self.next_token.as_deref().filter(|token| !token.is_empty());
        token.map(|token| decode(token).ok_or_else(foreign)).transpose()
    }

    /// Like [`last`](Self::last), for a list of sandboxes.
    pub(crate) fn last_sandbox(&self) -> Result<Option<(Timestamp, SandboxId)>, ApiError> {
        Ok(self.last()?.map(|(time, id)| (time, id.as_str().into())))
    }

    /// Returns the requested page of `items`, which may be in any order.
    pub(crate) fn paginate<T>(
        &self,
        mut items: Vec<T>,
        order: Order,
        position: impl Fn(&T) -> Position,
    ) -> Result<Page<T>, ApiError> {
        let limit = self.limit()?;
        if let Some(last) = self.last()? {
            items.retain(|item| match order {
                Order::Asc => position(item) > last,
                Order::Desc => position(item) < last,
            });
        }
        Ok(Page::first(items, order, limit, false, position))
    }
}

impl From<Order> for orchestrator::Order {
    fn from(order: Order) -> Self {
        match order {
            Order::Asc => Self::OldestFirst,
            Order::Desc => Self::NewestFirst,
        }
    }
}

fn encode((time, name): &Position) -> String {
    format!("{time}~{name}")
}

fn decode(token: &str) -> Option<Position> {
    let (time, name) = token.split_once('~')?;
    Some((time.parse().ok()?, name.to_owned()))
}

impl<T> Page<T> {
    /// Sorts `items`, and keeps the first `limit`. Set `has_more` if further items exist beyond those given.
    /// An item that appears twice, as when two nodes both list a sandbox that is moving, is kept once.
    pub fn first(
        mut items: Vec<T>,
        order: Order,
        limit: usize,
        has_more: bool,
        position: impl Fn(&T) -> Position,
    ) -> Self {
        items.sort_by_cached_key(&position);
        if order == Order::Desc {
            items.reverse();
        }
        let has_more = has_more || items.len() > limit;
        // Truncate before removing duplicates. Otherwise the page could extend past the last item of one
        // node's page, and skip that node's next items.
        items.truncate(limit);
        items.dedup_by_key(|item| position(item));
        let next_token =
            if has_more { items.last().map(|last| encode(&position(last))) } else { None };
        Self { items, next_token }
    }

    /// Converts each item.
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next_token: self.next_token }
    }
}

impl<T: Serialize> IntoResponse for Page<T> {
    fn into_response(self) -> Response {
        (self.next_token.map(|token| [(NEXT_TOKEN_HEADER, token)]), Json(self.items))
            .into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(items: &[i64], order: Order, next_token: Option<String>) -> Page<i64> {
        // Pairs of items share a time.
        let place = |item: &i64| (Timestamp::from_second(item / 2).unwrap(), item.to_string());
        Paging { limit: Some(3), next_token }.paginate(items.to_vec(), order, place).unwrap()
    }

    #[test]
    fn deleting_listed_items_between_pages_skips_none() {
        let first = page(&[4, 0, 2, 1, 3, 5], Order::Asc, None);
        assert_eq!(first.items, [0, 1, 2]);
        let second = page(&[4, 3, 5], Order::Asc, first.next_token);
        assert_eq!((second.items, second.next_token), (vec![3, 4, 5], None));
    }

    fn merged(seconds: &[i64], order: Order, has_more: bool) -> (Vec<i64>, Option<String>) {
        let position = |item: &i64| (Timestamp::from_second(*item).unwrap(), item.to_string());
        let page = Page::first(seconds.to_vec(), order, 3, has_more, position);
        (page.items, page.next_token)
    }

    #[test]
    fn the_pages_of_several_nodes_merge_into_one_with_a_token_that_each_can_read() {
        let token = Some("1970-01-01T00:00:07Z~7".into());
        assert_eq!(merged(&[9, 4, 1, 8, 7], Order::Desc, false), (vec![9, 8, 7], token));
        assert_eq!(merged(&[2, 1, 3], Order::Asc, false), (vec![1, 2, 3], None));
        assert!(merged(&[2, 1, 3], Order::Asc, true).1.is_some());
    }

    #[test]
    fn a_sandbox_that_two_nodes_list_is_shown_once() {
        let (items, token) = merged(&[1, 2, 2, 3], Order::Asc, false);
        assert_eq!((items, token.is_some()), (vec![1, 2], true));
    }

    #[test]
    fn new_items_between_pages_repeat_none() {
        let first = page(&[0, 1, 2, 3, 4], Order::Desc, None);
        assert_eq!(first.items, [4, 3, 2]);
        assert_eq!(page(&[0, 1, 2, 3, 4, 5, 6], Order::Desc, first.next_token).items, [1, 0]);
    }
}
