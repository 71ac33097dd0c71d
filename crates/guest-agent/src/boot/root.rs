//! From the initramfs to the image's root, with the filesystems that programs expect on it.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{panic, thread};

use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_move, unmount};
use rustix::process::{chdir, chroot};
use rustix::system::finit_module;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::await_device;
use crate::error::{Context, StartError};

const MODULES: &str = "/modules";
const ROOT_DISK: &str = "/dev/vda";
const NEW_ROOT: &str = "/sysroot";

const NO_SUID: MountFlags = MountFlags::NOSUID;
const PLAIN_FILES: MountFlags = NO_SUID.union(MountFlags::NODEV);
const DATA_ONLY: MountFlags = PLAIN_FILES.union(MountFlags::NOEXEC);

/// Type, mount point, flags and options, parents first. As in a container, `/run` is the image's.
const KERNEL_FILESYSTEMS: [(&str, &str, MountFlags, &CStr); 6] = [
    ("proc", "/proc", DATA_ONLY, c""),
    ("sysfs", "/sys", DATA_ONLY, c""),
    // Without the option, each command would wait for a grace period to join its group.
    ("cgroup2", "/sys/fs/cgroup", DATA_ONLY, c"favordynmods"),
    ("devtmpfs", "/dev", NO_SUID, c"mode=755"),
    ("devpts", "/dev/pts", NO_SUID.union(MountFlags::NOEXEC), c"gid=5,mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", PLAIN_FILES, c"mode=1777"),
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

pub(super) fn await_disk() -> Result<(), StartError> {
    await_device(ROOT_DISK, || rustix::fs::stat(ROOT_DISK)).map(drop)
}

/// Mounts the root disk over the initramfs.
///
/// A mere `chroot` would leave the workload unable to make user namespaces or to `pivot_root`.
pub(super) fn switch() -> Result<(), StartError> {
    // Without access times, reading a file adds nothing to the next snapshot.
    mount(ROOT_DISK, "ext4", NEW_ROOT, MountFlags::NOATIME, c"discard")?;
    ["/proc", "/sys", "/dev"]
        .into_iter()
        .try_for_each(|point| unmount(point, UnmountFlags::DETACH))
        .and_then(|()| chdir(NEW_ROOT))
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| chroot("."))
        .and_then(|()| chdir("/"))
        .step("switch to the root disk")?;
    mount_kernel_filesystems()?;
    for (link, target) in DEVICE_LINKS {
        symlink(target, link).step(format_args!("make {link}"))?;
    }
    for shared in ["/tmp", "/run/lock"].map(Path::new).into_iter().filter(|it| !it.exists()) {
        // On a full disk, the machine is of more use without them than not at all.
        let _ = fs::create_dir_all(shared)
            .and_then(|()| fs::set_permissions(shared, Permissions::from_mode(0o1777)));
    }
    Ok(())
}

/// Replays the journal of a blank machine's disk, as a boot would, and opens the disk to be read.
pub(crate) fn recover_disk() -> Result<File, StartError> {
    mount(ROOT_DISK, "ext4", NEW_ROOT, MountFlags::NOATIME, c"")?;
    unmount(NEW_ROOT, UnmountFlags::empty()).step("unmount the disk")?;
    File::open(ROOT_DISK).step("open the disk")
}

pub(super) fn mount_kernel_filesystems() -> Result<(), StartError> {
    KERNEL_FILESYSTEMS
        .into_iter()
        .try_for_each(|(kind, target, flags, options)| mount(kind, kind, target, flags, options))
}

/// Does `work` on a thread whose root is a blank machine's disk, so that no path and no link leads
/// out of that. The disk is mounted for just as long.
#[expect(unsafe_code, reason = "only unshare gives one thread a root of its own")]
pub(crate) fn with_disk_as_root<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, StartError> {
    // Work that is cut off is thrown away, so a journal would only make the layer larger.
    mount(ROOT_DISK, "ext4", NEW_ROOT, MountFlags::NOATIME, c"norecovery")?;
    let inside = || {
        // SAFETY: the thread goes on sharing descriptors and memory, so no owner loses anything.
        unsafe { unshare_unsafe(UnshareFlags::FS) }?;
        let initramfs = File::open("/")?;
        let outcome = chroot(NEW_ROOT).and_then(|()| chdir("/")).map(|()| work());
        // A thread that has been joined may not have let go of its root yet.
        rustix::process::fchdir(initramfs).and_then(|()| chroot("."))?;
        io::Result::Ok(outcome?)
    };
    let outcome = thread::scope(|scope| scope.spawn(inside).join());
    let outcome = outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
    unmount(NEW_ROOT, UnmountFlags::empty()).step("unmount the disk")?;
    outcome.step("enter the disk")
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
