//! The documents of a repository, and the manifests of OCI images.
//!
//! An input's first byte says which kind of document the rest is.

mod node;
mod oci;
pub(crate) mod samples;

use std::fs;
use std::path::Path;

use snapshot_repo::{Committed, FileLocation};
use tokio::runtime::{Builder, Runtime};

use self::node::Node;
use self::samples::{KEY, NAME, SANDBOX, SNAPSHOT};
use crate::{Target, assert_round_trip};

pub(crate) const TARGET: Target = Target { name: "manifest", run, seeds };

#[derive(Clone, Copy)]
enum Kind {
    Named,
    Step,
    Paused,
    WorkingSet,
    Pointer,
    Image,
}

const KINDS: [Kind; 6] =
    [Kind::Named, Kind::Step, Kind::Paused, Kind::WorkingSet, Kind::Pointer, Kind::Image];

const POINTED_AT: &str = "assets.kernel";

impl Kind {
    /// Where in a [`Node`]'s folder the document is.
    fn path(self) -> String {
        match self {
            Self::Named => format!("repository/names/{NAME}/default.json"),
            Self::Step => format!("repository/steps/{KEY}.json"),
            Self::Paused => format!("repository/sandboxes/{SANDBOX}/{:020}.json", 1),
            Self::WorkingSet => format!("repository/working-sets/{SNAPSHOT}.json"),
            Self::Pointer => format!("staging/{POINTED_AT}.blob"),
            Self::Image => "image".into(),
        }
    }
}

thread_local! {
    static NODE: Node = Node::new();
    static RUNTIME: Runtime = Builder::new_current_thread().build().expect("it needs no driver");
}

fn run(input: &[u8]) -> bool {
    let Some((kind, document)) = input.split_first() else { return false };
    NODE.with(|node| read(node, KINDS[usize::from(*kind) % KINDS.len()], document).is_some())
}

fn read(node: &Node, kind: Kind, document: &[u8]) -> Option<()> {
    node.overwrite(&kind.path(), document);
    let repository = &node.repository;
    match kind {
        Kind::Named => {
            let named = found(repository.resolve(&NAME.parse().unwrap()))?;
            assert_round_trip(&named);
            restore(node, &named.snapshot);
        }
        Kind::Step => restore(node, &found(repository.step(KEY))?.snapshot),
        Kind::Paused => restore(node, &found(repository.paused(SANDBOX))?.snapshot),
        Kind::WorkingSet => {
            assert_round_trip(&found(repository.working_set(SNAPSHOT.parse().unwrap()))?);
        }
        Kind::Pointer => node.open(FileLocation::blob_of(node.staging.dir(), POINTED_AT).ok()??),
        Kind::Image => {
            oci::parse(document)?.layers.iter().for_each(|layer| node.open_remote(layer.size));
        }
    }
    Some(())
}

fn found<T>(lookup: impl Future<Output = snapshot_repo::Result<Option<T>>>) -> Option<T> {
    RUNTIME.with(|runtime| runtime.block_on(lookup)).ok()?
}

/// Does with a snapshot what a restore does, short of making files under the names that it gives.
fn restore(node: &Node, snapshot: &Committed) {
    let Committed { manifest, files, .. } = snapshot;
    for name in manifest.file_names().chain(files.keys().cloned()) {
        let is_plain = Path::new(&name).file_name().is_some_and(|last| *last == *name);
        assert!(is_plain, "{name:?} is not a file in the staging folder");
    }
    let _ = samples::provenance().objection_to(&manifest.provenance);
    files.values().for_each(|blob| node.open(*blob));
    manifest.guest.remote_layers.iter().for_each(|layer| node.open_remote(layer.size));
}

fn seeds() -> Vec<Vec<u8>> {
    let node = Node::new();
    let seed = |(number, kind): (u8, Kind)| {
        let document = fs::read(node.path(&kind.path())).unwrap();
        [vec![number], samples::repeatable(document)].concat()
    };
    (0..).zip(KINDS).map(seed).collect()
}
