//! Chooses what a `COPY` takes of an uploaded archive, and packs that for the guest.
//!
//! Nothing is unpacked on the host: paths and links are only looked up among the archive's members.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use dockerfile::Pattern;
use image_oci::{Digest, Hashing};
use tar::{Builder, EntryType, Header};

use crate::error::{Error, Result};

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];
const MAX_MEMBERS: usize = 2_000_000;
const MAX_LINKS: usize = 16;

/// An archive's table of contents. All of its methods block.
pub(crate) struct Context {
    file: Arc<File>,
    members: BTreeMap<PathBuf, Member>,
}

#[derive(Clone)]
struct Member {
    kind: EntryType,
    mode: u32,
    modified: u64,
    link: Option<PathBuf>,
    place: Range<u64>,
}

/// The files that one [request](envd_proto::build::COPY_IN) copies into the guest.
#[derive(Clone)]
pub(crate) struct Selection(Content);

#[derive(Clone)]
enum Content {
    Members {
        file: Arc<File>,
        members: Vec<(PathBuf, Member)>,
        is_folder: bool,
    },
    /// A member that is an archive itself.
    Archive(Part),
    Text {
        name: String,
        content: String,
    },
}

#[derive(Clone)]
struct Part(Arc<File>, Range<u64>);

impl Read for Part {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length =
            usize::try_from(self.1.end - self.1.start).unwrap_or(usize::MAX).min(buffer.len());
        self.0.read_exact_at(&mut buffer[..length], self.1.start)?;
        self.1.start += length as u64;
        Ok(length)
    }
}

pub(crate) fn is_tar(start: &[u8]) -> bool {
    start.get(257..262) == Some(b"ustar")
}

impl Context {
    pub(crate) fn open(file: File) -> Result<Self> {
        let members = index(&file).map_err(|_| {
            Error::Invalid("the upload is not a whole tar archive, or has too many files".into())
        })?;
        Ok(Self { file: file.into(), members })
    }

    /// Selects as E2B does: everything at or under the part of `source` before its first wildcard. The
    /// wildcards are not matched here, because the client has uploaded only the files that match.
    pub(crate) fn under(&self, source: &str) -> Result<Selection> {
        let whole = normalize(Path::new(&source.replace('\\', "/")));
        let fixed =
            whole.iter().take_while(|name| !name.to_string_lossy().contains(WILDCARDS)).collect();
        let root = if self.members.contains_key(&whole) { whole } else { fixed };
        match self.tree(&root).next() {
            Some(_) => Ok(self.selection(&[(root.clone(), root.clone())])),
            None => Err(Error::Invalid(format!("the upload does not have {source:?}"))),
        }
    }

    /// Selects as Docker's `COPY` does, or with `unpack` as its `ADD` does.
    pub(crate) fn matching(&self, patterns: &[String], unpack: bool) -> Result<Vec<Selection>> {
        let mut selections = Vec::new();
        let mut sources = Vec::new();
        for text in patterns {
            let pattern = Pattern::new(text);
            let root = PathBuf::new();
            let found = Vec::from_iter(
                [&root]
                    .into_iter()
                    .chain(self.members.keys())
                    .filter(|it| pattern.matches(&it.to_string_lossy())),
            );
            let found = Vec::from_iter(
                found.into_iter().filter_map(|path| Some((path.clone(), self.follow(path)?))),
            );
            if found.is_empty() && !text.contains(WILDCARDS) {
                return Err(Error::Invalid(format!(
                    "{text:?} is not in the build's context, or .dockerignore leaves it out"
                )));
            }
            for (path, real) in found {
                let archive = match self.members.get(&real) {
                    Some(member) if unpack => self.archive_in(&path, member)?,
                    _ => None,
                };
                match archive {
                    Some(archive) => selections.push(archive),
                    None => sources.push((path, real)),
                }
            }
        }
        selections.extend((!sources.is_empty()).then(|| self.selection(&sources)));
        Ok(selections)
    }

    fn follow(&self, path: &Path) -> Option<PathBuf> {
        let step = |path: &PathBuf| {
            Some(normalize(&path.parent()?.join(self.members.get(path)?.link.as_ref()?)))
        };
        let end = std::iter::successors(Some(path.to_owned()), step).take(MAX_LINKS).last()?;
        (end.as_os_str().is_empty() || self.members.get(&end)?.link.is_none()).then_some(end)
    }

    fn archive_in(&self, path: &Path, member: &Member) -> Result<Option<Selection>> {
        let part = Part(Arc::clone(&self.file), member.place.clone());
        let mut start = Vec::new();
        match image_oci::decompress(part.clone())
            .and_then(|it| it.take(512).read_to_end(&mut start))
        {
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && path.to_string_lossy().contains(".t") =>
            {
                Err(Error::Invalid(format!("{path:?} cannot be unpacked, since {error}")))
            }
            _ => Ok(is_tar(&start).then_some(Selection(Content::Archive(part)))),
        }
    }

    fn tree<'a>(&'a self, root: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Member)> {
        self.members
            .range(root.to_owned()..)
            .map_while(move |(path, member)| Some((path.strip_prefix(root).ok()?, member)))
    }

    /// Makes one selection of `sources`. Each is a path as it was matched, and the same path with links
    /// resolved. For a folder, its contents are selected and not the folder itself.
    fn selection(&self, sources: &[(PathBuf, PathBuf)]) -> Selection {
        let mut members = Vec::new();
        let mut is_folder = sources.len() > 1;
        for (path, real) in sources {
            match self.members.get(real).filter(|it| !it.kind.is_dir()) {
                Some(file) => {
                    members.push((path.file_name().unwrap_or_default().into(), file.clone()))
                }
                None => {
                    let within = self.tree(real).filter(|(name, _)| !name.as_os_str().is_empty());
                    members.extend(within.map(|(name, member)| (name.to_owned(), member.clone())));
                    is_folder = true;
                }
            }
        }
        Selection(Content::Members { file: Arc::clone(&self.file), members, is_folder })
    }
}

impl Selection {
    pub(crate) fn text(name: String, content: String) -> Self {
        Self(Content::Text { name, content })
    }

    /// A digest of the selection. It leaves out the files' times, which a fresh checkout changes.
    pub(crate) fn digest(&self) -> io::Result<Digest> {
        let mut hashing = Hashing::new(io::sink());
        self.pack(&mut hashing, |_| 0).map(|()| hashing.digest())
    }

    pub(crate) fn write(&self, output: &mut dyn Write) -> io::Result<()> {
        self.pack(output, |modified| modified)
    }

    fn pack(&self, output: &mut dyn Write, time: fn(u64) -> u64) -> io::Result<()> {
        let mut folder = header(EntryType::Directory, 0o755, 0, 0);
        folder.set_path(".")?;
        folder.set_cksum();
        match &self.0 {
            Content::Archive(part) => {
                output.write_all(folder.as_bytes())?;
                io::copy(&mut image_oci::decompress(part.clone())?, output).map(drop)
            }
            Content::Text { name, content } => {
                let mut archive = Builder::new(output);
                let now = jiff::Timestamp::now().as_second().cast_unsigned();
                let mut header = header(EntryType::Regular, 0o644, content.len() as u64, time(now));
                archive
                    .append_data(&mut header, name, content.as_bytes())
                    .and_then(|()| archive.finish())
            }
            Content::Members { file, members, is_folder } => {
                output.write_all(if *is_folder { folder.as_bytes() } else { &[] })?;
                let mut archive = Builder::new(output);
                for (name, it) in members {
                    // The `tar` crate would otherwise normalize a link's target.
                    archive.append_pax_extensions(
                        it.link
                            .iter()
                            .map(|link| ("linkpath", link.as_os_str().as_encoded_bytes())),
                    )?;
                    let mut header =
                        header(it.kind, it.mode, it.place.end - it.place.start, time(it.modified));
                    let content = io::BufReader::with_capacity(
                        64 << 10,
                        Part(Arc::clone(file), it.place.clone()),
                    );
                    archive.append_data(&mut header, name, content)?;
                }
                archive.finish()
            }
        }
    }
}

fn header(kind: EntryType, mode: u32, size: u64, modified: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(modified);
    header
}

fn index(file: &File) -> io::Result<BTreeMap<PathBuf, Member>> {
    let mut members = BTreeMap::<PathBuf, Member>::new();
    let length = file.metadata()?.len();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let header = entry.header();
        let start = entry.raw_file_position();
        let link = entry.link_name()?.map(PathBuf::from);
        let kind = header.entry_type();
        let mode = header.mode()? & 0o7777;
        let modified = header.mtime().unwrap_or(0);
        let member = match kind {
            EntryType::Regular => Member {
                kind,
                mode,
                modified,
                link: None,
                place: start..start.saturating_add(entry.size()),
            },
            EntryType::Directory | EntryType::Symlink => {
                Member { kind, mode, modified, link, place: 0..0 }
            }
            EntryType::Link => link
                .and_then(|first| members.get(&normalize(&first)).cloned())
                .ok_or(ErrorKind::InvalidData)?,
            _ => continue,
        };
        if member.place.end > length || members.len() == MAX_MEMBERS {
            return Err(ErrorKind::InvalidData.into());
        }
        members.insert(normalize(&entry.path()?), member);
    }
    members.remove(Path::new(""));
    Ok(members)
}

/// Makes `path` relative, and resolves `..` so that it cannot lead out of the archive.
fn normalize(path: &Path) -> PathBuf {
    let mut inside = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir => _ = inside.pop(),
            _ => {}
        }
    }
    inside
}
