//! An image in local files: an OCI layout, a tar archive of one, or what `docker save` writes.
//!
//! An archive is never unpacked, though a compressed one is first decompressed into a temporary file. Paths
//! and links in it are resolved only among its own members, never on the host.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::error::{Error, Result, cannot};
use crate::image::check_digest;
use crate::spec::{self, Descriptor, Index, Manifest};
use crate::{Digest, Image, Reference, decompress};

/// The annotations that name an entry of an OCI layout. The value of the second is often a bare tag.
const NAMES: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

/// One image in local files. All its methods block.
pub struct Local {
    /// The image.
    pub image: Image,
    /// The image's manifest. For an archive from `docker save`, it is generated.
    pub manifest: Vec<u8>,
    /// The image's configuration.
    pub config: Vec<u8>,
    /// The name that the files give the image: a reference, or a bare tag.
    pub name: Option<String>,
    files: Files,
    /// The paths of the blobs that may not be under `blobs/sha256`, where an OCI layout keeps them.
    elsewhere: HashMap<Digest, PathBuf>,
}

struct Files {
    path: PathBuf,
    /// The byte range of each member, if the path is an archive.
    members: Option<HashMap<PathBuf, Range<u64>>>,
    decompressed: Option<NamedTempFile>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl Local {
    /// Opens a folder or an archive. `wanted` selects an image by name, and is required if there are several
    /// names. Fails if no image has that name.
    pub fn open(path: &Path, wanted: Option<&str>) -> Result<Self> {
        let files = Files::open(path)?;
        let mut elsewhere = HashMap::new();
        let (manifest, name) = if files.member("manifest.json".as_ref()).is_ok() {
            files.saved_by_docker(wanted, &mut elsewhere)?
        } else if files.member("index.json".as_ref()).is_ok() {
            files.laid_out(wanted)?
        } else {
            return Err(Error::Unusable(
                "it is neither an OCI layout nor an archive from `docker save`".into(),
            ));
        };
        let digest = Image::config_of(&manifest)?;
        let config = files.document(elsewhere.get(&digest).unwrap_or(&blob_path(digest)))?;
        Ok(Self {
            image: Image::parse(&manifest, &config)?,
            manifest,
            config,
            name,
            files,
            elsewhere,
        })
    }

    /// Opens a layer's blob. It is not checked against its digest.
    pub fn blob(&self, digest: Digest) -> Result<Take<File>> {
        self.files.member(self.elsewhere.get(&digest).unwrap_or(&blob_path(digest)))
    }
}

impl Files {
    fn open(path: &Path) -> Result<Self> {
        let mut files = Self { path: path.to_owned(), members: None, decompressed: None };
        if !path.is_dir() {
            files.index().map_err(cannot("read", path))?;
        }
        Ok(files)
    }

    fn index(&mut self) -> io::Result<()> {
        let mut start = Vec::new();
        File::open(&self.path)?.take(512).read_to_end(&mut start)?;
        if start.get(257..262) != Some(b"ustar") {
            let mut plain = NamedTempFile::new()?;
            io::copy(&mut decompress(File::open(&self.path)?)?, &mut plain)?;
            self.decompressed = Some(plain);
        }
        let file = self.archive()?;
        let mut members = HashMap::new();
        let mut links = Vec::new();
        let length = file.metadata()?.len();
        for entry in tar::Archive::new(file).entries_with_seek()? {
            let entry =
                entry.map_err(|_| io::Error::other("it is not a tar archive, or is truncated"))?;
            let name = normalize(&entry.path()?);
            let start = entry.raw_file_position();
            match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((normalize(&name.with_file_name("").join(target)), name));
                }
                Some(target) => links.push((normalize(&target), name)),
                None if start.saturating_add(entry.size()) > length => {
                    return Err(io::Error::other("it is truncated"));
                }
                None => _ = members.insert(name, start..start + entry.size()),
            }
        }
        for (target, name) in links {
            members.extend(members.get(&target).cloned().map(|place| (name, place)));
        }
        self.members = Some(members);
        Ok(())
    }

    fn archive(&self) -> io::Result<File> {
        File::open(self.decompressed.as_ref().map_or(&*self.path, |plain| plain.path()))
    }

    fn member(&self, name: &Path) -> Result<Take<File>> {
        let open = || match &self.members {
            None => File::open(self.path.join(normalize(name)))
                .and_then(|file| Ok((file.metadata()?.len(), file))),
            Some(members) => {
                let place = members.get(&normalize(name)).ok_or(ErrorKind::NotFound)?;
                let mut file = self.archive()?;
                file.seek(SeekFrom::Start(place.start)).map(|_| (place.end - place.start, file))
            }
        };
        open()
            .map(|(size, file)| file.take(size))
            .map_err(cannot("find", &self.path.join(normalize(name))))
    }

    fn document(&self, name: &Path) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.member(name)?.take(spec::MAX_DOCUMENT as u64).read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(cannot("read", &self.path))
    }

    fn laid_out(&self, wanted: Option<&str>) -> Result<(Vec<u8>, Option<String>)> {
        let index: Index = spec::parse("index", &self.document("index.json".as_ref())?)?;
        let names = |it: &Descriptor| {
            NAMES.iter().filter_map(|key| it.annotations.get(*key).cloned()).collect()
        };
        let (entries, name) = select(index.manifests.unwrap_or_default(), names, wanted)?;
        let mut digest = spec::choose_among(&entries)?;
        for _ in 0..spec::MAX_NESTING {
            let document = self.document(&blob_path(digest))?;
            check_digest("the manifest", digest, Digest::of(&document))?;
            match spec::choose(&document)? {
                Some(inner) => digest = inner,
                None => return Ok((document, name)),
            }
        }
        Err(Error::Unusable("its indexes are nested too deeply".into()))
    }

    fn saved_by_docker(
        &self,
        wanted: Option<&str>,
        places: &mut HashMap<Digest, PathBuf>,
    ) -> Result<(Vec<u8>, Option<String>)> {
        let all: Vec<Saved> = spec::parse("manifest", &self.document("manifest.json".as_ref())?)?;
        let (mut chosen, name) =
            select(all, |it| it.repo_tags.clone().unwrap_or_default(), wanted)?;
        let saved = chosen.swap_remove(0);
        let mut layers = Vec::new();
        for path in saved.layers {
            let blob = self.member(&path)?;
            let stated = path
                .to_str()
                .and_then(|it| it.strip_prefix("blobs/")?.replacen('/', ":", 1).parse().ok());
            let size = blob.limit();
            let digest = stated
                .map_or_else(|| Digest::of_reader(blob), Ok)
                .map_err(cannot("read", &self.path))?;
            layers.push(Descriptor::new(spec::PLAIN_LAYER, digest, size));
            places.insert(digest, path);
        }
        let config = self.document(&saved.config)?;
        places.insert(Digest::of(&config), saved.config);
        Ok((Manifest::encode(&config, &layers), name))
    }
}

/// Selects the entries of the image called `wanted`, or of the only image. Returns them with the image's most
/// complete name.
fn select<T>(
    mut entries: Vec<T>,
    names: impl Fn(&T) -> Vec<String>,
    wanted: Option<&str>,
) -> Result<(Vec<T>, Option<String>)> {
    let mut known = Vec::from_iter(entries.iter().filter_map(|it| names(it).into_iter().next()));
    known.sort();
    known.dedup();
    let as_reference = |text: &str| text.parse::<Reference>().ok();
    let is_same = |name: &String, it: &str| {
        name == it || as_reference(it).is_some_and(|it| Some(it) == as_reference(name))
    };
    let is_wanted = |name: &String| wanted.is_none_or(|wanted| is_same(name, wanted));
    entries.retain(|it| wanted.is_none() || names(it).iter().any(is_wanted));
    let is_ambiguous = wanted.is_none() && known.len() > 1;
    let chosen = if is_ambiguous { None } else { entries.first() };
    let Some(first) = chosen else {
        return Err(Error::Unusable(format!(
            "name one of its images after a colon: it has {known:?}"
        )));
    };
    let is_full = |name: &String| name.contains([':', '/']);
    let name = names(first).into_iter().min_by_key(|name| (!is_full(name), !is_wanted(name)));
    Ok((entries, name))
}

fn blob_path(digest: Digest) -> PathBuf {
    Path::new("blobs/sha256").join(digest.hex())
}

/// Makes `path` relative, and resolves `..` so that it cannot escape the root.
fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |so_far, part| match part {
        Component::Normal(name) => so_far.join(name),
        Component::ParentDir => so_far.parent().unwrap_or(&so_far).to_owned(),
        _ => so_far,
    })
}
