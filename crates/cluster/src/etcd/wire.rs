//! etcd's answers. Bytes are base64, 64-bit numbers are strings, and what has its default is left out.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The fields of every kind of answer.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Answer {
    pub(super) header: Header,
    pub(super) kvs: Vec<KeyValue>,
    pub(super) more: bool,
    pub(super) succeeded: bool,
    pub(super) responses: Vec<Operation>,
    #[serde(rename = "ID", deserialize_with = "number")]
    pub(super) lease: i64,
    #[serde(rename = "TTL", deserialize_with = "number")]
    pub(super) seconds: i64,
    pub(super) events: Vec<Event>,
    pub(super) canceled: bool,
    /// One message of a stream.
    pub(super) result: Option<Box<Answer>>,
    /// Text, or in a stream an object with a `message`.
    error: Option<Value>,
    /// In place of that, from etcd 3.6 on.
    message: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Header {
    #[serde(deserialize_with = "number")]
    pub(super) revision: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct KeyValue {
    #[serde(deserialize_with = "bytes")]
    pub(super) key: Vec<u8>,
    #[serde(deserialize_with = "bytes")]
    pub(super) value: Vec<u8>,
    #[serde(deserialize_with = "number")]
    pub(super) mod_revision: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Operation {
    pub(super) response_range: Answer,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Event {
    #[serde(rename = "type")]
    pub(super) kind: String,
    pub(super) kv: KeyValue,
}

pub(super) fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

/// Gives an answer, or what it says has gone wrong.
pub(super) fn parse(json: &[u8]) -> Result<Answer, String> {
    let foreign =
        || format!("this is not etcd 3.4 or later: {:.100}", String::from_utf8_lossy(json).trim());
    let answer: Answer = serde_json::from_slice(json).map_err(|_| foreign())?;
    match answer.error.as_ref().or(answer.message.as_ref()) {
        Some(error) => Err(error.get("message").unwrap_or(error).to_string()),
        None if answer.header.revision == 0 && answer.result.is_none() => Err(foreign()),
        None => Ok(answer),
    }
}

fn number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)
}
