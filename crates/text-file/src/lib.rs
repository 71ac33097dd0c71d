//! Reads the files that people write, such as settings, Dockerfiles and keys.
//!
//! Editors on Windows may begin a file with a byte-order mark, and PowerShell saves UTF-16. Every reader of such a
//! file uses this crate, so that all readers accept the same encodings.

use std::path::Path;
use std::{fs, io};

/// Reads a file, and [decodes](decode) it.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    decode(&fs::read(path)?)
}

/// Decodes UTF-8, or UTF-16 if `bytes` begins with its byte-order mark. A byte-order mark is left out of the text.
/// Malformed input fails with `InvalidData`.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is not UTF-8 or UTF-16: save it as UTF-8",
        ));
    }
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_encoding_with_a_mark_gives_the_same_text_without_it() {
        let marked = "\u{feff}café";
        let utf16 =
            |bytes: fn(u16) -> [u8; 2]| Vec::from_iter(marked.encode_utf16().flat_map(bytes));
        for bytes in
            ["café".into(), marked.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
        {
            assert_eq!(decode(&bytes).unwrap(), "café");
        }
    }

    #[test]
    fn another_encoding_is_refused() {
        assert_eq!(decode(b"caf\xe9").unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
