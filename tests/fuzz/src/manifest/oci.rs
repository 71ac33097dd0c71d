//! An image's manifest, and on a second line its configuration.

use image_oci::{Digest, Image};
use serde_json::json;

/// It first gives the manifest the digest that the configuration has now.
pub(super) fn parse(input: &[u8]) -> Option<Image> {
    let (manifest, config) = input.split_at(input.iter().position(|byte| *byte == b'\n')?);
    let stated = Image::config_of(manifest).ok()?;
    let actual = Digest::of(config);
    let manifest = String::from_utf8_lossy(manifest).replace(&stated.hex(), &actual.hex());
    Image::parse(manifest.as_bytes(), config).ok()
}

pub(super) fn sample() -> String {
    let digest = Digest::of("layer");
    let notes = json!({
        "containerd.io/snapshot/overlaybd/blob-digest": digest,
        "containerd.io/snapshot/overlaybd/blob-fs-type": "ext4",
    });
    let manifest = json!({
        "schemaVersion": 2,
        "config": {"digest": Digest::of("configuration"), "size": 300},
        "layers": [
            {"digest": digest, "size": 9000, "annotations": notes},
            {"digest": digest, "size": 9000, "mediaType": "application/vnd.oci.image.layer.v1.tar+gzip"},
        ],
    });
    let config = json!({
        "os": "linux",
        "architecture": "amd64",
        "config": {"Env": ["A=b"], "User": "1:1", "WorkingDir": "/", "Shell": ["sh"], "OnBuild": []},
        "rootfs": {"diff_ids": [digest, digest]},
    });
    format!("{manifest}\n{config}")
}
