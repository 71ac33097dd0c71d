//! Pages of a list that is ordered by time.
//!
//! A token holds the last item's place in that order, not a count. So items that come and go between
//! two requests make no other item be skipped or repeated.

use api_types::NEXT_TOKEN_HEADER;
use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ApiError;

const MAX_LIMIT: usize = 100;

pub(crate) struct Paging {
    pub(crate) limit: Option<usize>,
    pub(crate) next_token: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Order {
    Asc,
    #[default]
    Desc,
}

/// A time, and a unique name that breaks ties.
type Place = (Timestamp, String);

pub(crate) struct Page<T> {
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

    /// The place of the last page's last item.
    pub(crate) fn last(&self) -> Result<Option<Place>, ApiError> {
        let foreign = || ApiError::bad_request("nextToken is not one of this server's");
        let token = self.next_token.as_deref().filter(|token| !token.is_empty());
        token.map(|token| decode(token).ok_or_else(foreign)).transpose()
    }

    pub(crate) fn cut<T>(
        &self,
        mut items: Vec<T>,
        order: Order,
        place: impl Fn(&T) -> Place,
    ) -> Result<Page<T>, ApiError> {
        let limit = self.limit()?;
        if let Some(last) = self.last()? {
            items.retain(
                |item| if order == Order::Asc { place(item) > last } else { place(item) < last },
            );
        }
        items.sort_by_cached_key(&place);
        if order == Order::Desc {
            items.reverse();
        }
        let next_token = (items.len() > limit).then(|| encode(&place(&items[limit - 1])));
        items.truncate(limit);
        Ok(Page { items, next_token })
    }
}

fn encode((time, name): &Place) -> String {
    format!("{time}~{name}")
}

fn decode(token: &str) -> Option<Place> {
    let (time, name) = token.split_once('~')?;
    Some((time.parse().ok()?, name.to_owned()))
}

impl<T> Page<T> {
    pub(crate) fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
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
        Paging { limit: Some(3), next_token }.cut(items.to_vec(), order, place).unwrap()
    }

    #[test]
    fn deleting_listed_items_between_pages_skips_none() {
        let first = page(&[4, 0, 2, 1, 3, 5], Order::Asc, None);
        assert_eq!(first.items, [0, 1, 2]);
        let second = page(&[4, 3, 5], Order::Asc, first.next_token);
        assert_eq!((second.items, second.next_token), (vec![3, 4, 5], None));
    }

    #[test]
    fn new_items_between_pages_repeat_none() {
        let first = page(&[0, 1, 2, 3, 4], Order::Desc, None);
        assert_eq!(first.items, [4, 3, 2]);
        assert_eq!(page(&[0, 1, 2, 3, 4, 5, 6], Order::Desc, first.next_token).items, [1, 0]);
    }
}
