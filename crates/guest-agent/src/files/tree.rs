//! Watches a tree of directories, and turns inotify's records into the protocol's events.
//!
//! An inotify watch covers one directory, and files can appear in a new directory before its watch is added.
//! So each new directory is scanned after its watch is added, and its contents are reported as created. A
//! file that is created at just that moment is reported twice, but no file is missed.
//!
//! A directory that is renamed within the tree keeps its watch, because records for that watch may already be
//! queued. Every function here blocks.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use envd_proto::filesystem::{Event, EventType, WatchRequest};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::entry::{describe, text};
use super::operations::children;
use crate::accounts::Accounts;
use crate::error::{Code, Context, Error, Result, invalid};
use crate::sandbox::Caller;

/// The maximum number of events that are buffered here. Further ones stay in the kernel's queue, which is
/// also bounded.
const MAX_PENDING: usize = 16_384;

const CHANGES: [(ReadFlags, EventType); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), EventType::Create),
    (ReadFlags::MODIFY, EventType::Write),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), EventType::Remove),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), EventType::Rename),
    (ReadFlags::ATTRIB, EventType::Chmod),
];

/// The `statfs` types of NFS, SMB, CIFS, SMB2 and FUSE. On these, changes that other clients make raise no
/// event.
const NETWORK_FILESYSTEMS: [u32; 5] = [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546];

pub(super) struct Tree {
    pub(super) inotify: Arc<OwnedFd>,
    root: PathBuf,
    recursive: bool,
    /// The accounts for describing files. It is `Some` only if the request asked for an entry with each
    /// event.
    accounts: Option<Accounts>,
    /// Each watch's directory, relative to the root.
    directories: HashMap<i32, PathBuf>,
    /// The old names of watched directories whose `MOVED_FROM` record has arrived but whose `MOVED_TO` record
    /// has not. The key is inotify's cookie.
    leaving: HashMap<u32, PathBuf>,
    pending: Vec<Event>,
    /// The error that ended the watch, after which events are lost. Once set, it is never cleared.
    failure: Option<Error>,
}

/// Why [`Tree::collect`] stopped.
#[derive(PartialEq, Eq)]
pub(super) enum Progress {
    CaughtUp,
    /// The buffer is full or the watch has failed. Collecting again is useless until [`Tree::take`] is
    /// called.
    Stalled,
}

impl Tree {
    pub(super) fn new(caller: Caller, request: &WatchRequest) -> Result<Self> {
        let root = caller.resolve(&request.path);
        if !root.metadata().at("watch", &root)?.is_dir() {
            return Err(invalid(format!("{root:?} is not a directory")));
        }
        let kind = u32::try_from(rustix::fs::statfs(&root).at("inspect", &root)?.f_type);
        if !request.allow_network_mounts && kind.is_ok_and(|k| NETWORK_FILESYSTEMS.contains(&k)) {
            return Err(invalid(format!(
                "{root:?} is on a network mount, and those are not allowed"
            )));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let mut tree = Self {
            inotify: Arc::new(inotify.doing("make another inotify instance")?),
            root,
            recursive: request.recursive,
            accounts: request.include_entry.then_some(caller.accounts),
            directories: HashMap::new(),
            leaving: HashMap::new(),
            pending: Vec::new(),
            failure: None,
        };
        tree.add(PathBuf::new(), false)?;
        Ok(tree)
    }

    /// Turns the records that the kernel has queued into buffered events, until no record is left, the buffer
    /// is full or the watch fails.
    pub(super) fn collect(&mut self) -> Progress {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(self.inotify.clone(), &mut buffer);
        while self.failure.is_none() {
            if self.pending.len() >= MAX_PENDING && reader.is_buffer_empty() {
                break;
            }
            let record = match reader.next() {
                Err(Errno::AGAIN) => return Progress::CaughtUp,
                record => record.doing("read the watch's events"),
            };
            self.failure = record.and_then(|record| self.apply(&record)).err();
        }
        Progress::Stalled
    }

    /// Takes the buffered events. If the watch has failed, the events from before the failure are returned
    /// first, and later calls return the error.
    pub(super) fn take(&mut self) -> Result<Vec<Event>> {
        match &self.failure {
            Some(failure) if self.pending.is_empty() => Err(failure.clone()),
            _ => Ok(std::mem::take(&mut self.pending)),
        }
    }

    fn apply(&mut self, record: &inotify::Event<'_>) -> Result<()> {
        let flags = record.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            let message = "events were lost: they were not read in time";
            return Err(Code::FailedPrecondition.because(message));
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.directories.remove(&record.wd());
        }
        let directory = self.directories.get(&record.wd());
        let change = CHANGES.iter().find(|(wanted, _)| flags.intersects(*wanted));
        let (Some(directory), Some(&(_, kind))) = (directory, change) else { return Ok(()) };
        let name = match record.file_name() {
            Some(name) => directory.join(OsStr::from_bytes(name.to_bytes())),
            None if directory.as_os_str().is_empty() => {
                self.report(Path::new("."), kind);
                return Ok(());
            }
            // Do not report an event on a subdirectory itself, because its parent's watch reports it too.
            None => {
                if flags.contains(ReadFlags::MOVE_SELF) {
                    self.forget_if_gone(&directory.clone());
                }
                return Ok(());
            }
        };
        self.report(&name, kind);
        match kind {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            EventType::Create => {
                if let Some(old_name) = self.leaving.remove(&record.cookie()) {
                    self.rename(&old_name, &name);
                }
                self.add(name, true)?;
            }
            EventType::Rename if self.directories.values().any(|watched| *watched == name) => {
                self.leaving.insert(record.cookie(), name);
            }
            _ => {}
        }
        Ok(())
    }

    fn report(&mut self, name: &Path, kind: EventType) {
        let present = !matches!(kind, EventType::Remove | EventType::Rename);
        let accounts = if present { self.accounts.as_ref() } else { None };
        let entry =
            accounts.and_then(|accounts| describe(&self.root.join(name), accounts, false).ok());
        self.pending.push(Event { name: text(name), kind, entry: entry.map(Box::new) });
    }

    /// Watches `top`, and every directory below it if the watch is recursive. If `reports` is true, the
    /// contents of each directory that was not watched before are reported as created.
    fn add(&mut self, top: PathBuf, reports: bool) -> Result<()> {
        let changes = CHANGES.iter().fold(0, |all, (flags, _)| all | flags.bits());
        // `EXCL_UNLINK` suppresses events for files that have no name, such as an upload's temporary file.
        let flags =
            WatchFlags::from_bits_retain(changes) | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        let mut queue = vec![top];
        while let Some(directory) = queue.pop() {
            let path = self.root.join(&directory);
            let watch = match inotify::add_watch(&self.inotify, &path, flags) {
                // This subdirectory vanished before it could be watched, which its parent's watch reports. The
                // root is the first directory to be watched, and its absence is an error.
                Err(Errno::NOENT | Errno::NOTDIR) if !self.directories.is_empty() => continue,
                Err(Errno::NOSPC) => {
                    let message =
                        format!("cannot watch {path:?}: fs.inotify.max_user_watches is reached");
                    return Err(Code::FailedPrecondition.because(message));
                }
                watch => watch.at("watch", &path)?,
            };
            let contents = self.recursive.then(|| children(&path).ok()).flatten();
            for (child, is_dir) in contents.unwrap_or_default() {
                let name = directory.join(child.file_name().unwrap_or_default());
                if reports && !self.directories.contains_key(&watch) {
                    self.report(&name, EventType::Create);
                }
                queue.extend(is_dir.then_some(name));
            }
            self.directories.insert(watch, directory);
        }
        Ok(())
    }

    fn rename(&mut self, old_name: &Path, new_name: &Path) {
        for directory in self.directories.values_mut() {
            if let Ok(rest) = directory.strip_prefix(old_name) {
                *directory = new_name.components().chain(rest.components()).collect();
            }
        }
    }

    /// Handles a directory's `MOVE_SELF` record, which is the last record of a move. If no `MOVED_TO` record
    /// came before it, the directory has left the tree, so its watches are removed.
    fn forget_if_gone(&mut self, top: &Path) {
        if self.leaving.extract_if(|_, old_name| old_name == top).count() == 0 {
            return;
        }
        for (watch, _) in self.directories.extract_if(|_, directory| directory.starts_with(top)) {
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
    }
}
