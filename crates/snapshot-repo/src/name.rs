//! The names that snapshots are committed under. A valid one is safe to use in a path.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The maximum length of the template part, and of the tag part.
const MAX_LENGTH: usize = 120;

/// A template's name and one of its tags, written `template:tag`, or `template` for the tag
/// `default`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name {
    template: String,
    tag: String,
}

/// Text that is not a [`Name`].
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0:?} is not a valid name: use NAME or NAME:TAG, each of 1 to {MAX_LENGTH} lower-case letters, \
     digits, `-` and `_`; a tag may also have dots, but not first"
)]
pub struct NameError(String);

impl Name {
    /// The part before the colon.
    pub fn template(&self) -> &str {
        &self.template
    }

    /// The part after the colon.
    pub fn tag(&self) -> &str {
        &self.tag
    }

    /// The name with the same template and the given `tag`.
    pub fn with_tag(&self, tag: &str) -> Result<Self, NameError> {
        format!("{}:{tag}", self.template).parse()
    }

    /// The tag as a build id, if it is a hyphenated UUID.
    pub fn build(&self) -> Option<uuid::Uuid> {
        self.tag.parse::<uuid::fmt::Hyphenated>().ok().map(Into::into)
    }
}

impl FromStr for Name {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let (template, tag) = text.split_once(':').unwrap_or((text, "default"));
        let valid = |part: &str, marks: &str| {
            let allowed =
                |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || marks.contains(c);
            (1..=MAX_LENGTH).contains(&part.len()) && part.chars().all(allowed)
        };
        // A tag must not start with a dot. Listings skip hidden files, so garbage collection would miss the
        // name.
        if valid(template, "-_") && valid(tag, "-_.") && !tag.starts_with('.') {
            Ok(Self { template: template.to_owned(), tag: tag.to_owned() })
        } else {
            Err(NameError(text.to_owned()))
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.template, self.tag)
    }
}

impl TryFrom<String> for Name {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        text.parse()
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_without_a_tag_means_the_default_one() {
        assert_eq!("base".parse::<Name>().unwrap().to_string(), "base:default");
        assert_eq!("a_b-1:v1.2".parse::<Name>().unwrap().tag(), "v1.2");
    }

    #[test]
    fn nothing_that_could_leave_its_folder_is_a_name() {
        for text in
            ["", ":", "a:", ":a", "..", "../a", "a/b", "a:../b", "a:b:c", "A", "a b", "é", "a\0"]
        {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
        }
        assert!("a".repeat(MAX_LENGTH + 1).parse::<Name>().is_err());
    }

    #[test]
    fn no_name_is_a_hidden_file() {
        assert!(["a:.b", "a:.", "a:..", ".a"].iter().all(|text| text.parse::<Name>().is_err()));
    }
}
