//! Reading from a registry.

use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_RANGE, HeaderName, RANGE};
use http::{Method, StatusCode};
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};

use super::fault::Fault;
use super::host::Host;
use super::wire::{Request, Response, collect, next_chunk, text_of};
use super::{Client, lock_cache};
use crate::error::cannot;
use crate::{Digest, Error, Image, Layer, Reference, Result, spec};

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

impl Client {
    /// Looks up an image. If it is unchanged since the last lookup, this costs only a `HEAD` request, which
    /// does not count towards rate limits.
    pub async fn image(&self, reference: &Reference) -> Result<Image> {
        let attempt = async |host: Host| {
            let head = Request { method: Method::HEAD, ..manifest(&reference.version()) };
            let stated = match host.send(&head).await {
                Err(fault) if fault.least_wait().is_some() => return Err(fault),
                answer => answer.ok().and_then(|it| text_of(&it, &CONTENT_DIGEST)?.parse().ok()),
            };
            let digest = reference.digest().or(stated);
            let known =
                stated.and(digest).and_then(|it| lock_cache(&self.shared.images).get(&it).cloned());
            match known {
                Some(image) => Ok(image),
                None => self.read_image(&host, reference).await,
            }
        };
        self.with_retries(format!("pull {reference}"), self.hosts(reference, false), attempt).await
    }

    async fn read_image(&self, host: &Host, reference: &Reference) -> Result<Image, Fault> {
        let mut bytes = document(host, &manifest(&reference.version()), reference.digest()).await?;
        let outermost = Digest::of(&bytes);
        for _ in 0..spec::MAX_NESTING {
            let Some(inner) = spec::choose(&bytes)? else { break };
            bytes = document(host, &manifest(&inner.to_string()), Some(inner)).await?;
        }
        let config = Image::config_of(&bytes)?;
        let image =
            Image::parse(&bytes, &document(host, &blob(config, None), Some(config)).await?)?;
        lock_cache(&self.shared.images).insert(outermost, image.clone());
        Ok(image)
    }

    /// Downloads a layer's blob into the file `to`, and checks its digest. If the file holds part of the blob,
    /// the download resumes there. If the content turns out to be wrong, the file is removed.
    pub async fn download(&self, from: &Reference, layer: &Layer, to: &Path) -> Result<()> {
        let attempt = async |host: Host| {
            let outcome = async {
                append(&host, layer, to).await?;
                let path = to.to_owned();
                let read = tokio::task::spawn_blocking(move || {
                    Digest::of_reader(std::fs::File::open(path)?)
                })
                .await;
                check(
                    layer.digest,
                    read.map_err(std::io::Error::other).flatten().map_err(cannot("read", to))?,
                )
            };
            let outcome = outcome.await;
            if let Err(Fault::Wrong(_)) = outcome {
                tokio::fs::remove_file(to).await.map_err(cannot("remove", to))?;
            }
            outcome
        };
        self.with_retries(
            format!("fetch the layer {} of {from}", layer.digest),
            self.hosts(from, false),
            attempt,
        )
        .await
    }

    /// Reads a range of a blob. A range cannot be checked against the blob's digest.
    pub async fn read(&self, from: &Reference, digest: Digest, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let length = usize::try_from(range.end - range.start)
            .map_err(|it| Error::Unusable(it.to_string()))?;
        let attempt = async |host: Host| {
            let answer = host.send(&blob(digest, Some(range.clone()))).await?;
            if !starts_at(&answer, range.start) {
                return Err(Fault::Wrong("does not serve ranges".into()));
            }
            match collect(answer, length).await? {
                bytes if bytes.len() == length => Ok(bytes.into()),
                _ => Err(Fault::Wrong("has a truncated blob".into())),
            }
        };
        self.with_retries(
            format!("read the layer {digest} of {from}"),
            self.hosts(from, false),
            attempt,
        )
        .await
    }
}

fn manifest(version: &str) -> Request {
    Request {
        path: format!("manifests/{version}"),
        header: Some((ACCEPT, spec::ACCEPTED.into())),
        ..Request::default()
    }
}

pub(super) fn blob(digest: Digest, range: Option<Range<u64>>) -> Request {
    let header = range
        .map(|range| (RANGE, format!("bytes={}-{}", range.start, range.end.saturating_sub(1))));
    Request { path: format!("blobs/{digest}"), header, ..Request::default() }
}

fn starts_at(answer: &Response, offset: u64) -> bool {
    answer.status() == StatusCode::PARTIAL_CONTENT
        && text_of(answer, &CONTENT_RANGE)
            .is_some_and(|it| it.starts_with(&format!("bytes {offset}-")))
}

async fn document(
    host: &Host,
    request: &Request,
    digest: Option<Digest>,
) -> Result<Vec<u8>, Fault> {
    let bytes = collect(host.send(request).await?, spec::MAX_DOCUMENT).await?;
    digest.map_or(Ok(()), |digest| check(digest, Digest::of(&bytes))).map(|()| bytes)
}

fn check(expected: Digest, actual: Digest) -> Result<(), Fault> {
    if expected == actual {
        Ok(())
    } else {
        Err(Fault::Wrong(format!("sends bytes with the wrong digest: {actual} for {expected}")))
    }
}

/// Appends to the file `to` the part of the layer's blob that it lacks.
async fn append(host: &Host, layer: &Layer, to: &Path) -> Result<(), Fault> {
    let open = async || {
        File::options().append(true).create(true).open(to).await.map_err(cannot("create", to))
    };
    let mut file = open().await?;
    let had = file.metadata().await.map_err(cannot("read", to))?.len();
    if had >= layer.size {
        return Ok(());
    }
    let mut answer = host.send(&blob(layer.digest, (had > 0).then_some(had..layer.size))).await?;
    let start = if starts_at(&answer, had) { had } else { 0 };
    if start < had {
        // A new file lets whoever has read the old one know that its bytes may have been wrong.
        tokio::fs::remove_file(to).await.map_err(cannot("remove", to))?;
        file = open().await?;
    }

    let mut file = BufWriter::with_capacity(1 << 20, file);
    let mut size = start;
    let ending = loop {
        match next_chunk(&mut answer).await {
            Ok(Some(chunk)) if size + chunk.len() as u64 > layer.size => {
                break Err(Fault::Wrong(format!(
                    "sends more than the {} bytes that it should have",
                    layer.size
                )));
            }
            Ok(Some(chunk)) => {
                file.write_all(&chunk).await.map_err(cannot("write", to))?;
                size += chunk.len() as u64;
            }
            Ok(None) if size == layer.size => break Ok(()),
            Ok(None) => {
                break Err(Fault::Wrong(format!(
                    "has it truncated, to {size} of {} bytes",
                    layer.size
                )));
            }
            Err(_) if size > had + layer.size / 64 => break Err(Fault::Interrupted),
            Err(fault) => break Err(fault),
        }
    };
    file.flush().await.map_err(cannot("write", to))?;
    ending
}
