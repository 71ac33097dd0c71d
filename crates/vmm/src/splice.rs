//! Puts a guest's memory together from several files, inside a VMM that knows of only one.
//!
//! The host caches a page once for each file that has it. If every snapshot had a memory file of its own, a
//! resumed guest would share nothing with its relatives. So the VMM is stopped just as it has mapped the snapshot's
//! file, before anything has touched that memory. The files of the snapshot's ancestors are then mapped over it,
//! and the few pages that differ from those are copied in. This is the *splice*.
//!
//! Afterwards the memory has exactly the bytes that it had before. So the VMM needs no change and cannot tell,
//! and its record of written pages stays right.

#![expect(
    clippy::cast_possible_truncation,
    reason = "registers hold addresses, descriptors and error numbers alike"
)]

mod tracee;

use std::ffi::CString;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use self::tracee::{Call, Tracee};
use crate::memory::{GuestMemory, Region};
use crate::write_tracker::WriteTracker;
use crate::{Error, Process};

/// The most ranges that Linux takes in one call to `process_vm_writev`.
const RANGES_PER_WRITE: usize = 1024;
const NOBODY: u32 = 65_534;

/// How a snapshot's memory is put together. Ranges are in bytes from the start of that memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    /// What is mapped. The ranges of all sources together cover the memory exactly once.
    pub sources: Vec<Source>,
    /// The ranges that are then overwritten, in ascending order.
    pub copies: Vec<Range<u64>>,
    /// The bytes of all `copies`, one after another.
    #[serde(skip)]
    pub copied_bytes: Vec<u8>,
}

/// Something that is mapped into a guest's memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// A file that is as large as the memory. With `None`, the ranges are zeros, and cost nothing until they
    /// are written.
    pub file: Option<PathBuf>,
    /// Whether nothing has read the file yet, so that the host has none of it cached.
    pub is_cold: bool,
    /// Where it is mapped, in ascending order. Each range is also the part of the file that is mapped there.
    pub ranges: Vec<Range<u64>>,
}

impl Source {
    /// The parts of `ranges` that this source is mapped at. Both are in ascending order.
    pub fn overlap(&self, ranges: &[Range<u64>]) -> Vec<Range<u64>> {
        let within = |mapped: &Range<u64>| {
            let Range { start, end } = *mapped;
            let later = &ranges[ranges.partition_point(|range| range.end <= start)..];
            later
                .iter()
                .take_while(move |range| range.start < end)
                .map(move |range| range.start.max(start)..range.end.min(end))
        };
        self.ranges.iter().flat_map(within).collect()
    }
}

/// Checks that this process may splice. A host can forbid that by its rules for `ptrace`.
pub fn probe_splice() -> io::Result<()> {
    let mut command = Command::new("cat");
    if rustix::process::geteuid().is_root() {
        // A VMM belongs to another user, and tracing such a process takes more rights.
        command.uid(NOBODY);
    }
    let mut child = command.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let pid = child.id().cast_signed();
    let input = child.stdin.take();
    // The end of the tracing thread kills the child.
    let probe = std::thread::spawn(move || {
        let mut tracee = Tracee::seize(pid)?;
        // Its next call may be a read, which must not wait.
        drop(input);
        tracee.next_call()?;
        let _whatever_it_was = tracee.finish_call()?;
        tracee.run(&[Call::new(libc::SYS_getpid, [])]).map(drop)
    });
    let outcome = probe.join().expect("the probe does not panic");
    child.kill().and_then(|()| child.wait()).and(outcome)
}

/// A splice that waits for its VMM to map the guest's memory.
pub struct Splice(oneshot::Receiver<io::Result<GuestMemory>>);

impl Splice {
    /// Attaches to a VMM that is about to be told to map `memory` privately. `path_in_vmm` gives the path by
    /// which the VMM can open the file of a source, from that source's position in `layout`.
    pub async fn attach(
        vmm: &Process,
        memory: &Path,
        layout: &Arc<Layout>,
        path_in_vmm: impl Fn(usize, &Path) -> PathBuf,
    ) -> Result<Self, Error> {
        let path_of = |(position, source): (usize, &Source)| {
            source.file.as_deref().map(|file| path_in_vmm(position, file))
        };
        let job = Job {
            vmm: vmm.clone(),
            memory: memory.to_owned(),
            paths_in_vmm: layout.sources.iter().enumerate().map(path_of).collect(),
            layout: Arc::clone(layout),
        };
        let (attached, is_attached) = oneshot::channel();
        let (done, outcome) = oneshot::channel();
        // Only the thread that has attached to a process may trace it.
        let trace = move || match Tracee::seize(job.vmm.pid()) {
            Ok(tracee) => {
                let _ = attached.send(Ok(()));
                let _ = done.send(job.run(tracee));
            }
            Err(error) => _ = attached.send(Err(error)),
        };
        std::thread::Builder::new().name("splice".into()).spawn(trace).map_err(Error::Splice)?;
        is_attached.await.map_err(io::Error::other).flatten().map_err(Error::Splice)?;
        Ok(Self(outcome))
    }

    /// Runs `load`, which makes the VMM map its memory, and splices meanwhile. A splice that fails kills the VMM.
    pub async fn during(
        self,
        load: impl Future<Output = Result<(), Error>>,
    ) -> Result<GuestMemory, Error> {
        let spliced = async {
            match self.0.await.map_err(io::Error::other).flatten() {
                // The VMM has ended by itself, and `load` will say why.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(Err(error)),
                outcome => outcome.map(Ok).map_err(Error::Splice),
            }
        };
        tokio::try_join!(biased; spliced, load)?.0.map_err(Error::Splice)
    }
}

struct Job {
    vmm: Process,
    memory: PathBuf,
    layout: Arc<Layout>,
    /// For each source, the path of its file as the VMM sees it.
    paths_in_vmm: Vec<Option<PathBuf>>,
}

impl Job {
    fn run(&self, mut tracee: Tracee) -> io::Result<GuestMemory> {
        let mut memory = self.await_mapping(&mut tracee)?;
        let flags = libc::O_CLOEXEC.cast_unsigned() | linux_raw_sys::general::UFFD_USER_MODE_ONLY;
        let mut opens = vec![Call::new(libc::SYS_userfaultfd, [flags.into()])];
        for path in self.paths_in_vmm.iter().flatten() {
            let path = tracee
                .put(CString::new(path.clone().into_os_string().into_vec())?.as_bytes_with_nul())?;
            opens
                .push(Call::new(libc::SYS_open, [path, (libc::O_RDONLY | libc::O_CLOEXEC) as u64]));
        }
        let mut opened = tracee.run(&opens)?.into_iter();
        // A host that has no userfaultfd only loses the shorter freezes.
        let userfaultfd = opened.next().and_then(Result::ok);
        memory.tracker = userfaultfd.and_then(|fd| WriteTracker::take(&self.vmm, fd as i32).ok());
        let files = opened.collect::<io::Result<Vec<_>>>()?;

        let mut calls = self.mappings(&memory, &files);
        calls.extend(files.iter().chain(&userfaultfd).map(|fd| Call::new(libc::SYS_close, [*fd])));
        tracee.run(&calls)?.into_iter().try_for_each(|result| result.map(drop))?;
        self.copy_into(&memory)?;
        tracee.detach()?;
        Ok(memory)
    }

    /// Lets the VMM run until it has mapped all of the memory file. Firecracker maps a large one in several parts.
    fn await_mapping(&self, tracee: &mut Tracee) -> io::Result<GuestMemory> {
        let file = self.memory.metadata()?;
        let is_memory_file = |fd: i32| {
            let open = self.vmm.proc_path(&format!("fd/{fd}")).metadata();
            open.is_ok_and(|open| (open.dev(), open.ino()) == (file.dev(), file.ino()))
        };
        let mut regions = Vec::<Region>::new();
        while regions.iter().map(Region::len).sum::<u64>() < file.len() {
            let Call { number, arguments: [_, length, _, _, fd, offset] } = tracee.next_call()?;
            let result = tracee.finish_call()?;
            if number == libc::SYS_mmap && is_memory_file(fd as i32) {
                // QEMU tries one set of flags after another.
                regions.extend(
                    result.map(|address| Region { address, range: offset..offset + length }),
                );
            }
        }
        Ok(GuestMemory::new(self.vmm.clone(), regions))
    }

    /// The calls that map each source. `files` are the descriptors of the sources that have a file.
    fn mappings(&self, memory: &GuestMemory, files: &[u64]) -> Vec<Call> {
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        let private = (libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE) as u64;
        let mut files = files.iter();
        let mut calls = Vec::new();
        for source in &self.layout.sources {
            let fd = source.file.as_ref().and_then(|_| files.next());
            if source.file.as_ref() == Some(&self.memory) {
                continue;
            }
            for part in source.ranges.iter().flat_map(|range| memory.locate(range)) {
                let (flags, fd, offset) = match fd {
                    Some(fd) => (private, *fd, part.range.start),
                    None => (private | libc::MAP_ANONYMOUS as u64, u64::MAX, 0),
                };
                let arguments = [part.address, part.len(), protection, flags, fd, offset];
                calls.push(Call::new(libc::SYS_mmap, arguments));
            }
        }
        calls
    }

    fn copy_into(&self, memory: &GuestMemory) -> io::Result<()> {
        let parts = self.layout.copies.iter().flat_map(|range| memory.locate(range));
        let target =
            |part: Region| RemoteIoVec { base: part.address as usize, len: part.len() as usize };
        let targets = Vec::from_iter(parts.map(target));
        let mut rest = &self.layout.copied_bytes[..];
        for batch in targets.chunks(RANGES_PER_WRITE) {
            let length = batch.iter().map(|target| target.len).sum();
            let bytes = rest.split_off(..length).ok_or(io::ErrorKind::UnexpectedEof)?;
            if process_vm_writev(Pid::from_raw(self.vmm.pid()), &[IoSlice::new(bytes)], batch)?
                < length
            {
                return Err(io::Error::other("a page beneath a copied one cannot be read"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_probe_ends_whichever_call_it_interrupts() {
        (0..200).for_each(|_| super::probe_splice().unwrap());
    }
}
