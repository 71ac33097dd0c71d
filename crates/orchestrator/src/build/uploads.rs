//! What clients send for builds. Each upload goes an hour after it was last asked about.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use image_oci::Digest;
use tempfile::NamedTempFile;
use tokio::io::{AsyncWriteExt, BufWriter};

use super::lock;
use crate::error::{Error, Result, cannot};
use crate::node::Node;
use crate::store;

const KEPT_FOR: Duration = Duration::from_secs(3600);

/// Something that a client sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Upload {
    /// A tar archive, perhaps compressed, under any key that changes whenever its files do.
    Files(Digest),
    /// A part of an image, under its digest.
    Blob(Digest),
}

impl Upload {
    pub(super) fn path(self, node: &Node) -> PathBuf {
        node.home.uploads_dir().join(match self {
            Self::Files(key) => format!("files-{}", key.hex()),
            Self::Blob(digest) => format!("blob-{}", digest.hex()),
        })
    }

    pub(super) fn open(self, node: &Node) -> Result<File> {
        let (Self::Files(key) | Self::Blob(key)) = self;
        match has_upload(node, self) {
            true => File::open(self.path(node)).map_err(cannot("open", &self.path(node))),
            false => Err(Error::Invalid(format!(
                "the upload {} is missing, or has expired: send it again",
                key.hex()
            ))),
        }
    }
}

pub(crate) fn has_upload(node: &Node, upload: Upload) -> bool {
    File::open(upload.path(node)).and_then(|file| file.set_modified(SystemTime::now())).is_ok()
}

pub(crate) async fn receive(
    node: &Arc<Node>,
    upload: Upload,
    content: impl Stream<Item = io::Result<Bytes>>,
) -> Result<()> {
    let (dir, limit) = (node.home.uploads_dir(), node.config.builds.max_image_size);
    let draft = NamedTempFile::new_in(&dir).map_err(cannot("write in", &dir))?;
    let mut file = BufWriter::with_capacity(
        1 << 20,
        tokio::fs::File::from(draft.reopen().map_err(cannot("write in", &dir))?),
    );
    let (mut content, mut size) = (pin!(content), 0);
    while let Some(chunk) = content.next().await {
        let chunk =
            chunk.map_err(|error| Error::Invalid(format!("the upload broke off: {error}")))?;
        size += chunk.len() as u64;
        check_size(size, limit)?;
        file.write_all(&chunk).await.map_err(cannot("write in", &dir))?;
    }
    file.flush().await.map_err(cannot("write in", &dir))?;

    node.blocking(move |node| {
        let ready = match upload {
            Upload::Files(_) => decompressed(node, draft)?,
            Upload::Blob(digest) => {
                match Digest::of_reader(draft.as_file()).map_err(cannot("read in", &dir))? {
                    actual if actual == digest => draft,
                    actual => {
                        return Err(Error::Invalid(format!(
                            "the upload has the digest {actual}, and should have {digest}"
                        )));
                    }
                }
            }
        };
        // Its name vouches for it, also after a power cut.
        ready
            .as_file()
            .sync_data()
            .and_then(|()| Ok(ready.persist(upload.path(node))?))
            .map(drop)
            .map_err(cannot("write in", &dir))
    })
    .await
}

/// A plain archive can be read at any place.
fn decompressed(node: &Node, mut draft: NamedTempFile) -> Result<NamedTempFile> {
    let (dir, limit, mut start) =
        (node.home.uploads_dir(), node.config.builds.max_image_size, Vec::new());
    draft
        .by_ref()
        .take(512)
        .read_to_end(&mut start)
        .and_then(|_| draft.rewind())
        .map_err(cannot("read in", &dir))?;
    if super::context::is_tar(&start) {
        return Ok(draft);
    }
    let mut plain = NamedTempFile::new_in(&dir).map_err(cannot("write in", &dir))?;
    let size = image_oci::decompress(draft)
        .and_then(|input| io::copy(&mut input.take(limit + 1), &mut plain));
    let size = size.map_err(|error| match error.kind() {
        io::ErrorKind::StorageFull => cannot("write in", &dir)(error),
        _ => Error::Invalid(format!("cannot decompress the upload: {error}")),
    })?;
    check_size(size, limit).map(|()| plain)
}

fn check_size(size: u64, limit: u64) -> Result<()> {
    let refusal = || {
        Error::Invalid(format!(
            "the upload is larger than the limit of {} MiB (max_image_mib)",
            limit >> 20
        ))
    };
    (size <= limit).then_some(()).ok_or_else(refusal)
}

/// A build that waits in the queue must still find what was uploaded for it.
pub(crate) fn remove_old_uploads(node: &Node) -> Result<()> {
    let oldest = lock(&node.builds.jobs).values().map(|job| job.build.created_at).min();
    let oldest = oldest.and_then(|time| time.try_into().ok()).unwrap_or_else(SystemTime::now);
    let (dir, cutoff) = (node.home.uploads_dir(), oldest - KEPT_FOR);
    let is_old = |path: &PathBuf| {
        fs::metadata(path).and_then(|it| it.modified()).is_ok_and(|used| used < cutoff)
    };
    store::list(&dir)?
        .into_iter()
        .map(|name| dir.join(name))
        .filter(is_old)
        .try_for_each(|path| store::remove_if_present(&path))
}
