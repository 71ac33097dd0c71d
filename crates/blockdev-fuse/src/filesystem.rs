//! The answers to the kernel's FUSE requests.
//!
//! A file's size and times never change, and a memory file is always opened with its cache kept.
//! Anything else would make the kernel drop pages that running VMs share.

use std::io;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, FileType};
use rustix::io::Errno;

use crate::table::{Node, Role, Table};
use crate::wire::{self, Attributes, Operation, ROOT_INODE, Request};

/// The readahead size, which is a compromise. Guests touch memory at random, so more readahead caches much
/// that nobody uses. Less makes more page faults wait for I/O, and under KVM each such fault costs a private
/// copy of the page.
const READAHEAD: u32 = 64 << 10;

/// Carries out a request, and makes `reply` the body of its answer.
pub(crate) fn answer(table: &Table, request: &Request, reply: &mut Vec<u8>) -> io::Result<()> {
    let node = || table.get(request.inode).ok_or(Errno::STALE);
    // A read overwrites the last reply's bytes, which saves zeroing them.
    if !matches!(request.operation, Operation::Read { .. }) {
        reply.clear();
    }
    match request.operation {
        Operation::Read { offset, size } => read(&*node()?, offset, size, reply)?,
        Operation::Write { offset, data } => {
            write(&*node()?, offset, data)?;
            wire::put_written(reply, data.len());
        }
        Operation::Fallocate { offset, length, mode } => {
            fallocate(&*node()?, offset, length, mode)?
        }
        Operation::Open => wire::put_opened(reply, open_flags(node()?.role)),
        Operation::Lookup(name) => {
            attributes(&*find(table, name).ok_or(Errno::NOENT)?).put_entry(reply)
        }
        // The name of an export that is gone is unlinked so that the kernel forgets it.
        Operation::Unlink(name) if find(table, name).is_some() => Err(Errno::BUSY)?,
        Operation::GetAttributes if request.inode == ROOT_INODE => {
            root_attributes().put_alone(reply)
        }
        Operation::GetAttributes => attributes(&*node()?).put_alone(reply),
        Operation::OpenDirectory => wire::put_opened(reply, 0),
        Operation::ReadDirectory { offset, size } => {
            for node in table.after(offset) {
                if !wire::put_directory_entry(reply, size, node.inode, &node.name) {
                    break;
                }
            }
        }
        Operation::StatFilesystem => wire::put_statistics(reply),
        Operation::Init { max_readahead } => wire::put_init(reply, max_readahead.min(READAHEAD)),
        Operation::Unlink(_) | Operation::Trivial | Operation::Forget => {}
        Operation::Unsupported => Err(Errno::NOSYS)?,
    }
    Ok(())
}

fn find(table: &Table, name: &[u8]) -> Option<Arc<Node>> {
    table.find(str::from_utf8(name).ok()?)
}

fn read(node: &Node, offset: u64, size: u32, reply: &mut Vec<u8>) -> io::Result<()> {
    let rest = node.device.size().saturating_sub(offset);
    reply.resize(u32::try_from(rest).map_or(size, |rest| rest.min(size)) as usize, 0);
    if reply.is_empty() { Ok(()) } else { node.device.read_at(reply, offset) }
}

fn write(node: &Node, offset: u64, data: &[u8]) -> io::Result<()> {
    match node.role {
        Role::Disk => node.device.write_patiently(data, offset),
        Role::Memory => Err(Errno::ROFS.into()),
    }
}

fn fallocate(node: &Node, offset: u64, length: u64, mode: u32) -> io::Result<()> {
    let mode = FallocateFlags::from_bits_retain(mode);
    let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
    match node.role {
        Role::Disk if zeroes => node.device.discard(offset, length),
        // Report success and change nothing. QEMU's balloon punches a hole in the file before it frees its
        // private pages, and frees nothing if the punch fails. But other VMs still need the file's content.
        Role::Memory if mode.contains(FallocateFlags::PUNCH_HOLE) => Ok(()),
        _ => Err(Errno::OPNOTSUPP.into()),
    }
}

fn open_flags(role: Role) -> u32 {
    let caching = match role {
        Role::Disk => wire::OPEN_DIRECT_IO | wire::OPEN_PARALLEL_DIRECT_WRITES,
        Role::Memory => wire::OPEN_KEEP_CACHE,
    };
    // With a flush, a close waits for this process, even the close of a dying VMM.
    caching | wire::OPEN_NO_FLUSH
}

fn root_attributes() -> Attributes {
    Attributes { inode: ROOT_INODE, size: 0, mode: FileType::Directory.as_raw_mode() | 0o700 }
}

/// A file's attributes. The mode can be permissive because only root can enter the mount's root folder.
/// Anyone else needs to be handed the file, as by a bind mount.
fn attributes(node: &Node) -> Attributes {
    let permissions = if node.role == Role::Disk { 0o666 } else { 0o644 };
    Attributes {
        inode: node.inode,
        size: node.device.size(),
        mode: FileType::RegularFile.as_raw_mode() | permissions,
    }
}
