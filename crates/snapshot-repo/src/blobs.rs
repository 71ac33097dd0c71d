//! Content addresses.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::{Error, cannot};

/// What a stored file holds.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blob {
    #[serde(with = "hex")]
    sha256: [u8; 32],
    size: u64,
}

impl Blob {
    pub(crate) fn of(path: &Path) -> Result<Self, Error> {
        let hash = || {
            let (mut file, mut hasher, mut size) = (File::open(path)?, Sha256::new(), 0);
            let mut buffer = vec![0; 1 << 20];
            loop {
                match file.read(&mut buffer)? {
                    0 => return io::Result::Ok(Self { sha256: hasher.finalize().into(), size }),
                    length => {
                        hasher.update(&buffer[..length]);
                        size += length as u64;
                    }
                }
            }
        };
        hash().map_err(cannot("read", path))
    }

    pub(crate) fn file_name(&self) -> String {
        hex::encode(self.sha256)
    }
}
