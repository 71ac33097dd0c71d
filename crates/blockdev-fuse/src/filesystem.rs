//! The answers to the kernel's FUSE requests.
//!
//! A file's size and times never change, and a memory file is always opened with its cache kept.
//! Anything else would make the kernel drop pages that running VMs share.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, Request, WriteFlags,
};
use rustix::fs::FallocateFlags;

use crate::table::{Node, Role, Table};
use crate::worker_pool::WorkerPool;

const FOREVER: Duration = Duration::from_secs(1 << 30);

/// The readahead size, which is a compromise. Guests touch memory at random, so more readahead caches much
/// that nobody uses. Less makes more page faults wait for I/O, and under KVM each such fault costs a private
/// copy of the page.
const READAHEAD: u32 = 64 << 10;

#[derive(Clone)]
pub(crate) struct Files {
    table: Arc<Table>,
    workers: Arc<WorkerPool>,
}

impl Files {
    pub(crate) fn new(table: Arc<Table>, workers: Arc<WorkerPool>) -> Self {
        Self { table, workers }
    }

    /// Runs `operation` on the file with this inode, and converts its error to an errno.
    fn with<T>(
        &self,
        inode: INodeNo,
        operation: impl FnOnce(&Node) -> io::Result<T>,
    ) -> Result<T, Errno> {
        let node = self.table.get(inode.0).ok_or(Errno::ESTALE)?;
        operation(&node).map_err(|error| error.raw_os_error().map_or(Errno::EIO, Errno::from_i32))
    }

    fn answer_read(&self, inode: INodeNo, offset: u64, size: u32, reply: ReplyData) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        BUFFER.with_borrow_mut(|buffer| {
            let read = self.with(inode, |node| {
                let rest = node.device.size().saturating_sub(offset);
                buffer.resize(u32::try_from(rest).map_or(size, |rest| rest.min(size)) as usize, 0);
                if buffer.is_empty() { Ok(()) } else { node.device.read_at(buffer, offset) }
            });
            match read {
                Ok(()) => reply.data(buffer),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn answer_write(&self, inode: INodeNo, offset: u64, data: &[u8], reply: ReplyWrite) {
        let written = self.with(inode, |node| match node.role {
            Role::Disk => node.device.write_at(data, offset),
            Role::Memory => Err(rustix::io::Errno::ROFS.into()),
        });
        if written != Err(Errno::ENOSPC) {
            return confirm(reply, written, data);
        }
        // Wait for free space on a new thread, so as not to block one of the threads that serve all guests'
        // reads. If the thread cannot be spawned, the reply is dropped, which answers the write with an
        // error.
        let files = self.clone();
        let data = data.to_vec();
        let _ = std::thread::Builder::new().name("await-room".into()).spawn(move || {
            let written = files.with(inode, |node| node.device.write_patiently(&data, offset));
            confirm(reply, written, &data);
        });
    }
}

impl Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // These calls fail only if the kernel does not allow the value. The kernel's own value then stays in
        // effect.
        let _ = config.set_max_readahead(READAHEAD);
        let _ = config.set_max_background(256);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| self.table.find(name)) {
            Some(node) => reply.entry(&FOREVER, &attributes(&node), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        if inode == INodeNo::ROOT {
            return reply.attr(&FOREVER, &ROOT);
        }
        match self.with(inode, |node| Ok(attributes(node))) {
            Ok(attributes) => reply.attr(&FOREVER, &attributes),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        for node in self.table.after(offset) {
            if reply.add(INodeNo(node.inode), node.inode, FileType::RegularFile, &node.name) {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let caching = match self.with(inode, |node| Ok(node.role)) {
            Ok(Role::Disk) => {
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            }
            Ok(Role::Memory) => FopenFlags::FOPEN_KEEP_CACHE,
            Err(errno) => return reply.error(errno),
        };
        // Without NOFLUSH, every close of the file waits for an answer from this process, even when a VMM is dying.
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.workers.serve(|| self.answer_read(inode, offset, size, reply));
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        self.workers.serve(|| self.answer_write(inode, offset, data, reply));
    }

    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        let punch = |node: &Node| match node.role {
            Role::Disk if zeroes => node.device.discard(offset, length),
            // Report success and change nothing. QEMU's balloon punches a hole in the file before it frees
            // its private pages, and frees nothing if the punch fails. But other VMs still need the file's
            // content.
            Role::Memory if mode.contains(FallocateFlags::PUNCH_HOLE) => Ok(()),
            _ => Err(rustix::io::Errno::OPNOTSUPP.into()),
        };
        self.workers.serve(|| match self.with(inode, punch) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}

fn confirm(reply: ReplyWrite, written: Result<(), Errno>, data: &[u8]) {
    match written.and_then(|()| u32::try_from(data.len()).map_err(|_| Errno::EINVAL)) {
        Ok(length) => reply.written(length),
        Err(errno) => reply.error(errno),
    }
}

const ROOT: FileAttr = FileAttr {
    ino: INodeNo::ROOT,
    size: 0,
    blocks: 0,
    atime: UNIX_EPOCH,
    mtime: UNIX_EPOCH,
    ctime: UNIX_EPOCH,
    crtime: UNIX_EPOCH,
    kind: FileType::Directory,
    perm: 0o700,
    nlink: 2,
    uid: 0,
    gid: 0,
    rdev: 0,
    flags: 0,
    blksize: 4096,
};

/// A file's attributes. The mode can be permissive because only root can enter the mount's root folder.
/// Anyone else needs to be handed the file, as by a bind mount.
fn attributes(node: &Node) -> FileAttr {
    let size = node.device.size();
    FileAttr {
        ino: INodeNo(node.inode),
        size,
        blocks: size / 512,
        kind: FileType::RegularFile,
        perm: if node.role == Role::Disk { 0o666 } else { 0o644 },
        nlink: 1,
        ..ROOT
    }
}
