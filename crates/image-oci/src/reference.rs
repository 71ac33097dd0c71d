//! Image references, parsed by Docker's rules. A valid reference is safe to use in a URL.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Digest, Error};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`. It is shown in full, as in `docker.io/library/debian:latest`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<Digest>,
}

impl Reference {
    /// The registry's host, with its port if it has one.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The path within the registry.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The digest, if the reference is pinned to one.
    pub fn digest(&self) -> Option<Digest> {
        self.digest
    }

    /// The digest, or else the tag: the part that selects an image within the repository.
    pub fn version(&self) -> String {
        self.digest.map(String::from).or(self.tag.clone()).unwrap_or_else(|| "latest".into())
    }
}

/// Returns the canonical name of a registry: in lower case, and with Docker Hub's aliases as `docker.io`.
pub(crate) fn canonical(host: &str) -> String {
    match host.to_ascii_lowercase() {
        host if ["index.docker.io", "registry-1.docker.io"].contains(&&*host) => DOCKER_HUB.into(),
        host => host,
    }
}

pub(crate) fn is_host(text: &str) -> bool {
    let with_port = if text.ends_with(']') { None } else { text.rsplit_once(':') };
    let (name, port) = with_port.unwrap_or((text, "1"));
    let is_label = |label: &str| {
        !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let address = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    port.parse::<std::num::NonZeroU16>().is_ok()
        && address
            .map_or(name.split('.').all(is_label), |it| it.parse::<std::net::Ipv6Addr>().is_ok())
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |reason| Error::Reference { text: text.chars().take(300).collect(), reason };
        if text.contains("://") {
            return Err(invalid("leave out the scheme"));
        }
        let (name, digest) =
            text.split_once('@').map_or((text, None), |(name, it)| (name, Some(it)));
        let digest = digest.map(str::parse).transpose();
        let digest = digest.map_err(|_| invalid("a digest is `sha256:` and 64 hex digits"))?;
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (name, None),
        };
        let (registry, repository) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
                (canonical(host), path)
            }
            _ => (DOCKER_HUB.into(), name),
        };

        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_part = |part: &str| {
            part.starts_with(is_plain)
                && part.ends_with(is_plain)
                && part.chars().all(|c| is_plain(c) || "._-".contains(c))
        };
        let is_tag = |tag: &str| {
            (1..=128).contains(&tag.len())
                && !tag.starts_with(['.', '-'])
                && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if !is_host(&registry) {
            return Err(invalid("its registry is not a host, with an optional port"));
        }
        if name.len() > 255 || !repository.split('/').all(is_part) {
            return Err(invalid(
                "a repository has up to 255 lower-case letters and digits, with `.`, `_`, `-` or `/` between",
            ));
        }
        if !tag.is_none_or(is_tag) {
            return Err(invalid("a tag has 1 to 128 letters, digits, `.`, `_` and `-`"));
        }
        let official =
            if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        let tag = if digest.is_some() { None } else { Some(tag.unwrap_or("latest").to_owned()) };
        Ok(Self { repository: format!("{official}{repository}"), registry, tag, digest })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.digest.is_some() { '@' } else { ':' };
        write!(f, "{}/{}{mark}{}", self.registry, self.repository, self.version())
    }
}

impl TryFrom<String> for Reference {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_forms_are_filled_in_as_docker_does() {
        let digest = Digest::of("");
        for (text, full) in [
            ("debian", "docker.io/library/debian:latest".to_owned()),
            ("index.docker.io/debian:12", "docker.io/library/debian:12".into()),
            ("swe/sweb.eval.x86_64.a__b-1:V1", "docker.io/swe/sweb.eval.x86_64.a__b-1:V1".into()),
            ("localhost/a", "localhost/a:latest".into()),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest".into()),
            (&format!("A.test:1/b:old@{digest}"), format!("a.test:1/b@{digest}")),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!(
                (reference.to_string(), full.parse::<Reference>().unwrap()),
                (full, reference)
            );
        }
    }

    #[test]
    fn nothing_that_could_change_a_url_is_a_reference() {
        for text in [
            "",
            "a:",
            "A",
            "a b",
            "a/../b",
            "a.test/",
            "a?b",
            "a:b#c",
            "u@a.test/b",
            "a.test:0/b",
            "http://a/b",
            "a@sha256:0",
            "./a",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
    }
}
