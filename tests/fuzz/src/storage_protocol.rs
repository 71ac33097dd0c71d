//! The lines on the storage socket, read as a request and as a reply. No request is carried out.

#[path = "../../../crates/storaged/src/protocol.rs"]
#[allow(dead_code, unreachable_pub, reason = "it is private to its crate, and a part is used")]
mod protocol;

use std::time::Duration;

use overlaybd_lite::LayerId;
use serde::Serialize;
use serde::de::DeserializeOwned;
use snapshot_repo::{Bucket, Location, WorkingSet};

use self::protocol::{Envelope, Image, Remote, Request, Status, VERSION};
use crate::manifest::samples;
use crate::{Target, assert_round_trip};

pub(crate) const TARGET: Target = Target { name: "storage_protocol", run, seeds };

fn run(line: &[u8]) -> bool {
    let Ok(request) = protocol::parse(line) else {
        return is_reply::<Status>(line)
            || is_reply::<WorkingSet>(line)
            || is_reply::<Vec<LayerId>>(line);
    };
    if let Request::Connect { remote } = &request {
        let _ = (remote.registries.check(), remote.repository.to_string());
    }
    let written = encode(&request);
    assert_eq!(encode(&protocol::parse(&written).unwrap()), written);
    true
}

fn is_reply<T: Serialize + DeserializeOwned>(line: &[u8]) -> bool {
    serde_json::from_slice::<Result<T, String>>(line).inspect(assert_round_trip).is_ok()
}

fn encode(request: &Request) -> Vec<u8> {
    serde_json::to_vec(&Envelope { version: VERSION, request }).unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let status = Status {
        peer_address: None,
        exports_id: None,
        program: None,
        disk_export: blockdev::Kind::Fuse,
        disks: vec!["disk".into()],
        memories: vec!["memory".into()],
        cache_size: 1 << 20,
    };
    let replies = [
        serde_json::json!({"Ok": status}),
        serde_json::json!({"Ok": samples::working_set()}),
        serde_json::json!({"Ok": samples::manifest().disk}),
        serde_json::json!({"Err": "there is no such export"}),
    ];
    requests().iter().map(encode).chain(replies.map(|it| it.to_string().into())).collect()
}

fn requests() -> Vec<Request> {
    let manifest = samples::manifest();
    let layers = manifest.disk;
    let remote = manifest.guest.remote_layers;
    let image = || Image {
        size: 1 << 30,
        layers: layers.clone(),
        remote: remote.clone(),
        shared_layers: 1,
    };
    let name = || "export".to_owned();
    let connect = |repository| {
        let mut remote = Remote::new(repository, Duration::from_secs(60), "cache".into(), 1 << 30);
        let mirrors = vec!["http://mirror.test:5000/prefix".into()];
        remote.registries.mirrors.insert("registry.test".into(), mirrors);
        remote.registries.plain_http.push("registry.test:5000".into());
        Request::Connect { remote: Box::new(remote) }
    };
    let mut bucket = Bucket::new("bucket", "region");
    // It took this process's own, which may be secret.
    bucket.variables = [("AWS_ACCESS_KEY_ID".into(), "example".into())].into();
    vec![
        Request::Status,
        Request::ExportDisk { name: name(), image: image(), scratch: "scratch".into() },
        Request::FreezeDisk { name: name() },
        Request::SealDisk { name: name() },
        Request::RebaseDisk { name: name(), image: image() },
        Request::ExportMemory { name: name(), image: image() },
        Request::LayOutMemory { name: name(), image: image() },
        Request::Abandon { name: name() },
        Request::Remove { name: name() },
        connect(Location::folder("repository")),
        connect(Location::Bucket(bucket)),
        Request::Copy { file: name(), to: "copy".into() },
        Request::Unstage { file: name(), seed: true },
        Request::Stalls { name: name() },
        Request::Merge { layers: layers.clone(), into: "merged".into() },
        Request::Measure { image: image() },
        Request::Prefetch { memory: image(), disk: image(), working_set: samples::working_set() },
        Request::WorkingSet { memory: name(), disk: name() },
        Request::Fault { name: name() },
        Request::Shutdown,
    ]
}
