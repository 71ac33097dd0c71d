//! The jail: the root filesystem of one Firecracker process.
//!
//! The jail is a tmpfs in the VMM's own mount namespace. So it adds no mount to the host, vanishes with the
//! process, and allows device nodes wherever the VM's folder lies. A tmpfs also removes the cost of the
//! `fsync` that Firecracker does on a snapshot while the guest is frozen.
//!
//! The jail starts empty. The VM's files are added once Firecracker is waiting in it, before it has run any
//! guest. Only a volume is added later. Firecracker is not trusted by then, so no link in the jail is followed.
//!
//! File names are the same in every jail, because a snapshot records the paths of its disks.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, chown, lchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};

use rustix::fs::{AtFlags, CWD, FileType, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use vmm::{Context, Error, Origin, Process, Spec, VmmSpec};

pub(crate) const SOCKET: &str = "api.sock";
const LOG: &str = "log";
pub(crate) const DISK: &str = "disk";
pub(crate) const KERNEL: &str = "kernel";
pub(crate) const INITRAMFS: &str = "initramfs";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const STATE: &str = "state";
pub(crate) const CAPTURED_MEMORY: &str = "captured-memory";
pub(crate) const CAPTURED_STATE: &str = "captured-state";

/// The jailer requires an id. It can be a constant, because each jail has its own base folder.
const ID: &str = "vm";
/// The jail's initial size, which is enough for the Firecracker binary and two device states.
const OWN_ROOM: u64 = 128 << 20;

#[derive(Debug)]
pub(crate) struct Jailer {
    pub(crate) program: PathBuf,
    pub(crate) firecracker: PathBuf,
}

impl Jailer {
    /// Makes a jail, and starts Firecracker in it.
    pub(crate) async fn spawn(
        self: &Arc<Self>,
        vmm_spec: &VmmSpec,
    ) -> Result<(Process, Jail), Error> {
        let jailer = Arc::clone(self);
        let base = vmm_spec.dir.join("jail");
        let uid = vmm_spec.uid;
        let log = vmm_spec.dir.join(vmm::VMM_LOG);
        let (sender, receiver) = mpsc::channel();
        let prepare = move || {
            let name = jailer.firecracker.file_name().unwrap_or_default();
            let root = base.join(name).join(ID).join("root");
            mount_privately(&base, &root).cannot("mount the jail")?;
            let given = chown(&log, Some(uid), Some(uid));
            given
                .and_then(|()| attach(&detached(&log)?, &root.join(LOG), MountFlags::empty()))
                .cannot("share the log")?;
            // With huge pages, one write to a page of zeros would take 2 MiB of the host's memory.
            rustix::thread::disable_transparent_huge_pages(true).cannot("turn off huge pages")?;
            let _ = sender.send(File::open(&root).cannot("open the jail")?);
            Ok(jailer.command(&base, uid))
        };
        let process = Process::spawn(vmm_spec, prepare).await?;
        let root = receiver.try_recv().expect("the jail is sent before the process starts");
        Ok((process, Jail { root: root.into() }))
    }

    fn command(&self, base: &Path, uid: u32) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--exec-file").arg(&self.firecracker).arg("--chroot-base-dir").arg(base);
        command.args(["--id", ID, "--uid", &uid.to_string(), "--gid", &uid.to_string()]);
        // At the info level the log shows an orderly exit, even if no server was running to get the exit
        // status.
        command.args(["--", "--api-sock", SOCKET, "--log-path", LOG, "--level", "Info"]);
        command.arg("--show-level").stdin(Stdio::null());
        command
    }
}

/// Moves this thread to a new mount namespace, with a tmpfs at `base` that has the folder `root`.
fn mount_privately(base: &Path, root: &Path) -> io::Result<()> {
    fs::create_dir(base)?;
    unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
    // Huge pages are off: in a memory diff, the unwritten rest of a huge page would read as zeroed memory.
    let options = CString::new(format!("size={OWN_ROOM},mode=0700,huge=never"))?;
    mount::mount("jail", base, "tmpfs", MountFlags::NOSUID, options.as_c_str())?;
    fs::create_dir_all(root)
}

/// Stops this thread from sharing its root and working directory with other threads, and also unshares what
/// `more` names.
#[expect(unsafe_code, reason = "rustix has no safe call that leaves the descriptors shared")]
fn unshare(more: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsound, and that is not asked for.
    Ok(unsafe { rustix::thread::unshare_unsafe((more | UnshareFlags::FS) - UnshareFlags::FILES) }?)
}

/// Puts the files that `spec` names in the jail of `process`. The process must already have entered its jail.
pub(crate) async fn populate(process: &Process, spec: &Spec, uid: u32) -> Result<(), Error> {
    let spec = spec.clone();
    change_jail(process, move |namespace| add_files(namespace, &spec, uid)).await
}

/// Puts `disk` in the jail of `process`, in place of the file of the volume drive at `position`.
pub(crate) async fn replace_volume(
    process: &Process,
    position: usize,
    disk: &Path,
) -> Result<(), Error> {
    let path = disk.to_owned();
    let replace = move |namespace: &File| {
        let backing = Backing::of(Some(&path))?;
        let name = volume_name(position);
        enter(namespace)?;
        fs::remove_file(&name)?;
        backing.add_as(&name, fs::metadata("/")?.uid())
    };
    change_jail(process, replace).await
}

/// Runs `change` on a thread of its own, which may [`enter`] the mount namespace that it is given.
async fn change_jail(
    process: &Process,
    change: impl FnOnce(&File) -> io::Result<()> + Send + 'static,
) -> Result<(), Error> {
    let namespace = File::open(process.proc_path("ns/mnt")).cannot("find the jail")?;
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::Builder::new()
        .name("vmm-jail".into())
        .spawn(move || sender.send(change(&namespace)))
        .cannot("start a thread")?;
    receiver.await.map_err(io::Error::other).flatten().cannot("fill the jail")
}

/// Moves the calling thread into a jail for good.
fn enter(namespace: &File) -> io::Result<()> {
    unshare(UnshareFlags::empty())?;
    Ok(rustix::thread::move_into_link_name_space(
        namespace.as_fd(),
        Some(LinkNameSpaceType::Mount),
    )?)
}

/// The id of the volume drive at `position`, which is also the name of its file in the jail.
pub(crate) fn volume_name(position: usize) -> String {
    format!("volume{position}")
}

/// What a drive serves, in a form that can be taken into a jail.
enum Backing {
    Empty,
    /// A block device's number.
    Device(u64),
    /// A detached mount of a file.
    File(OwnedFd),
}

impl Backing {
    fn of(disk: Option<&Path>) -> io::Result<Self> {
        let Some(path) = disk else { return Ok(Self::Empty) };
        let metadata = path.metadata()?;
        if metadata.file_type().is_block_device() {
            Ok(Self::Device(metadata.rdev()))
        } else {
            detached(path).map(Self::File)
        }
    }

    fn add_as(&self, name: &str, uid: u32) -> io::Result<()> {
        let (kind, device) = match self {
            Self::Empty => (FileType::RegularFile, 0),
            Self::Device(number) => (FileType::BlockDevice, *number),
            Self::File(file) => return attach(file, name.as_ref(), MountFlags::empty()),
        };
        rustix::fs::mknodat(CWD, name, kind, Mode::RUSR | Mode::WUSR, device)?;
        lchown(name, Some(uid), Some(uid))
    }
}

/// The name in the jail of the file that a memory's layout has at `position`.
pub(crate) fn source_name(position: usize) -> PathBuf {
    format!("{MEMORY}-{position}").into()
}

/// Mounts or copies the VM's files into the jail. The calling thread is left in the jail's mount namespace.
fn add_files(namespace: &File, spec: &Spec, uid: u32) -> io::Result<()> {
    let mut mounts = Vec::<(PathBuf, _, _)>::new();
    let mut state = None;
    let mut drives = vec![(DISK.to_owned(), Backing::of(Some(&spec.disk))?)];
    for (position, disk) in spec.volume_drives.iter().enumerate() {
        drives.push((volume_name(position), Backing::of(disk.as_deref())?));
    }
    match &spec.origin {
        Origin::Boot { kernel, initramfs } => {
            mounts.push((KERNEL.into(), detached(kernel)?, MountFlags::RDONLY));
            mounts.push((INITRAMFS.into(), detached(initramfs)?, MountFlags::RDONLY));
        }
        Origin::Snapshot { memory, device_state, layout } => {
            // Mount the memory files read-only. They are FUSE files, and even a write that one refuses would
            // reach the page cache that other VMs share.
            mounts.push((MEMORY.into(), detached(memory)?, MountFlags::RDONLY));
            let sources = layout.iter().flat_map(|layout| layout.sources.iter().enumerate());
            for (position, source) in sources {
                if let Some(file) = source.file.as_ref().filter(|file| *file != memory) {
                    mounts.push((source_name(position), detached(file)?, MountFlags::RDONLY));
                }
            }
            state = Some(fs::read(device_state)?);
        }
    }

    enter(namespace)?;
    // Grow the tmpfs, because a capture may hold all of the guest's memory.
    let room = OWN_ROOM + spec.machine.memory_bytes();
    mount::mount_remount("/", MountFlags::NOSUID, format!("size={room}"))?;
    drives.iter().try_for_each(|(name, backing)| backing.add_as(name, uid))?;
    if let Some(state) = state {
        fs::write(STATE, state)?;
        chown(STATE, Some(uid), Some(uid))?;
    }
    mounts.iter().try_for_each(|(name, file, flags)| attach(file, name, *flags))
}

/// Makes a detached bind mount of one file, which belongs to no mount namespace yet.
fn detached(file: &Path) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(mount::open_tree(CWD, file, flags)?)
}

fn attach(file: &OwnedFd, target: &Path, flags: MountFlags) -> io::Result<()> {
    File::create_new(target)?;
    mount::move_mount(file, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    let flags = flags | MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(mount::mount_remount(target, flags, "")?)
}

/// A handle on a jail's root folder, for use from outside. The VMM owns the folder, so nothing in it is
/// trusted.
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
