//! The documents of the OCI image specification, as far as they are needed. Docker's have the same shape.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Digest, Error, Result};

pub(crate) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const PLAIN_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub(crate) const ACCEPTED: &str = "application/vnd.oci.image.manifest.v1+json, \
    application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";

/// The size limit for a manifest, an index or a configuration.
pub(crate) const MAX_DOCUMENT: usize = 8 << 20;
/// How many levels of indexes may be nested above a manifest.
pub(crate) const MAX_NESTING: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    #[serde(default)]
    pub(crate) media_type: String,
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) annotations: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) platform: Option<Platform>,
}

impl Descriptor {
    pub(crate) fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self {
            media_type: media_type.into(),
            digest,
            size,
            annotations: BTreeMap::new(),
            platform: None,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// Whether a sandbox can run this platform. A field that is empty counts as a match.
    pub(crate) fn fits(&self) -> bool {
        matches!(&*self.os, "linux" | "") && matches!(&*self.architecture, "amd64" | "x86_64" | "")
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os.escape_debug(), self.architecture.escape_debug())
    }
}

#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub(crate) config: Descriptor,
    pub(crate) layers: Option<Vec<Descriptor>>,
}

impl Manifest {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        match parse::<serde_json::Value>("manifest", bytes)?["schemaVersion"].as_u64() {
            Some(1) => Err(Error::Unusable(
                "its manifest has schema 1, which is obsolete: push it again".into(),
            )),
            _ => parse("manifest", bytes),
        }
    }

    pub(crate) fn encode(config: &[u8], layers: &[Descriptor]) -> Vec<u8> {
        let config = Descriptor::new(CONFIG, Digest::of(config), config.len() as u64);
        let manifest = serde_json::json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        manifest.to_string().into()
    }
}

#[derive(Deserialize)]
pub(crate) struct Index {
    pub(crate) manifests: Option<Vec<Descriptor>>,
}

/// If `document` is an index, returns the digest of the entry that a sandbox can run, and fails if it has no
/// such entry. Returns `None` for a manifest.
pub(crate) fn choose(document: &[u8]) -> Result<Option<Digest>> {
    parse::<Index>("manifest", document)?.manifests.as_deref().map(choose_among).transpose()
}

pub(crate) fn choose_among(entries: &[Descriptor]) -> Result<Digest> {
    let fitting = entries.iter().filter(|it| it.platform.as_ref().is_none_or(Platform::fits));
    // Prefer the lowest CPU variant, which runs on every host.
    let rank = |it: &&Descriptor| {
        (it.platform.is_none(), it.platform.as_ref().map(|it| it.variant.clone()))
    };
    fitting.min_by_key(rank).map(|it| it.digest).ok_or_else(|| {
        let others =
            entries.iter().filter_map(|it| it.platform.as_ref()).filter(|it| it.os != "unknown");
        match Vec::from_iter(others.map(Platform::to_string)) {
            others if others.is_empty() => Error::Unusable("its index lists no image".into()),
            others => Error::Platform(others.join(", ")),
        }
    })
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::Unusable(format!("its {what} is malformed: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(platforms: &[&str]) -> Vec<u8> {
        let entry = |name: &&str| {
            let parts: Vec<_> = name.split('/').collect();
            let platform = serde_json::json!({"os": parts[0], "architecture": parts[1], "variant": parts.get(2)});
            serde_json::json!({"digest": Digest::of(name), "size": 1, "platform": platform})
        };
        serde_json::json!({"manifests": Vec::from_iter(platforms.iter().map(entry))})
            .to_string()
            .into()
    }

    #[test]
    fn an_index_gives_the_plainest_amd64_or_says_what_it_has() {
        let all = index(&["linux/arm64", "windows/amd64", "linux/amd64/v3", "linux/amd64"]);
        assert_eq!(choose(&all).unwrap(), Some(Digest::of("linux/amd64")));
        let error = choose(&index(&["linux/arm64", "unknown/unknown"])).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the image is for linux/arm64, and sandboxes are linux/amd64"
        );
    }
}
