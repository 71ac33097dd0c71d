//! Deserialisers that validate the fields of a document that are later used as paths or offsets.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error};

/// The largest file size that is accepted. It leaves room to add checksums, round up and sum without
/// overflow.
pub(crate) const MAX_FILE_SIZE: u64 = 1 << 50;

pub(crate) fn size<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    match u64::deserialize(input)? {
        size @ ..=MAX_FILE_SIZE => Ok(size),
        size => Err(Error::custom(format!("no file has {size} bytes"))),
    }
}

/// Deserialises text that becomes a file name once an extension is added. Fails if it contains `/` or a NUL.
pub(crate) fn stem<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let stem = String::deserialize(input)?;
    check_name(&format!("{stem}.*")).map(|()| stem)
}

/// Deserialises a map whose keys are the names of files.
pub(crate) fn files<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    let files = BTreeMap::<String, T>::deserialize(input)?;
    files.keys().try_for_each(|name| check_name(name)).map(|()| files)
}

/// Checks that `name`, when joined to a folder's path, names a file directly in that folder.
fn check_name<E: Error>(name: &str) -> Result<(), E> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) {
        Err(E::custom(format!("{name:?} cannot be the name of a file")))
    } else {
        Ok(())
    }
}
