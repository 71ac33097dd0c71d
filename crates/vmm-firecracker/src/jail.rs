//! The jail: all the filesystem that one Firecracker sees.
//!
//! It is a tmpfs in the VMM's own mount namespace. So it adds no mount to the host, vanishes with
//! the process, allows device nodes wherever the VM's folder lies, and makes free the sync that
//! Firecracker does on a snapshot while the guest is frozen.
//!
//! Every jail has the same names, because a snapshot holds its disk's path.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};

use rustix::fs::{AtFlags, CWD, FileType, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::thread::UnshareFlags;
use vmm::{Context, Error, Origin, Process, Spec};

pub(crate) const SOCKET: &str = "api.sock";
const LOG: &str = "log";
pub(crate) const DISK: &str = "disk";
pub(crate) const KERNEL: &str = "kernel";
pub(crate) const INITRAMFS: &str = "initramfs";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const STATE: &str = "state";
pub(crate) const CAPTURED_MEMORY: &str = "captured-memory";
pub(crate) const CAPTURED_STATE: &str = "captured-state";

/// The jailer wants an id, but each jail has a base folder of its own.
const ID: &str = "vm";

#[derive(Debug)]
pub(crate) struct Jailer {
    pub(crate) program: PathBuf,
    pub(crate) firecracker: PathBuf,
}

impl Jailer {
    /// Makes a jail with the files that `spec` names, and starts Firecracker in it.
    pub(crate) async fn spawn(self: &Arc<Self>, spec: &Spec) -> Result<(Process, Jail), Error> {
        let (jailer, base, uid) = (Arc::clone(self), spec.dir.join("jail"), spec.uid);
        let (disk, origin, log) =
            (spec.disk.clone(), spec.origin.clone(), spec.dir.join(vmm::VMM_LOG));
        // Room for a capture of all memory, the binary and two device states.
        let capacity = spec.machine.memory_bytes() + (128 << 20);
        let (sender, receiver) = mpsc::channel();
        let prepare = move || {
            let name = jailer.firecracker.file_name().unwrap_or_default();
            let root = base.join(name).join(ID).join("root");
            mount_privately(&base, capacity).cannot("mount the jail")?;
            furnish(&root, &disk, &origin, uid).cannot("fill the jail")?;
            let given = chown(&log, Some(uid), Some(uid));
            given
                .and_then(|()| bind(&log, &root.join(LOG), MountFlags::empty()))
                .cannot("share the log")?;
            let _ = sender.send(File::open(&root).cannot("open the jail")?);
            Ok(jailer.command(&base, uid))
        };
        let process = Process::spawn(spec, prepare).await?;
        let root = receiver.try_recv().expect("the jail is sent before the process starts");
        Ok((process, Jail { root: root.into() }))
    }

    fn command(&self, base: &Path, uid: u32) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--exec-file").arg(&self.firecracker).arg("--chroot-base-dir").arg(base);
        command.args(["--id", ID, "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
        // At this level its log shows an orderly exit, even if no server saw that.
        command.args(["--", "--api-sock", SOCKET, "--log-path", LOG, "--level", "Info"]);
        command.arg("--show-level").stdin(Stdio::null());
        command
    }
}

/// Moves this thread to a new mount namespace, with a tmpfs at `base`.
#[expect(unsafe_code, reason = "rustix has no safe call that unshares only the mount namespace")]
fn mount_privately(base: &Path, capacity: u64) -> io::Result<()> {
    fs::create_dir(base)?;
    // SAFETY: only unsharing the table of descriptors is unsound, and that is not asked for.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::FS) }?;
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
    // In a diff, the untouched rest of a huge page would read as memory that was zeroed.
    let options = std::ffi::CString::new(format!("size={capacity},mode=0700,huge=never"))?;
    Ok(mount::mount("jail", base, "tmpfs", MountFlags::NOSUID, options.as_c_str())?)
}

fn furnish(root: &Path, disk: &Path, origin: &Origin, uid: u32) -> io::Result<()> {
    fs::create_dir_all(root)?;
    let own = |name| chown(root.join(name), Some(uid), Some(uid));
    let device = disk.metadata()?;
    if device.file_type().is_block_device() {
        let mode = Mode::RUSR | Mode::WUSR;
        rustix::fs::mknodat(CWD, root.join(DISK), FileType::BlockDevice, mode, device.rdev())?;
        own(DISK)?;
    } else {
        bind(disk, &root.join(DISK), MountFlags::empty())?;
    }
    match origin {
        Origin::Boot { kernel, initramfs } => {
            bind(kernel, &root.join(KERNEL), MountFlags::RDONLY)?;
            bind(initramfs, &root.join(INITRAMFS), MountFlags::RDONLY)
        }
        Origin::Snapshot { memory, device_state } => {
            // Even a write that the file refuses would reach the cache that siblings share.
            bind(memory, &root.join(MEMORY), MountFlags::RDONLY)?;
            fs::copy(device_state, root.join(STATE))?;
            own(STATE)
        }
    }
}

fn bind(source: &Path, target: &Path, flags: MountFlags) -> io::Result<()> {
    File::create(target)?;
    mount::mount_bind(source, target)?;
    let flags = flags | MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(mount::mount_remount(target, flags, "")?)
}

/// A jail's root folder, from outside. The VMM owns it, so nothing in it is trusted.
#[derive(Debug)]
pub(crate) struct Jail {
    root: OwnedFd,
}

impl Jail {
    pub(crate) fn of(process: &Process) -> Result<Self, Error> {
        Ok(Self { root: File::open(process.proc_path("root")).cannot("open the jail")?.into() })
    }

    pub(crate) fn remove_if_present(&self, name: &str) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.root, name, AtFlags::empty()) {
            Err(rustix::io::Errno::NOENT) => Ok(()),
            other => Ok(other?),
        }
    }
}

impl AsFd for Jail {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}
