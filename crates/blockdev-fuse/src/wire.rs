//! The messages of the kernel's FUSE protocol that this filesystem needs, as `linux/fuse.h` defines them.
//!
//! A FUSE library would read requests into buffers of its own, and those would die with this process. See
//! [`crate::request_buffer`] for why they must not.

use bytes::{Buf, BufMut};

/// The most bytes in one read or write.
pub(crate) const MAX_TRANSFER: u32 = 512 << 10;
/// The size of the buffer that a request is read into. It has room for a write's headers too.
pub(crate) const MAX_REQUEST: usize = MAX_TRANSFER as usize + 4096;
pub(crate) const ROOT_INODE: u64 = 1;

const HEADER_LEN: usize = 40;
const WRITE_HEADER_LEN: usize = 40;
/// How many seconds the kernel may cache a name or attributes.
const FOREVER: u64 = 1 << 30;

pub(crate) const OPEN_DIRECT_IO: u32 = 1;
pub(crate) const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub(crate) const OPEN_NO_FLUSH: u32 = 1 << 5;
pub(crate) const OPEN_PARALLEL_DIRECT_WRITES: u32 = 1 << 6;

pub(crate) struct Request<'a> {
    /// The number by which the reply names the request.
    pub(crate) id: u64,
    pub(crate) inode: u64,
    pub(crate) operation: Operation<'a>,
}

pub(crate) enum Operation<'a> {
    Init {
        max_readahead: u32,
    },
    Lookup(&'a [u8]),
    Unlink(&'a [u8]),
    GetAttributes,
    StatFilesystem,
    Open,
    OpenDirectory,
    ReadDirectory {
        offset: u64,
        size: u32,
    },
    Read {
        offset: u64,
        size: u32,
    },
    Write {
        offset: u64,
        data: &'a [u8],
    },
    Fallocate {
        offset: u64,
        length: u64,
        mode: u32,
    },
    /// A release, a flush, an fsync or the unmount, none of which needs any work.
    Trivial,
    /// The kernel forgets inodes. This gets no reply.
    Forget,
    Unsupported,
}

impl<'a> Request<'a> {
    /// Parses the request at the start of `buffer`. Returns `None` if the buffer holds none.
    pub(crate) fn parse(buffer: &'a [u8]) -> Option<Self> {
        let mut header = buffer.get(..HEADER_LEN)?;
        let len = header.get_u32_le() as usize;
        let opcode = header.get_u32_le();
        let id = header.get_u64_le();
        let inode = header.get_u64_le();
        let body = buffer.get(HEADER_LEN..len)?;
        let u32_at = |at: usize| body.get(at..)?.try_get_u32_le().ok();
        let u64_at = |at: usize| body.get(at..)?.try_get_u64_le().ok();
        let name = || body.split(|byte| *byte == 0).next();
        let operation = match opcode {
            1 => Operation::Lookup(name()?),
            2 | 42 => Operation::Forget,
            3 => Operation::GetAttributes,
            10 => Operation::Unlink(name()?),
            14 => Operation::Open,
            15 => Operation::Read { offset: u64_at(8)?, size: u32_at(16)? },
            16 => Operation::Write { offset: u64_at(8)?, data: body.get(WRITE_HEADER_LEN..)? },
            17 => Operation::StatFilesystem,
            18 | 20 | 25 | 29 | 38 => Operation::Trivial,
            26 => Operation::Init { max_readahead: u32_at(8)? },
            27 => Operation::OpenDirectory,
            28 => Operation::ReadDirectory { offset: u64_at(8)?, size: u32_at(16)? },
            43 => {
                Operation::Fallocate { offset: u64_at(8)?, length: u64_at(16)?, mode: u32_at(24)? }
            }
            _ => Operation::Unsupported,
        };
        Some(Self { id, inode, operation })
    }
}

/// The header of the reply to the request `id`. `errno` is 0 for a success.
pub(crate) fn reply_header(id: u64, errno: i32, body_len: usize) -> [u8; 16] {
    let mut header = [0; 16];
    let mut rest = &mut header[..];
    rest.put_u32_le(u32::try_from(16 + body_len).expect("no reply is that long"));
    rest.put_i32_le(-errno);
    rest.put_u64_le(id);
    header
}

/// A message that changes nothing, and that the kernel accepts only while it waits for the answer to the request
/// `id`. It is the reply to an interrupt of that request, whose id has the lowest bit set.
pub(crate) fn probe(id: u64) -> [u8; 16] {
    reply_header(id | 1, 0, 0)
}

pub(crate) fn put_init(reply: &mut Vec<u8>, max_readahead: u32) {
    const PROTOCOL_VERSION: [u32; 2] = [7, 38];
    const ASYNC_READ: u32 = 1;
    const BIG_WRITES: u32 = 1 << 5;
    const MAX_PAGES: u32 = 1 << 22;
    const MAX_BACKGROUND: u16 = 256;
    PROTOCOL_VERSION.into_iter().for_each(|number| reply.put_u32_le(number));
    reply.put_u32_le(max_readahead);
    reply.put_u32_le(ASYNC_READ | BIG_WRITES | MAX_PAGES);
    reply.put_u16_le(MAX_BACKGROUND);
    // The number of background requests at which the kernel stops reading ahead.
    reply.put_u16_le(MAX_BACKGROUND / 4 * 3);
    reply.put_u32_le(MAX_TRANSFER);
    // The granularity of times, in nanoseconds.
    reply.put_u32_le(1);
    reply.put_u16_le(u16::try_from(MAX_TRANSFER / 4096).expect("it fits"));
    reply.put_bytes(0, 34);
}

/// What `stat` shows of a file. It belongs to root, and all its times are zero.
pub(crate) struct Attributes {
    pub(crate) inode: u64,
    pub(crate) size: u64,
    /// The file's type and permissions.
    pub(crate) mode: u32,
}

impl Attributes {
    /// Writes the reply to a lookup.
    pub(crate) fn put_entry(&self, reply: &mut Vec<u8>) {
        let generation = 0;
        [self.inode, generation, FOREVER, FOREVER]
            .into_iter()
            .for_each(|word| reply.put_u64_le(word));
        self.put(reply);
    }

    /// Writes the reply to a request for attributes.
    pub(crate) fn put_alone(&self, reply: &mut Vec<u8>) {
        reply.put_u64_le(FOREVER);
        self.put(reply);
    }

    fn put(&self, reply: &mut Vec<u8>) {
        // The nanoseconds of the cache times above.
        reply.put_bytes(0, 8);
        [self.inode, self.size, self.size / 512]
            .into_iter()
            .for_each(|word| reply.put_u64_le(word));
        // Three times, each with its nanoseconds.
        reply.put_bytes(0, 36);
        let links = 1;
        let [user, group, device, flags] = [0; 4];
        [self.mode, links, user, group, device, 4096, flags]
            .into_iter()
            .for_each(|word| reply.put_u32_le(word));
    }
}

pub(crate) fn put_opened(reply: &mut Vec<u8>, flags: u32) {
    // This filesystem has no use for a file handle.
    reply.put_u64_le(0);
    reply.put_u64_le(flags.into());
}

pub(crate) fn put_written(reply: &mut Vec<u8>, len: usize) {
    reply.put_u64_le(len as u64);
}

/// Describes a filesystem with no blocks and no inodes.
pub(crate) fn put_statistics(reply: &mut Vec<u8>) {
    let block_size = 512;
    let longest_name = 255;
    reply.put_bytes(0, 40);
    reply.put_u32_le(block_size);
    reply.put_u32_le(longest_name);
    reply.put_bytes(0, 32);
}

/// Adds a file to a listing, unless that would make the listing longer than `size`. The next listing then goes on
/// from the offset `inode`.
pub(crate) fn put_directory_entry(reply: &mut Vec<u8>, size: u32, inode: u64, name: &str) -> bool {
    const REGULAR_FILE: u32 = 8;
    let end = reply.len() + (24 + name.len()).next_multiple_of(8);
    let (true, Ok(name_len)) = (end <= size as usize, u32::try_from(name.len())) else {
        return false;
    };
    reply.put_u64_le(inode);
    reply.put_u64_le(inode);
    reply.put_u32_le(name_len);
    reply.put_u32_le(REGULAR_FILE);
    reply.put_slice(name.as_bytes());
    reply.resize(end, 0);
    true
}
