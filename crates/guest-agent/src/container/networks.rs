//! The networks of the containers that Docker runs in the guest, each of which has sockets of its own.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Where Docker keeps a file for the network namespace of each container.
const NAMESPACES: &str = "/run/docker/netns";
/// The file of the machine's own namespace, which exists if a container uses that.
const OF_THE_MACHINE: &str = "default";

/// Runs `work` in each of those networks, and returns its results. This blocks if there are any.
pub(crate) fn in_docker_networks<T: Send>(work: impl Fn() -> T + Send) -> Vec<T> {
    let Ok(files) = fs::read_dir(NAMESPACES) else { return Vec::new() };
    let is_of_a_container = |file: &fs::DirEntry| {
        // Opening anything else, such as a named pipe, could wait for ever.
        file.file_type().is_ok_and(|kind| kind.is_file()) && file.file_name() != OF_THE_MACHINE
    };
    in_networks(files.flatten().filter(is_of_a_container).map(|file| file.path()), work)
}

/// Runs `work` in the network of each process that still exists, and returns its results. This blocks.
pub(crate) fn in_networks_of<T: Send>(pids: &[u32], work: impl Fn() -> T + Send) -> Vec<T> {
    in_networks(pids.iter().map(|pid| format!("/proc/{pid}/ns/net").into()), work)
}

fn in_networks<T: Send>(
    namespaces: impl Iterator<Item = PathBuf> + Send,
    work: impl Fn() -> T + Send,
) -> Vec<T> {
    let visit_all = move || {
        let visit = |path: PathBuf| {
            let namespace = File::open(path).ok()?;
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
            Some(work())
        };
        namespaces.filter_map(visit).collect()
    };
    thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, visit_all).ok()?.join().ok())
        .unwrap_or_default()
}
