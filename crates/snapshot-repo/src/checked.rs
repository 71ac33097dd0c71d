//! Fields that become paths or offsets, and so are checked as a document is read.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error};

use crate::Blob;

/// No file is larger. It leaves room to add checksums, round up and sum without an overflow.
pub(crate) const MAX_FILE_SIZE: u64 = 1 << 50;

pub(crate) fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    match u64::deserialize(input)? {
        size @ ..=MAX_FILE_SIZE => Ok(size),
        size => Err(Error::custom(format!("no file has {size} bytes"))),
    }
}

/// What the names of some files start with.
pub(crate) fn stem<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let stem = String::deserialize(input)?;
    check_name(&format!("{stem}.*")).map(|()| stem)
}

pub(crate) fn files<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<String, Blob>, D::Error> {
    let files = BTreeMap::<String, Blob>::deserialize(input)?;
    files.keys().try_for_each(|name| check_name(name)).map(|()| files)
}

/// Joined to a folder, it must name a file in that folder.
fn check_name<E: Error>(name: &str) -> Result<(), E> {
    match matches!(name, "" | "." | "..") || name.contains(['/', '\0']) {
        true => Err(E::custom(format!("{name:?} cannot be the name of a file"))),
        false => Ok(()),
    }
}
