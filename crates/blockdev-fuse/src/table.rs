//! The files of one mount.
//!
//! An inode number is the hash of the file's name. So the numbers need not be stored, and a process that took
//! over the mount would arrive at the same ones.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::{Arc, RwLock};

use blockdev::Device;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Disk,
    Memory,
}

pub(crate) struct Node {
    pub(crate) inode: u64,
    pub(crate) name: String,
    pub(crate) role: Role,
    pub(crate) device: Arc<dyn Device>,
}

#[derive(Default)]
pub(crate) struct Table {
    nodes: RwLock<HashMap<u64, Arc<Node>>>,
}

impl Table {
    pub(crate) fn insert(&self, name: &str, role: Role, device: Arc<dyn Device>) -> io::Result<()> {
        let inode = inode_of(name);
        match self.nodes.write().expect("not poisoned").entry(inode) {
            Entry::Occupied(_) => Err(io::ErrorKind::AlreadyExists.into()),
            Entry::Vacant(place) => {
                place.insert(Arc::new(Node { inode, name: name.to_owned(), role, device }));
                Ok(())
            }
        }
    }

    pub(crate) fn remove(&self, name: &str) {
        self.nodes.write().expect("not poisoned").remove(&inode_of(name));
    }

    pub(crate) fn get(&self, inode: u64) -> Option<Arc<Node>> {
        self.nodes.read().expect("not poisoned").get(&inode).cloned()
    }

    pub(crate) fn find(&self, name: &str) -> Option<Arc<Node>> {
        self.get(inode_of(name)).filter(|node| node.name == name)
    }

    /// The files whose inode numbers are above `inode`, in that order.
    pub(crate) fn after(&self, inode: u64) -> Vec<Arc<Node>> {
        let nodes = self.nodes.read().expect("not poisoned");
        let mut later: Vec<_> = nodes.values().filter(|node| node.inode > inode).cloned().collect();
        later.sort_by_key(|node| node.inode);
        later
    }
}

/// Hashes a name to an inode number. The result is never the root's number, and is small enough to serve as a
/// `readdir` offset.
fn inode_of(name: &str) -> u64 {
    (xxhash_rust::xxh3::xxh3_64(name.as_bytes()) >> 2) + 2
}
