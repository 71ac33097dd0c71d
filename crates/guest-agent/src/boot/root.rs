//! From the initramfs to the image's root, with the filesystems that programs expect on it.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_move, unmount};
use rustix::process::{chdir, chroot};
use rustix::system::finit_module;

use super::await_device;
use crate::error::{Context, StartError};

const MODULES: &str = "/modules";
const ROOT_DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/sysroot";

const NO_SUID: MountFlags = MountFlags::NOSUID;
const PLAIN_FILES: MountFlags = NO_SUID.union(MountFlags::NODEV);
const DATA_ONLY: MountFlags = PLAIN_FILES.union(MountFlags::NOEXEC);

/// Type, mount point, flags and options, parents first.
const KERNEL_FILESYSTEMS: [(&str, &str, MountFlags, &CStr); 7] = [
    ("proc", "/proc", DATA_ONLY, c""),
    ("sysfs", "/sys", DATA_ONLY, c""),
    // Without the option, each command would wait for a grace period to join its group.
    ("cgroup2", "/sys/fs/cgroup", DATA_ONLY, c"favordynmods"),
    ("devtmpfs", "/dev", NO_SUID, c"mode=755"),
    ("devpts", "/dev/pts", NO_SUID.union(MountFlags::NOEXEC), c"gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", PLAIN_FILES, c"mode=1777"),
    // No kill frees these two, so together they must not be able to fill memory.
    ("tmpfs", "/run", PLAIN_FILES, c"mode=755,size=20%"),
];

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Loads the initramfs's modules in name order, and frees the memory that their files took.
pub(super) fn load_modules() -> Result<(), StartError> {
    let listing = match fs::read_dir(MODULES) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        listing => listing.and_then(Iterator::collect::<io::Result<Vec<_>>>),
    };
    let mut modules = listing.step(format_args!("list {MODULES}"))?;
    modules.sort_by_key(fs::DirEntry::file_name);
    modules
        .iter()
        .map(fs::DirEntry::path)
        .try_for_each(|module| load_module(&module).step(format_args!("load {}", module.display())))
}

fn load_module(path: &Path) -> io::Result<()> {
    match finit_module(File::open(path)?, c"", 0) {
        Ok(()) | Err(Errno::EXIST) => fs::remove_file(path),
        Err(error) => Err(error.into()),
    }
}

/// Mounts the root disk over the initramfs.
///
/// A mere `chroot` would leave the workload unable to make user namespaces or to `pivot_root`.
pub(super) fn switch() -> Result<(), StartError> {
    mount("devtmpfs", "devtmpfs", "/dev", NO_SUID, c"")?;
    await_device(ROOT_DISK, || rustix::fs::stat(ROOT_DISK))?;
    // Without access times, reading a file adds nothing to the next snapshot.
    mount(ROOT_DISK, "ext4", NEW_ROOT, MountFlags::NOATIME, c"discard")?;
    unmount("/dev", UnmountFlags::DETACH)
        .and_then(|()| chdir(NEW_ROOT))
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| chroot("."))
        .and_then(|()| chdir("/"))
        .step("switch to the root disk")
}

pub(super) fn mount_kernel_filesystems() -> Result<(), StartError> {
    for (kind, target, flags, options) in KERNEL_FILESYSTEMS {
        mount(kind, kind, target, flags, options)?;
    }
    for (link, target) in DEVICE_LINKS {
        symlink(target, link).step(format_args!("make {link}"))?;
    }
    for shared in ["/tmp", "/run/lock"] {
        match fs::create_dir(shared) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.and_then(|()| fs::set_permissions(shared, Permissions::from_mode(0o1777))),
        }
        .step(format_args!("make {shared}"))?;
    }
    Ok(())
}

fn mount(
    source: &str,
    kind: &str,
    target: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<(), StartError> {
    fs::create_dir_all(target).step(format_args!("make {target}"))?;
    rustix::mount::mount(source, target, kind, flags, options)
        .step(format_args!("mount {source} on {target} as {kind}"))
}
