//! The lab's two processes, QEMU and virtiofsd. Neither outlives xtask, however that ends.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStderr, ChildStdin, ChildStdout, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use guest_assets::Kernel;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Shape;
use super::job::Job;
use crate::process::{self, Running};
use crate::progress::tail;
use crate::workspace::Workspace;

const SCRATCH_SIZE: u64 = 256 << 30;

/// Paths are relative to the job's folder. `-cpu max` emulates AMD's virtualization extensions; left
/// out are five-level paging and the "fast" string copies, which the emulator does a byte at a time,
/// and `cmpxchg16b`, after which QEMU 7.2 leaves junk in EFLAGS that now and then panics a kernel.
/// AVX is out too: nested guests are told a wrong size for its state, so their kernels do not enable
/// it, and a program that trusts CPUID alone dies of an illegal instruction.
/// There is one CPU because with two, nested guests now and then hang after a restore.
const QEMU_OPTIONS: &str = "
    -nodefaults -no-user-config -no-reboot -display none
    -machine q35,memory-backend=ram,sata=off,smbus=off,i8042=off -accel tcg
    -cpu max,la57=off,erms=off,fsrm=off,cx16=off,avx=off,avx2=off,fma=off,f16c=off,vaes=off -smp 1
    -serial file:console.log
    -device virtio-serial-pci,max_ports=4
    -chardev file,id=out,path=/dev/stdout -device virtserialport,chardev=out,nr=1,name=stdout
    -chardev file,id=err,path=/dev/stderr -device virtserialport,chardev=err,nr=2,name=stderr
    -chardev pipe,id=pulse,path=/dev/stdin -device virtserialport,chardev=pulse,nr=3,name=pulse
    -chardev socket,id=fs,path=virtiofs.sock -device vhost-user-fs-pci,chardev=fs,tag=host";

/// With `norandmaps`, the emulator translates a program once, not each time that it is started.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check mitigations=off \
                              init_on_alloc=0 norandmaps cryptomgr.notests rootfstype=virtiofs root=host rw";

/// A running lab; dropping it pulls the plug.
pub(super) struct Machine {
    qemu: Running,
    virtiofsd: Running,
    logs: [PathBuf; 2],
    _scratch: File,
}

impl Machine {
    /// Returns the machine, and the job's standard output and error. QEMU's own messages join the latter.
    pub(super) fn start(
        workspace: &Workspace,
        kernel: &Kernel,
        job: &Job,
        shape: Shape,
    ) -> Result<(Self, ChildStdout, ChildStderr)> {
        let logs = [job.file("virtiofsd.log"), job.file("console.log")];
        let socket = UnixListener::bind(job.file("virtiofs.sock"))?;
        let virtiofsd =
            Virtiofsd::find().context("virtiofsd is not installed; run `cargo xtask setup`")?;
        let virtiofsd = virtiofsd.serve(socket, File::create(&logs[0])?)?;
        let scratch = scratch_disk(workspace)?;

        let mut qemu = tethered("qemu-system-x86_64");
        qemu.current_dir(job.dir()).args(QEMU_OPTIONS.split_whitespace());
        // Memory is not reserved, so the host pays only for what the lab touches.
        let memory = if shape == Shape::Production { "96G" } else { "8G" };
        qemu.args(["-m", memory, "-object"]);
        qemu.arg(format!("memory-backend-memfd,id=ram,size={memory},share=on,reserve=off"));
        qemu.arg("-drive").arg(format!(
            "if=virtio,format=raw,cache=unsafe,discard=unmap,file={}",
            path_of(&scratch)
        ));
        qemu.arg("-kernel").arg(kernel.image());
        qemu.arg("-append").arg(format!(
            "{KERNEL_OPTIONS} init=/bin/bash -- {0}/init.sh {0}",
            job.dir().display()
        ));
        let mut qemu = Running::spawn(
            qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()),
        )?;
        let (stdout, stderr) =
            qemu.0.stdout.take().zip(qemu.0.stderr.take()).context("QEMU has no output")?;
        let pulse = qemu.0.stdin.take().context("QEMU has no input")?;
        thread::spawn(|| keep_awake(pulse));
        Ok((Self { qemu, virtiofsd, logs, _scratch: scratch }, stdout, stderr))
    }

    /// The ends of virtiofsd's log and of the console.
    pub(super) fn last_words(&self) -> String {
        self.logs.each_ref().map(|log| tail(log)).join("\n").trim().into()
    }
}

/// Interrupts the lab once a second, until it ends.
///
/// While it runs nested guests, QEMU 7.2 now and then overlooks a pending interrupt. If that is the
/// timer's, the lab sleeps until another comes.
fn keep_awake(mut pulse: ChildStdin) {
    while pulse.write_all(b".").is_ok() {
        thread::sleep(Duration::from_secs(1));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // Writes to the host's files are never held back in the lab, so there is nothing to save.
        for Running(child) in [&mut self.qemu, &mut self.virtiofsd] {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// An installed virtiofsd, with the options that its dialect takes.
pub(crate) struct Virtiofsd {
    program: &'static str,
    options: &'static str,
}

impl Virtiofsd {
    pub(crate) fn find() -> Option<Self> {
        let standalone = Self {
            program: "/usr/libexec/virtiofsd",
            options: "--shared-dir=/ --sandbox=none --cache=always --log-level=warn",
        };
        let from_qemu = Self {
            program: "/usr/lib/qemu/virtiofsd",
            options: "-o source=/,sandbox=chroot,cache=always,log_level=warn",
        };
        [standalone, from_qemu].into_iter().find(|virtiofsd| Path::new(virtiofsd.program).is_file())
    }

    fn serve(&self, socket: UnixListener, log: File) -> Result<Running> {
        // It holds a descriptor for each file that the lab has cached. Left to itself it would ask
        // for a million, and give up where the hard limit is lower.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let mut command = tethered(self.program);
        command.args(self.options.split(' ')).args(["--rlimit-nofile=0", "--fd=0"]);
        Running::spawn(command.stdin(OwnedFd::from(socket)).stdout(log.try_clone()?).stderr(log))
    }
}

/// A command that the kernel kills when xtask dies, and that leaves Ctrl-C to xtask.
fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).arg(program).process_group(0);
    command
}

/// An empty ext4 in a sparse file with no name, which therefore cannot be left behind.
fn scratch_disk(workspace: &Workspace) -> Result<File> {
    let disk = tempfile::tempfile_in(&workspace.cache).context("cannot create the lab's disk")?;
    disk.set_len(SCRATCH_SIZE)?;
    let mut mke2fs = process::as_root("mke2fs".as_ref());
    mke2fs.args(["-q", "-t", "ext4", "-O", "^has_journal,^resize_inode,sparse_super2"]);
    mke2fs.args(["-E", "assume_storage_prezeroed=1,num_backup_sb=0"]).arg(path_of(&disk));
    workspace.signals.run(&mut mke2fs)?;
    Ok(disk)
}

fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}
