//! The keys and values that an upload attaches to a file, kept as extended attributes.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use axum::http::HeaderMap;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use crate::error::{Result, invalid};

const HEADER_PREFIX: &str = "x-metadata-";
const ATTRIBUTE_PREFIX: &str = "user.e2b.";

/// The limit on all of a file's attribute names and values together.
const MAX_TOTAL: usize = 4096;

/// The kernel's limits on an attribute's name, and on a value or a list of names.
const MAX_NAME: usize = 255;
const MAX_BUFFER: usize = 64 << 10;

pub(super) type Metadata = BTreeMap<String, String>;

pub(super) fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let mut total = 0;
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        let longest = MAX_NAME - ATTRIBUTE_PREFIX.len();
        if !(1..=longest).contains(&key.len()) {
            return Err(invalid(format!("metadata key {key:?} must have 1 to {longest} bytes")));
        }
        let value =
            value.to_str().map_err(|_| invalid(format!("metadata {key:?} is not ASCII text")))?;
        total += ATTRIBUTE_PREFIX.len() + key.len() + value.len();
        metadata.insert(key.to_owned(), value.to_owned());
    }
    if total > MAX_TOTAL {
        return Err(invalid(format!("metadata of {total} bytes passes the limit of {MAX_TOTAL}")));
    }
    Ok(metadata)
}

/// Reads a file's metadata. It is empty if the attributes cannot be read.
pub(super) fn read(path: &Path) -> Metadata {
    let entry = |key: String| {
        let mut value = Vec::with_capacity(MAX_BUFFER);
        fs::getxattr(path, attribute(&key), spare_capacity(&mut value)).ok()?;
        Some((key, String::from_utf8_lossy(&value).into_owned()))
    };
    keys(path).into_iter().filter_map(entry).collect()
}

/// Replaces all of the file's metadata with `metadata`.
pub(super) fn replace(path: &Path, metadata: &Metadata) -> io::Result<()> {
    for key in keys(path) {
        fs::removexattr(path, attribute(&key))?;
    }
    for (key, value) in metadata {
        match fs::setxattr(path, attribute(key), value.as_bytes(), XattrFlags::empty()) {
            Err(Errno::NOTSUP) => {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, Errno::NOTSUP));
            }
            set => set?,
        }
    }
    Ok(())
}

fn attribute(key: &str) -> String {
    format!("{ATTRIBUTE_PREFIX}{key}")
}

fn keys(path: &Path) -> Vec<String> {
    // Most files have no attributes. Asking for the size first avoids allocating a buffer, both here and in
    // the kernel.
    let mut names = Vec::with_capacity(fs::listxattr_query(path).unwrap_or(0));
    if names.capacity() > 0 {
        let _ = fs::listxattr(path, spare_capacity(&mut names));
    }
    let names = names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter_map(|name| name.strip_prefix(ATTRIBUTE_PREFIX)).map(str::to_owned).collect()
}
