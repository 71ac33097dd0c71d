//! A secret, and the rules for its name, its value and its metadata.
//!
//! A secret's id and its randomized token each end with its name. So either finds the secret with one read.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandbox_model::random;
use sandbox_net::Placeholder;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const ID_PREFIX: &str = "sec_";
const MAX_NAME: usize = 128;
const MAX_VALUE: usize = 16 << 10;
const MAX_ENTRIES: usize = 32;
const MAX_KEY: usize = 128;
const MAX_ENTRY: usize = 1024;
const MAX_METADATA: usize = 8192;

/// A secret's labels. They are not encrypted.
pub type Metadata = BTreeMap<String, String>;

/// A secret that is to be created.
#[non_exhaustive]
pub struct NewSecret {
    /// Up to 128 letters, digits, `-` and `_`. Letter case makes no difference.
    pub name: String,
    /// Up to 16 KiB.
    pub value: String,
    /// Its labels.
    pub metadata: Metadata,
    /// Whether it gets a placeholder that cannot be guessed, in place of one with its name.
    pub is_randomized: bool,
}

impl NewSecret {
    /// A secret with no metadata, whose placeholder has its name.
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            metadata: Metadata::new(),
            is_randomized: false,
        }
    }
}

/// All about a secret but its value. This is a stored format: fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Secret {
    /// Its id, which starts with `sec_`.
    pub id: String,
    /// Its name, in lower case.
    pub name: String,
    /// 1 at first, and one more after each update.
    pub version: u32,
    /// Its labels.
    pub metadata: Metadata,
    /// When it was created.
    pub created_at: Timestamp,
    /// When it got its present value.
    pub updated_at: Timestamp,
    token: Option<String>,
}

impl Secret {
    pub(crate) fn new(new: &NewSecret) -> Result<Self> {
        let name = new.name.to_ascii_lowercase();
        if !is_name(&name) {
            return Err(Error::Invalid(format!(
                "a secret's name has 1 to {MAX_NAME} letters, digits, '-' and '_', and does not start with {ID_PREFIX}"
            )));
        }
        check_content(&new.value, &new.metadata)?;
        let now = Timestamp::now();
        Ok(Self {
            id: format!("{ID_PREFIX}{}_{name}", random::id()),
            token: new.is_randomized.then(|| format!("{}{}_{name}", random::id(), random::id())),
            name,
            version: 1,
            metadata: new.metadata.clone(),
            created_at: now,
            updated_at: now,
        })
    }

    /// What stands for it in a rule's header.
    pub fn placeholder(&self) -> Placeholder {
        self.token
            .clone()
            .map_or_else(|| Placeholder::Named(self.name.clone()), Placeholder::Randomized)
    }

    pub(crate) fn is_called(&self, name_or_id: &str) -> bool {
        self.id == name_or_id || self.name.eq_ignore_ascii_case(name_or_id)
    }
}

fn is_name(name: &str) -> bool {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte);
    (1..=MAX_NAME).contains(&name.len())
        && name.bytes().all(is_allowed)
        && !name.starts_with(ID_PREFIX)
}

/// The name of the only secret that could be called `name_or_id`.
pub(crate) fn name_in(name_or_id: &str) -> Option<String> {
    let name = match name_or_id.strip_prefix(ID_PREFIX) {
        Some(id) => id.split_once('_')?.1,
        None => name_or_id,
    };
    Some(name.to_ascii_lowercase()).filter(|name| is_name(name))
}

/// The name of the only secret that could have `placeholder`.
pub(crate) fn name_in_placeholder(placeholder: &Placeholder) -> Option<&str> {
    let name = match placeholder {
        Placeholder::Named(name) => name,
        Placeholder::Randomized(token) => token.split_once('_')?.1,
    };
    is_name(name).then_some(name)
}

/// Returns `value` without the byte-order mark and the final line breaks that it may have from a file. Fails unless the
/// rest can be sent in a header.
pub(crate) fn clean_value(value: &str) -> Result<&str> {
    let value = value.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    let fault = if value.trim().is_empty() {
        "must not be empty"
    } else if !value.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t')) {
        "goes into a header, so it must be one line of printable ASCII"
    } else {
        return Ok(value);
    };
    Err(Error::Invalid(format!("a secret's value {fault}")))
}

pub(crate) fn check_content(value: &str, metadata: &Metadata) -> Result<()> {
    for (what, size, limit) in [
        ("bytes in a secret's value", value.len(), MAX_VALUE),
        ("entries in a secret's metadata", metadata.len(), MAX_ENTRIES),
        (
            "bytes in a key of metadata",
            metadata.keys().map(String::len).max().unwrap_or(0),
            MAX_KEY,
        ),
        (
            "bytes in a value of metadata",
            metadata.values().map(String::len).max().unwrap_or(0),
            MAX_ENTRY,
        ),
        (
            "bytes in a secret's metadata",
            metadata.iter().map(|(key, value)| key.len() + value.len()).sum(),
            MAX_METADATA,
        ),
    ] {
        if size > limit {
            return Err(Error::Invalid(format!(
                "{size} {what} are more than the limit of {limit}"
            )));
        }
    }
    Ok(())
}
