//! Converts between the API's types for volumes and the node's.

use api_types::{EntryKind, VolumeEntry};
use envd_proto::volume::Entry;
use orchestrator::{NewMount, NewVolume, Sandbox, Volume, VolumeAccess, VolumeSource, WriteBack};
use rustix::fs::FileType;

use crate::error::ApiError;
use crate::extract::refuse_unsupported;

/// The bits of a file's mode that are its permissions.
pub(crate) const PERMISSIONS: u32 = 0o7777;

pub(crate) fn new_volume(body: api_types::NewVolume) -> Result<NewVolume, ApiError> {
    refuse_unsupported(&body.other)?;
    let sources = [
        body.size_mb.map(VolumeSource::Empty),
        body.from_volume.map(VolumeSource::Volume),
        body.from_image.map(VolumeSource::Image),
        body.from_sandbox.map(|it| VolumeSource::Sandbox { id: it.sandbox_id, path: it.path }),
    ];
    let mut sources = sources.into_iter().flatten();
    let mut request = NewVolume::new(body.name);
    request.read_only = body.read_only.unwrap_or_default();
    request.source = sources.next().unwrap_or(request.source);
    if sources.next().is_some() {
        return Err(ApiError::bad_request(
            "give at most one of sizeMB, fromVolume, fromImage and fromSandbox: a volume has the size of what it starts from",
        ));
    }
    Ok(request)
}

pub(crate) fn new_mount(body: api_types::NewMount) -> NewMount {
    let mut mount = NewMount::new(body.name, body.path);
    mount.read_only = body.read_only;
    mount
}

pub(crate) fn volume(volume: Volume) -> api_types::Volume {
    let mut body = api_types::Volume::default();
    body.size_mb = volume.size() >> 20;
    body.stored_bytes = volume.stored_size();
    body.writer_id = volume.present_writer().map(|writer| writer.sandbox.to_string());
    body.read_only = volume.read_only;
    body.created_at = volume.created_at;
    body.volume_id = volume.id;
    body.name = volume.name;
    body
}

pub(crate) fn mounts(sandbox: &Sandbox) -> Vec<api_types::VolumeMount> {
    let describe = |mount: &orchestrator::VolumeMount| {
        let mut body = api_types::VolumeMount::default();
        body.name.clone_from(&mount.name);
        body.path.clone_from(&mount.path);
        body.access = match mount.access {
            VolumeAccess::Writer => api_types::VolumeAccess::Writer,
            VolumeAccess::Copy => api_types::VolumeAccess::Copy,
            VolumeAccess::ReadOnly => api_types::VolumeAccess::ReadOnly,
        };
        body.write_back = mount.write_back.map(|outcome| match outcome {
            WriteBack::Saved => api_types::WriteBack::Saved,
            WriteBack::Discarded => api_types::WriteBack::Discarded,
            WriteBack::Unflushed => api_types::WriteBack::Unflushed,
            WriteBack::Lost => api_types::WriteBack::Lost,
            WriteBack::Interrupted => api_types::WriteBack::Interrupted,
        });
        body
    };
    sandbox.volumes.iter().map(describe).collect()
}

pub(crate) fn entry(entry: Entry) -> VolumeEntry {
    let mut body = VolumeEntry::default();
    body.name = entry.path.rsplit('/').find(|part| !part.is_empty()).unwrap_or("/").to_owned();
    body.kind = match FileType::from_raw_mode(entry.mode) {
        FileType::RegularFile => EntryKind::File,
        FileType::Directory => EntryKind::Directory,
        FileType::Symlink => EntryKind::Symlink,
        _ => EntryKind::Unknown,
    };
    body.path = entry.path;
    body.size = entry.size;
    body.mode = entry.mode & PERMISSIONS;
    body.uid = entry.uid;
    body.gid = entry.gid;
    body.atime = entry.accessed;
    body.mtime = entry.modified;
    body.ctime = entry.changed;
    body.target = entry.target;
    body
}
