//! The calls that look at or change the tree of files.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::{Path, PathBuf};

use envd_proto::connect::Empty;
use envd_proto::filesystem::{
    EntryResponse, ListDirRequest, ListDirResponse, MoveRequest, PathRequest,
};

use super::entry::{describe, enotdir_as_not_found};
use crate::accounts::User;
use crate::error::{Code, Context, Result, invalid};
use crate::rpc::Call;
use crate::sandbox::Caller;

/// The maximum number of entries in a listing. A listing is built in memory, and each entry takes a few
/// hundred bytes.
const MAX_ENTRIES: usize = 200_000;

/// Does `work`, and describes the path that it returns.
async fn with_entry(
    call: Call,
    work: impl FnOnce(&Caller) -> Result<PathBuf> + Send + 'static,
) -> Result<EntryResponse> {
    let legacy = call.legacy;
    call.as_caller(move |caller| {
        let path = work(&caller)?;
        Ok(EntryResponse { entry: describe(&path, &caller.accounts, legacy).at("find", &path)? })
    })
    .await
}

pub(super) async fn stat(call: Call, request: PathRequest) -> Result<EntryResponse> {
    with_entry(call, move |caller| Ok(caller.resolve(&request.path))).await
}

pub(super) async fn make_dir(call: Call, request: PathRequest) -> Result<EntryResponse> {
    with_entry(call, move |caller| {
        let path = caller.resolve(&request.path);
        if path.is_dir() {
            return Err(Code::AlreadyExists.because(format!("directory {path:?} already exists")));
        }
        make_directories(&path, &caller.user).map(|()| path)
    })
    .await
}

pub(super) async fn rename(call: Call, request: MoveRequest) -> Result<EntryResponse> {
    with_entry(call, move |caller| {
        let from = resolve_non_empty(caller, &request.source)?;
        let to = resolve_non_empty(caller, &request.destination)?;
        fs::symlink_metadata(&from).map_err(enotdir_as_not_found).at("find", &from)?;
        make_parents(&to, &caller.user)?;
        fs::rename(&from, &to).doing(format_args!("move {from:?} to {to:?}"))?;
        Ok(to)
    })
    .await
}

pub(super) async fn remove(call: Call, request: PathRequest) -> Result<Empty> {
    call.as_caller(move |caller| {
        let path = resolve_non_empty(&caller, &request.path)?;
        let removed = match fs::symlink_metadata(&path).map_err(enotdir_as_not_found) {
            Ok(found) if found.is_dir() => fs::remove_dir_all(&path),
            found => found.and_then(|_| fs::remove_file(&path)),
        };
        match removed {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).at("remove", &path),
            _ => Ok(Empty {}),
        }
    })
    .await
}

pub(super) async fn list_dir(call: Call, request: ListDirRequest) -> Result<ListDirResponse> {
    let legacy = call.legacy;
    call.as_caller(move |caller| {
        let root = caller.resolve(&request.path);
        let mut paths = Vec::new();
        // A stack with one iterator for each directory being listed, over that directory's remaining
        // children.
        let mut levels = vec![children(&root).at("list", &root)?];
        while let Some(level) = levels.last_mut() {
            let Some((path, is_dir)) = level.next() else {
                levels.pop();
                continue;
            };
            if paths.len() == MAX_ENTRIES {
                return Err(invalid(format!(
                    "a listing of {root:?} passes the limit of {MAX_ENTRIES} entries: list less at a time"
                )));
            }
            if is_dir && levels.len() < request.depth as usize {
                levels.extend(children(&path));
            }
            paths.push(path);
        }
        // The workload keeps running during the listing. Files that have vanished meanwhile are left out.
        let entries = paths.iter().filter_map(|path| describe(path, &caller.accounts, legacy).ok());
        Ok(ListDirResponse { entries: entries.collect() })
    })
    .await
}

/// Returns a directory's children, sorted by name. The flag is true for a directory, and false for anything
/// else, including a symbolic link to a directory.
pub(super) fn children(directory: &Path) -> io::Result<std::vec::IntoIter<(PathBuf, bool)>> {
    let mut children = fs::read_dir(directory)?
        .map(|child| child.map(|c| (c.path(), c.file_type().is_ok_and(|kind| kind.is_dir()))))
        .collect::<io::Result<Vec<_>>>()?;
    children.sort_unstable_by(|a, b| a.0.as_os_str().cmp(b.0.as_os_str()));
    Ok(children.into_iter())
}

/// Resolves a path for a move or a removal. An empty path is rejected, so that a client's unset variable
/// cannot destroy the home directory.
fn resolve_non_empty(caller: &Caller, path: &str) -> Result<PathBuf> {
    if path.is_empty() { Err(invalid("the path is empty")) } else { Ok(caller.resolve(path)) }
}

pub(super) fn make_parents(path: &Path, owner: &User) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| make_directories(parent, owner))
}

/// Creates the directory `path` and its missing parents. Only the new directories are given to `owner`.
fn make_directories(path: &Path, owner: &User) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
    for path in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            Err(_) if path.is_dir() => Ok(()),
            Err(_) => return Err(invalid(format!("{path:?} exists and is not a directory"))),
            Ok(()) => ignore_unsupported_chown(lchown(path, Some(owner.uid), Some(owner.gid))),
        }
        .at("make the directory", path)?;
    }
    Ok(())
}

/// Ignores the error of a `chown` on a filesystem that does not support owners, such as `/proc` and many FUSE
/// filesystems.
pub(super) fn ignore_unsupported_chown(changed: io::Result<()>) -> io::Result<()> {
    changed.or_else(|error| match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}
