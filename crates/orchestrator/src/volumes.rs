//! Creates, changes and deletes volumes.
//!
//! | File | Its job |
//! |---|---|
//! | [`files`] | Reads and changes a volume's files |
//! | [`users`] | Finds out which sandboxes use a volume, and so whether it may be changed |
//! | [`copies`] | Gets what a living sandbox has written to its copy |
//! | [`requests`] | Turns a request for mounts into a sandbox's volumes |

mod copies;
mod files;
mod requests;
mod users;

use std::sync::Arc;

use envd_proto::volume::{Attributes, Entry, Operation};
use futures_util::TryFutureExt;
use node_store::{Snapshot, Transfers};
use node_tasks::KeyedMutex;
use sandbox_model::{ErrorKind, WhichCopy};
use snapshot_repo::Stack;
use template_builder::Templates;
use volume_store::{Volume, VolumeStore, VolumeVms};

pub(crate) use self::users::Users;
use crate::error::{Error, Result};
use crate::mounts::Mounter;
use crate::origins::Origins;

const DEFAULT_SIZE_MIB: u64 = 16 << 10;

/// A request for a volume.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewVolume {
    /// Its name: letters, digits, `-` and `_`.
    pub name: String,
    /// Whether every mount of it is read-only.
    pub read_only: bool,
    /// What it starts with: by default nothing, in 16 GiB.
    pub source: VolumeSource,
}

impl NewVolume {
    /// A request with every default.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), read_only: false, source: VolumeSource::Empty(DEFAULT_SIZE_MIB) }
    }
}

/// What a new volume starts with. It shares the layers of its source, and has that source's size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum VolumeSource {
    /// An empty filesystem of this many MiB.
    Empty(u64),
    /// The files of the volume with this name or id.
    Volume(String),
    /// The files of a pulled image.
    Image(String),
    /// The files of a sandbox's copy of a volume.
    Sandbox {
        /// The sandbox's id.
        id: String,
        /// Where that sandbox has the volume mounted.
        path: String,
    },
}

pub(crate) struct Volumes {
    pub(crate) store: VolumeStore,
    pub(crate) vms: VolumeVms,
    pub(crate) users: Arc<Users>,
    pub(crate) mounter: Arc<Mounter>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) origins: Origins,
    pub(crate) transfers: Transfers,
    /// Held for a volume while its files are changed, since each change builds on the one before.
    pub(crate) changing: KeyedMutex,
}

impl Volumes {
    pub(crate) async fn create(&self, request: NewVolume) -> Result<Volume> {
        self.store.check_new_name(&request.name).await?;
        let content = match &request.source {
            VolumeSource::Empty(size_mib) => self.empty_content(*size_mib).await?,
            VolumeSource::Volume(text) => self.present_content(text).await?,
            VolumeSource::Image(image) => self.content_of_image(image).await?,
            VolumeSource::Sandbox { id, path } => self.content_in_sandbox(id, path).await?,
        };
        let (uploaded, _kept) = self.store.upload(content).await?;
        Ok(self.store.create(&request.name, request.read_only, uploaded).await?)
    }

    pub(crate) async fn set_read_only(&self, text: &str, read_only: bool) -> Result<Volume> {
        loop {
            let found = self.store.find(text).await?;
            self.users.check_no_writer(&found).await?;
            let mark = |volume: &mut Volume| {
                volume.read_only = read_only;
                // This keeps an ended writer from becoming the writer again if it is restored.
                volume.writer = None;
            };
            if let Some(changed) = self.store.change(&found, mark).await? {
                return Ok(changed);
            }
        }
    }

    pub(crate) async fn delete(&self, text: &str) -> Result<()> {
        let mut found = self.store.find(text).await?;
        loop {
            self.users.check_unused(&found).await?;
            if self.store.delete(&found).await? {
                return Ok(());
            }
            // By its id, because the name may be another volume's by now.
            found = match self.store.find(&found.id).await {
                Err(volume_store::Error::NoSuchVolume(_)) => return Ok(()),
                outcome => outcome?,
            };
        }
    }

    /// Returns a filesystem with nothing in it, in which any user can write.
    async fn empty_content(&self, size_mib: u64) -> Result<Snapshot> {
        let vm = self.start_vm(self.store.new_filesystem(size_mib).err_into()).await?;
        let open_to_all = Attributes { mode: Some(0o777), ..Attributes::default() };
        vm.operate::<Entry>("/", Operation::Update(open_to_all)).await?;
        vm.operate::<Entry>("/lost+found", Operation::Remove).await?;
        self.finish(vm).await
    }

    /// Returns a volume's content, with all that its writer has written so far.
    async fn present_content(&self, text: &str) -> Result<Snapshot> {
        loop {
            let found = self.store.find(text).await?;
            let Some(writer) = self.users.living_writer(&found).await? else {
                // A writer may have ended, and written its copy back, since the volume was read.
                let is_current =
                    found.present_writer().is_none() || *self.store.find(text).await? == *found;
                if is_current {
                    return Ok(self.store.check_out(&found).await?);
                }
                continue;
            };
            if self.users.is_on_another_lone_server(&found).await {
                let (volume, sandbox) = (found.name.clone(), writer.clone());
                return Err(Error::VolumeInUse { volume, sandbox, role: "writer" });
            }
            match self.copy_in(writer, &WhichCopy::Of(found.id.clone())).await {
                Ok(Some(copy)) => return Ok(copy),
                Err(error) if error.kind() == ErrorKind::Moved => continue,
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                // The writer has just ended, or is yet to get its copy.
                Ok(None) | Err(_) => {
                    return Ok(self.store.check_out(&*self.store.find(text).await?).await?);
                }
            }
        }
    }

    async fn content_of_image(&self, image: &str) -> Result<Snapshot> {
        let (_, template) = self.templates.resolve(image).await?;
        let Stack { size, mut layers, image_layers, remote_layers } = template.disk_stack();
        if self.templates.describe(image).await?.tag.built.is_none_or(|it| it.image.is_none()) {
            return Err(Error::Invalid(format!("{image} is a template, and not a pulled image")));
        }
        // The layers above the image's own have what the template's guest wrote when it booted.
        layers.truncate(image_layers);
        Ok(self.store.content_of(Stack { size, layers, image_layers, remote_layers }).await?)
    }

    async fn content_in_sandbox(&self, id: &str, path: &str) -> Result<Snapshot> {
        let copy = self.copy_in(id, &WhichCopy::At(path.to_owned())).await?;
        copy.ok_or_else(|| Error::Invalid(format!("sandbox {id} has no volume at {path:?}")))
    }
}
