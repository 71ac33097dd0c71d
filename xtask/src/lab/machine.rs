//! The lab's two processes, QEMU and virtiofsd. Neither outlives xtask, even if xtask is killed.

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

/// QEMU's fixed options. Paths are relative to the job's folder.
///
/// `-cpu max` emulates AMD's virtualisation extensions. These features are turned off:
///
/// - Five-level paging.
/// - The "fast" string copies, which the emulator does one byte at a time.
/// - `cmpxchg16b`, after which QEMU 7.2 leaves junk in EFLAGS that sometimes panics a kernel.
/// - AVX. Nested guests are told a wrong size for its state, so their kernels do not enable it, and a program
///   that trusts CPUID alone dies of an illegal instruction.
///
/// The lab has one CPU, because with two, nested guests sometimes hang after a restore.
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

/// The lab kernel's command line. With `norandmaps`, the emulator translates a program once, and not each
/// time that it is started.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check mitigations=off \
                              init_on_alloc=0 norandmaps cryptomgr.notests rootfstype=virtiofs root=host rw";

/// A running lab. Dropping it kills the machine without a shutdown.
pub(super) struct Machine {
    qemu: Running,
    virtiofsd: Running,
    logs: [PathBuf; 2],
    _scratch: File,
}

impl Machine {
    /// Starts the lab. Returns the machine, and the job's standard output and error. QEMU's own messages also
    /// go to standard error.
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

        let mut qemu = dies_with_xtask("qemu-system-x86_64");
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

    /// Returns the last lines of virtiofsd's log and of the console.
    pub(super) fn log_tails(&self) -> String {
        self.logs.each_ref().map(|log| tail(log)).join("\n").trim().into()
    }
}

/// Raises an interrupt in the lab once a second, by writing to a serial port, until the lab ends.
///
/// While it runs nested guests, QEMU 7.2 sometimes misses a pending interrupt. If that is the timer
/// interrupt, the lab sleeps until another interrupt comes.
fn keep_awake(mut pulse: ChildStdin) {
    while pulse.write_all(b".").is_ok() {
        thread::sleep(Duration::from_secs(1));
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // Killing is safe: the lab never caches writes to the host's files, so there is nothing to flush.
        for Running(child) in [&mut self.qemu, &mut self.virtiofsd] {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// An installed virtiofsd, with its options. The standalone version and QEMU's take different options.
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
        // virtiofsd holds a descriptor for each file that the lab has cached, so raise xtask's limit on open
        // files, which virtiofsd inherits. Left to itself, virtiofsd would ask for a million, and exit if the
        // hard limit is lower.
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let mut command = dies_with_xtask(self.program);
        command.args(self.options.split(' ')).args(["--rlimit-nofile=0", "--fd=0"]);
        Running::spawn(command.stdin(OwnedFd::from(socket)).stdout(log.try_clone()?).stderr(log))
    }
}

/// Makes a command that the kernel kills when xtask dies. It has its own process group, so Ctrl-C reaches
/// only xtask.
fn dies_with_xtask(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).arg(program).process_group(0);
    command
}

/// Makes an empty ext4 filesystem in a sparse file. The file has no name, so it cannot be left behind.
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
