//! Finds the parts of an ext4 filesystem whose content does not matter: its free blocks, its journal,
//! and the blocks that files have reserved but never written.
//!
//! These blocks may still hold the data of deleted files. The filesystem must have been unmounted cleanly, so
//! that its bitmaps are up to date and its journal is empty. The field offsets come from the kernel's
//! `Documentation/filesystems/ext4`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const SUPERBLOCK_AT: u64 = 1024;
const INCOMPAT_RECOVER: u64 = 0x4;
const INCOMPAT_META_BG: u64 = 0x10;
const INCOMPAT_64BIT: u64 = 0x80;
const RO_COMPAT_BIGALLOC: u64 = 0x200;
/// Marks a block group in which no block has ever belonged to a file.
const GROUP_BLOCK_UNINIT: u64 = 0x2;
/// Marks a block group in which no inode has ever been used.
const GROUP_INODE_UNINIT: u64 = 0x1;
const INODE_HAS_EXTENTS: u64 = 0x8_0000;
const EXTENT_MAGIC: u64 = 0xf30a;
/// An extent that was never written has this added to its length.
const UNWRITTEN: u64 = 1 << 15;

/// A structure on the disk, whose numbers are little-endian.
struct Fields(Vec<u8>);

impl Fields {
    fn read(disk: &File, offset: u64, length: u64) -> io::Result<Self> {
        let mut bytes = vec![0; length.try_into().map_err(io::Error::other)?];
        disk.read_exact_at(&mut bytes, offset).map(|()| Self(bytes))
    }

    /// Reads the number of `length` bytes at `offset`. A field past the end of the structure, as in a short
    /// group descriptor, reads as zero.
    fn number(&self, offset: usize, length: usize) -> u64 {
        let bytes = self.0.iter().skip(offset).take(length).rev();
        bytes.fold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    fn bits(&self) -> impl Iterator<Item = bool> {
        self.0.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1))
    }
}

/// Returns the unused byte ranges of the filesystem on `disk`, in ascending order. Block groups that have never
/// held a file's data are left out. Fails if the journal is not empty, or with `meta_bg` or `bigalloc`.
pub(super) fn find(disk: &File) -> io::Result<Vec<Range<u64>>> {
    let superblock = Fields::read(disk, SUPERBLOCK_AT, 1024)?;
    if superblock.number(0x60, 4) & (INCOMPAT_RECOVER | INCOMPAT_META_BG) != 0
        || superblock.number(0x64, 4) & RO_COMPAT_BIGALLOC != 0
    {
        return Err(io::Error::other("its journal is not empty, or it has meta_bg or bigalloc"));
    }
    let block_size = 1024 << superblock.number(0x18, 4);
    let mut scan = BlockScan { disk, superblock, block_size, unused: Vec::new() };
    scan.visit_groups()?;
    let mut blocks = scan.unused;
    blocks.sort_by_key(|range| range.start);
    Ok(blocks.into_iter().map(|range| range.start * block_size..range.end * block_size).collect())
}

struct BlockScan<'a> {
    disk: &'a File,
    superblock: Fields,
    block_size: u64,
    /// The ranges of unused blocks that have been found so far, as block numbers.
    unused: Vec<Range<u64>>,
}

impl BlockScan<'_> {
    fn block(&self, number: u64) -> io::Result<Fields> {
        Fields::read(self.disk, number * self.block_size, self.block_size)
    }

    fn add(&mut self, blocks: Range<u64>) {
        match self.unused.last_mut() {
            Some(run) if run.end == blocks.start => run.end = blocks.end,
            _ => self.unused.push(blocks),
        }
    }

    fn visit_groups(&mut self) -> io::Result<()> {
        let mut block_count = self.superblock.number(0x4, 4);
        let mut descriptor_size = 32;
        if self.superblock.number(0x60, 4) & INCOMPAT_64BIT != 0 {
            block_count |= self.superblock.number(0x150, 4) << 32;
            descriptor_size = self.superblock.number(0xfe, 2);
        }
        let first_block = self.superblock.number(0x14, 4);
        let blocks_per_group = self.superblock.number(0x20, 4);
        let descriptors_at = (SUPERBLOCK_AT / self.block_size + 1) * self.block_size;

        for group in 0..(block_count - first_block).div_ceil(blocks_per_group) {
            let at = descriptors_at + group * descriptor_size;
            let descriptor = Fields::read(self.disk, at, descriptor_size)?;
            let address = |low| descriptor.number(low, 4) | descriptor.number(low + 0x20, 4) << 32;
            let flags = descriptor.number(0x12, 2);
            if flags & GROUP_BLOCK_UNINIT == 0 {
                let start = first_block + group * blocks_per_group;
                let blocks = start..block_count.min(start + blocks_per_group);
                let bitmap = self.block(address(0x0))?;
                for (block, _) in blocks.zip(bitmap.bits()).filter(|(_, is_used)| !is_used) {
                    self.add(block..block + 1);
                }
            }
            if flags & GROUP_INODE_UNINIT == 0 {
                self.visit_inodes(group, &self.block(address(0x4))?, address(0x8))?;
            }
        }
        Ok(())
    }

    fn visit_inodes(&mut self, group: u64, bitmap: &Fields, table: u64) -> io::Result<()> {
        let per_group = self.superblock.number(0x28, 4);
        let size = self.superblock.number(0x58, 2);
        for (index, _) in (0..per_group).zip(bitmap.bits()).filter(|(_, is_used)| *is_used) {
            let inode = Fields::read(self.disk, table * self.block_size + index * size, size)?;
            let is_journal = group * per_group + index + 1 == self.superblock.number(0xe0, 4);
            if inode.number(0x20, 4) & INODE_HAS_EXTENTS != 0 {
                self.visit_extents(&inode, 0x28, is_journal)?;
            }
        }
        Ok(())
    }

    /// Walks the tree of extents whose header is at `header` in `node`.
    fn visit_extents(&mut self, node: &Fields, header: usize, is_journal: bool) -> io::Result<()> {
        if node.number(header, 2) != EXTENT_MAGIC {
            return Ok(());
        }
        let entries = (header + 12..).step_by(12).zip(0..node.number(header + 2, 2));
        for (at, _) in entries {
            if node.number(header + 6, 2) > 0 {
                let child = self.block(node.number(at + 4, 4) | node.number(at + 8, 2) << 32)?;
                self.visit_extents(&child, 0, is_journal)?;
                continue;
            }
            let start = node.number(at + 6, 2) << 32 | node.number(at + 8, 4);
            match node.number(at + 4, 2) {
                length if length > UNWRITTEN => self.add(start..start + length - UNWRITTEN),
                // The journal's first block is its superblock, which must be kept.
                length if is_journal => {
                    self.add(start + u64::from(node.number(at, 4) == 0)..start + length);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
