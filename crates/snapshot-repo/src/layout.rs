//! What is where in a repository.
//!
//! ```text
//! repository.json                      marks a repository, and holds its id
//! blobs/<sha256>                       a committed file
//! names/<template>/<tag>.json          a template or a named snapshot
//! steps/<key>.json                     a cached build step
//! sandboxes/<id>/<epoch>.json          a paused sandbox
//! working-sets/<snapshot>.json         what to fetch ahead of a restore
//! volumes/<name>/<revision>.json       a volume
//! secrets/<name>/<revision>.json       a secret, with its value encrypted
//! authorities/<key>/<revision>.json    a certificate authority, with its key encrypted
//! holds/<node>/<sha256>.<random>       a node uses this blob
//! condemned/<random>.json              a collection is about to delete these blobs
//! ```
//!
//! A document in `names` or `sandboxes` contains the whole manifest, and is written after its blobs. So every
//! snapshot that can be looked up is complete, and a single write switches a name to a new snapshot.

pub(crate) const MARKER: &str = "repository.json";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const NAMES: &str = "names";
pub(crate) const STEPS: &str = "steps";
pub(crate) const SANDBOXES: &str = "sandboxes";
pub(crate) const WORKING_SETS: &str = "working-sets";
pub(crate) const VOLUMES: &str = "volumes";
pub(crate) const SECRETS: &str = "secrets";
pub(crate) const AUTHORITIES: &str = "authorities";
pub(crate) const HOLDS: &str = "holds";
pub(crate) const CONDEMNED: &str = "condemned";
pub(crate) const FOLDERS: [&str; 10] =
    [BLOBS, NAMES, STEPS, SANDBOXES, WORKING_SETS, VOLUMES, SECRETS, AUTHORITIES, HOLDS, CONDEMNED];
