//! Gets the blob of an image's layer, and lets it be read while it is still arriving.
//!
//! What is read early has not been checked against the blob's digest. That is safe, because a layer's content is
//! checked against its diff id as it is unpacked, and nothing is kept unless both checks pass.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use image_oci::Layer;
use node_store::files;
use node_tasks::ShuttingDown;
use sandbox_model::cannot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::Result;
use crate::source::{Source, Supply};
use crate::uploads::{Upload, Uploads};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// How long a reader that has caught up with the download waits before it looks again.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A layer's blob, on its way to `path`. Dropping this ends the download.
pub(super) struct Fetch {
    pub(super) layer: Layer,
    pub(super) blob: Blob,
    path: PathBuf,
    /// A layer that the client has uploaded needs none.
    download: Option<AbortOnDropHandle<image_oci::Result<()>>>,
}

/// Reads a file that may still be growing. A read blocks until there is more, or until the download has ended.
#[derive(Clone)]
pub(super) struct Blob {
    file: Arc<File>,
    position: u64,
    download_ended: Option<CancellationToken>,
}

impl Fetch {
    pub(super) fn begin(
        source: &Source,
        layer: Layer,
        path: PathBuf,
        uploads: &Uploads,
    ) -> Result<Self> {
        let Supply::Download(client, image) = &source.supply else {
            let blob = Blob::new(uploads.open(Upload::Blob(layer.digest))?, None);
            return Ok(Self { layer, blob, path, download: None });
        };
        let ended = CancellationToken::new();
        let file = File::create_new(&path).map_err(cannot("create", &path))?;
        let blob = Blob::new(file, Some(ended.clone()));
        let client = client.clone();
        let image = image.clone();
        let target = path.clone();
        let signal_end = ended.drop_guard();
        let download = tokio::spawn(async move {
            let _signal_end = signal_end;
            client.download(&image, &layer, &target).await
        });
        Ok(Self { layer, blob, path, download: Some(AbortOnDropHandle::new(download)) })
    }

    /// Waits for the download, and meanwhile calls `report` with the number of bytes so far.
    ///
    /// A download that has to start again does so in a new file. That file is then returned, since
    /// [`blob`](Self::blob) has too few bytes, or wrong ones.
    pub(super) async fn finish(&mut self, report: impl Fn(u64)) -> Result<Option<Blob>> {
        let Some(download) = &mut self.download else { return Ok(None) };
        let mut reported = None;
        let outcome = loop {
            if let Ok(outcome) = tokio::time::timeout(PROGRESS_INTERVAL, &mut *download).await {
                break outcome;
            }
            let fetched = self.path.metadata().map_or(0, |it| it.len());
            if reported.replace(fetched) != Some(fetched) {
                report(fetched);
            }
        };
        outcome.map_err(|_| ShuttingDown)??;
        let was_replaced = self.blob.file.metadata().is_ok_and(|it| it.nlink() == 0);
        let file = File::open(&self.path).map_err(cannot("open", &self.path))?;
        files::remove_if_present(&self.path)?;
        Ok(was_replaced.then(|| Blob::new(file, None)))
    }
}

impl Blob {
    fn new(file: File, download_ended: Option<CancellationToken>) -> Self {
        Self { file: Arc::new(file), position: 0, download_ended }
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            // This is asked before the read, so that the download's last bytes cannot be missed.
            let is_whole = self.download_ended.as_ref().is_none_or(CancellationToken::is_cancelled);
            let count = self.file.read_at(buffer, self.position)?;
            if count > 0 || is_whole || buffer.is_empty() {
                self.position += count as u64;
                return Ok(count);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
