//! A relay as a process of its own, which has no privileges and sees no files.

use std::io;
use std::os::fd::AsFd;

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::process::{DumpableBehavior, Gid, Uid, chroot, fchdir, set_dumpable_behavior};
use rustix::thread::{set_no_new_privs, set_thread_gid, set_thread_groups, set_thread_uid};

/// The user and the group of a relay's process, which are those of `nobody`.
pub const RELAY_UID: u32 = 65_534;

/// Runs a relay whose listener is standard input. Call it from the only thread of a process that does nothing else:
/// it takes away that process's privileges.
pub fn serve_as_process() -> io::Result<()> {
    let listener = io::stdin().as_fd().try_clone_to_owned()?;
    // The socket's name must be free as soon as the relay has dropped its listener.
    rustix::stdio::dup2_stdin(io::stdout())?;

    // If the host runs out of memory, a relay that a guest has made large should go before any other process.
    std::fs::write("/proc/self/oom_score_adj", "1000")?;

    let filesystem = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&filesystem)?;
    fchdir(fsmount(
        &filesystem,
        FsMountFlags::FSMOUNT_CLOEXEC,
        MountAttrFlags::MOUNT_ATTR_RDONLY,
    )?)?;
    chroot(".")?;

    set_thread_groups(&[])?;
    set_thread_gid(Gid::from_raw(RELAY_UID))?;
    set_thread_uid(Uid::from_raw(RELAY_UID))?;
    set_no_new_privs(true)?;
    // Its memory holds secrets, so it must leave no core dump, and other processes of its user must not read it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    crate::serve(listener.into())
}
