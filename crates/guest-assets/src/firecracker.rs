//! Installs Firecracker's official release. The download's digest is checked before anything is unpacked.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::{Error, IoContext};
use crate::store::{BuildDirs, Part, Store};
use crate::tool;

const FIRECRACKER: &str = "firecracker";
const JAILER: &str = "jailer";

pub(crate) const OFFICIAL: Release<'static> = Release {
    site: "https://github.com/firecracker-microvm/firecracker/releases/download",
    version: "v1.16.1",
    sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
};

/// One release archive. Versions are kept side by side, because a snapshot can only be restored by the
/// version that took it.
pub(crate) struct Release<'a> {
    site: &'a str,
    version: &'a str,
    sha256: &'a str,
}

impl Release<'_> {
    pub(crate) fn find(&self, root: &Path) -> Option<PathBuf> {
        let dir = Part::find(root, FIRECRACKER, self.version, JAILER).ok()??.dir();
        Some(dir.join(FIRECRACKER)).filter(|binary| binary.is_file())
    }

    pub(crate) fn install(
        &self,
        root: &Path,
        copy: Option<&str>,
        progress: &mut dyn FnMut(&str),
    ) -> Result<PathBuf, Error> {
        let store = Store::lock(root, progress)?;
        if let Some(binary) = self.find(root) {
            return Ok(binary);
        }
        progress(&format!("Fetching Firecracker {}", self.version));
        let part = store.add(FIRECRACKER, self.version, |dirs| {
            let archive = dirs.scratch.join("release.tgz");
            self.fetch(copy, &archive)?;
            self.unpack(&archive, dirs)
        })?;
        Ok(part.dir().join(FIRECRACKER))
    }

    fn fetch(&self, copy: Option<&str>, archive: &Path) -> Result<(), Error> {
        let Self { site, version, sha256 } = *self;
        let official = || format!("{site}/{version}/firecracker-{version}-x86_64.tgz");
        let url = copy.map_or_else(official, String::from);
        if url.contains("://") {
            download(&url, archive)?;
        } else {
            fs::copy(&url, archive).cannot("copy", url.as_ref())?;
        }

        let actual = hex::encode(Sha256::digest(fs::read(archive).cannot("read", archive)?));
        if actual == sha256 {
            Ok(())
        } else {
            Err(Error::Checksum { url, expected: sha256.into(), actual })
        }
    }

    fn unpack(&self, archive: &Path, BuildDirs { out, scratch }: &BuildDirs) -> Result<(), Error> {
        let mut tar = tool::TAR.command()?;
        tar.args(["--extract", "--gzip", "--no-same-owner", "--file"]).arg(archive);
        tool::TAR.run(tar.current_dir(scratch))?;
        for name in [FIRECRACKER, JAILER] {
            let member =
                scratch.join(format!("release-{0}-x86_64/{name}-{0}-x86_64", self.version));
            fs::rename(&member, out.join(name)).cannot("find", &member)?;
        }
        Ok(())
    }
}

/// Returns the `firecracker` binary of every release in `root`, including releases that other versions of
/// this program installed.
pub(crate) fn all(root: &Path) -> Vec<PathBuf> {
    let parts = Part::list(root, &format!("{FIRECRACKER}-")).unwrap_or_default();
    parts.iter().map(|part| part.dir().join(FIRECRACKER)).collect()
}

fn download(url: &str, file: &Path) -> Result<(), Error> {
    let mut curl = tool::CURL.command()?;
    curl.args(["--fail", "--silent", "--show-error", "--location", "--globoff", "--retry", "2"]);
    curl.args(["--connect-timeout", "15", "--speed-limit", "1024", "--speed-time", "30"]);
    tool::CURL.run(curl.arg("--output").arg(file).args(["--url", url])).map(drop)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Lays out a release in `site` as the official ones are, and returns its digest.
    fn publish(site: &Path) -> String {
        let script = "mkdir v1 release-v1-x86_64
            for name in firecracker jailer; do
                printf '#!/bin/sh\\necho %s' $name >release-v1-x86_64/$name-v1-x86_64
            done
            chmod +x release-v1-x86_64/*
            tar czf v1/firecracker-v1-x86_64.tgz release-v1-x86_64
            sha256sum v1/*";
        let output = Command::new("sh").args(["-ec", script]).current_dir(site).output().unwrap();
        String::from_utf8(output.stdout).unwrap()[..64].into()
    }

    #[test]
    fn a_release_is_installed_once_with_its_jailer_beside_it() {
        let site = tempfile::tempdir().unwrap();
        let assets = tempfile::tempdir().unwrap();
        let url = format!("file://{}", site.path().display());
        let release = Release { site: &url, version: "v1", sha256: &publish(site.path()) };
        assert_eq!(release.find(assets.path()), None);

        let binary = release.install(assets.path(), None, &mut |_| ()).unwrap();
        for name in [FIRECRACKER, JAILER] {
            let output = Command::new(binary.with_file_name(name)).output().unwrap();
            assert_eq!(output.stdout, format!("{name}\n").as_bytes());
        }
        drop(site);
        assert_eq!(release.install(assets.path(), None, &mut |_| ()).unwrap(), binary);
    }

    #[test]
    fn a_copy_of_the_release_takes_the_place_of_its_site() {
        let site = tempfile::tempdir().unwrap();
        let assets = tempfile::tempdir().unwrap();
        let release =
            Release { site: "file:///nowhere", version: "v1", sha256: &publish(site.path()) };
        let copy = site.path().join("v1/firecracker-v1-x86_64.tgz");
        let binary = release.install(assets.path(), copy.to_str(), &mut |_| ()).unwrap();
        assert_eq!(release.find(assets.path()), Some(binary));
    }

    #[test]
    fn a_download_with_another_digest_is_refused() {
        let site = tempfile::tempdir().unwrap();
        let assets = tempfile::tempdir().unwrap();
        let digest = publish(site.path());
        let url = format!("file://{}", site.path().display());
        let release = Release { site: &url, version: "v1", sha256: OFFICIAL.sha256 };

        let error = release.install(assets.path(), None, &mut |_| ()).unwrap_err();
        assert!(matches!(&error, Error::Checksum { actual, .. } if *actual == digest), "{error}");
        assert_eq!(release.find(assets.path()), None);
    }
}
