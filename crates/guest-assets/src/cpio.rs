//! Writes the "newc" cpio format, which the kernel unpacks as its first root filesystem.
//!
//! Everything belongs to root and is dated 1970, so the same entries always give the same bytes.

use std::collections::HashSet;

const PAGE: usize = 4096;
const DIRECTORY: usize = 0o040_755;
const FILE: usize = 0o100_755;
const CHARACTER_DEVICE: usize = 0o020_600;

/// An archive under construction. Paths have no leading slash, and their parents are added as needed.
#[derive(Default)]
pub(crate) struct Archive {
    bytes: Vec<u8>,
    paths: HashSet<String>,
}

impl Archive {
    pub(crate) fn directory(&mut self, path: &str) {
        self.add(path, DIRECTORY, (0, 0), &[]);
    }

    pub(crate) fn file(&mut self, path: &str, content: &[u8]) {
        self.add(path, FILE, (0, 0), content);
    }

    pub(crate) fn character_device(&mut self, path: &str, major: usize, minor: usize) {
        self.add(path, CHARACTER_DEVICE, (major, minor), &[]);
    }

    /// Ends the archive and pads it to a whole page, so that no part of its last page is unused. From QEMU 8
    /// on, the firmware would put its ACPI tables in such a part, and a guest whose tables do not fit there
    /// finds no disk.
    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.add("TRAILER!!!", 0, (0, 0), &[]);
        self.bytes.resize(self.bytes.len().next_multiple_of(PAGE), 0);
        self.bytes
    }

    fn add(&mut self, path: &str, mode: usize, (major, minor): (usize, usize), content: &[u8]) {
        if !self.paths.insert(path.into()) {
            return;
        }
        let inode = self.paths.len();
        if let Some((parent, _)) = path.rsplit_once('/') {
            self.directory(parent);
        }
        // The fields are: inode, mode, owner, group, links, time, size, major and minor of the containing
        // device, major and minor of a device node, the size of the name, and a checksum that this format does
        // not use.
        let header =
            [inode, mode, 0, 0, 1, 0, content.len(), 0, 0, major, minor, path.len() + 1, 0];
        let header = header.map(|field| format!("{field:08x}")).concat();
        self.append(format!("070701{header}{path}\0").as_bytes());
        self.append(content);
    }

    fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_of_any_size_leaves_the_firmware_no_part_of_its_last_page() {
        for size in 0..=PAGE {
            let mut archive = Archive::default();
            archive.file("init", &vec![1; size]);
            assert_eq!(archive.finish().len() % PAGE, 0, "with a file of {size} bytes");
        }
    }
}
