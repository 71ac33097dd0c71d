//! Valid values, with every optional field present.

use overlaybd_lite::LayerId;
use serde_json::Value;
use snapshot_repo::{Built, Guest, Manifest, Provenance, RemoteLayer, Tag, WorkingSet};
use vmm::{EngineInfo, Machine};

pub(super) const NAME: &str = "template";
pub(super) const KEY: &str = "key";
pub(super) const SANDBOX: &str = "box";
pub(super) const SNAPSHOT: &str = "00000000-0000-4000-8000-00000000000a";
const TIME: &str = "2026-01-02T03:04:05.678Z";

pub(crate) fn manifest() -> Manifest {
    let [remote, disk, memory]: [LayerId; 3] =
        [1, 2, 3].map(|number| format!("00000000-0000-4000-8000-{number:012}").parse().unwrap());
    let mut guest = Guest::default();
    guest.assets = "assets".into();
    guest.image_layers = 1;
    guest.env_vars.insert("NAME".into(), "value".into());
    [guest.user, guest.workdir, guest.start_command, guest.ready_command] =
        ["user", "/work", "serve", "true"].map(|text| Some(text.into()));
    let digest = image_oci::Digest::of("layer").to_string();
    guest.remote_layers.push(RemoteLayer::new(
        remote,
        "registry.test/image:1".into(),
        digest,
        9000,
    ));
    let mut it = Manifest::new(Machine::new(1, 256), 1 << 30, guest, provenance());
    it.id = SNAPSHOT.parse().unwrap();
    it.created_at = TIME.parse().unwrap();
    it.parent = Some(it.id);
    it.lineage = vec![it.id];
    it.disk = vec![remote, disk];
    it.memory = vec![memory];
    it
}

pub(super) fn provenance() -> Provenance {
    let engine = EngineInfo::new("qemu", "7.2.0", true);
    let host = serde_json::json!({
        "engine": engine, "cpu": "model", "cpu_features": ["sse2"], "host_kernel": "6.12",
    });
    serde_json::from_value(host).unwrap()
}

pub(super) fn tag() -> Tag {
    let mut tag = Tag::new(NAME.parse().unwrap());
    let mut built = Built::default();
    built.steps.push(KEY.into());
    tag.metadata.insert("label".into(), "value".into());
    tag.sandbox = Some(SANDBOX.into());
    tag.template = "base:v1.2".parse().ok();
    tag.built = Some(built);
    tag
}

pub(crate) fn working_set() -> WorkingSet {
    let mut set = WorkingSet::default();
    set.memory = vec![0..4096, 8192..65536];
    set.disk = vec![512..1024, 4096..8192];
    set
}

/// Replaces what a commit takes from the clock or from chance.
pub(super) fn repeatable(document: Vec<u8>) -> Vec<u8> {
    let Ok(mut value) = serde_json::from_slice::<Value>(&document) else { return document };
    for (key, fixed) in [("created_at", TIME), ("hold", SNAPSHOT)] {
        if let Some(field) = value.get_mut(key) {
            *field = fixed.into();
        }
    }
    value.to_string().into()
}
