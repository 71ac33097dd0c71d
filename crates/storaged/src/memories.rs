//! The exported memory of snapshots.
//!
//! A memory *file* is a stack of layers, and is named for them. So all snapshots that have those layers at their
//! bottom get the same file, whose pages the host caches once. A snapshot's *memory* is a name for the files that
//! its guests map: that of its whole stack, and those that its [layout](crate::layout) uses.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use blockdev::Export;
use blockdev_fuse::Mount;
use overlaybd_lite::Stack;
use vmm::{Layout, Source};
use xxhash_rust::xxh3::xxh3_128;

use crate::devices::{History, MemoryDevice};
use crate::error::{Error, cannot};
use crate::files::Files;
use crate::layout;
use crate::protocol::Image;
use crate::saved::{ExportFiles, SavedExport, SavedState};
use crate::stacks::{Caching, Stacks};

/// How many files stay although no memory has them. While all sandboxes of a family are paused, this keeps what
/// they share in the host's cache.
const MOST_UNUSED_FILES: usize = 256;

pub(crate) struct Memories {
    pub(crate) stacks: Arc<Stacks>,
    layer_files: Arc<Files>,
    mount: Arc<Mount>,
    saved: Arc<SavedState>,
    state: Mutex<State>,
    /// Held while a file is made or closed. Unlike `state`, it may be held while waiting for a disk.
    changing: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// For each memory, the names of its files, each with the ranges that are mapped from it.
    memories: HashMap<String, HashMap<String, Vec<Range<u64>>>>,
    files: HashMap<String, MemoryFile>,
    /// The names of the files that have no user, with the longest unused one first.
    unused: VecDeque<String>,
}

struct MemoryFile {
    image: Image,
    export: Box<dyn Export>,
    history: Arc<History>,
    /// How many memories have it.
    users: usize,
}

impl Memories {
    pub(crate) fn new(layer_files: Arc<Files>, mount: Arc<Mount>, saved: Arc<SavedState>) -> Self {
        let stacks = Arc::new(Stacks::new(layer_files.clone(), Caching::InExport));
        Self {
            stacks,
            layer_files,
            mount,
            saved,
            state: Mutex::default(),
            changing: Mutex::default(),
        }
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.state().memories.keys().cloned().collect()
    }

    /// Adds the file of all of `image` to the memory `name`, and returns its path.
    pub(crate) fn export(&self, name: &str, image: &Image) -> Result<PathBuf, Error> {
        Ok(self.add_file(name, image, image, None)?.0)
    }

    /// Adds to the memory `name` the files that `image` is best spliced from.
    pub(crate) fn lay_out(&self, name: &str, image: &Image) -> Result<Layout, Error> {
        let stack = self.stacks.open(image)?;
        // The bottom layer has all that the guest's boot left, which is too much to copy.
        let shared = image.shared_layers.max(1);
        let plan = layout::plan(image.size, shared, |range| stack.parts(range).collect());
        let is_committed =
            image.layers.last().is_some_and(|top| self.layer_files.blob(*top).is_some());
        let mut sources = Vec::new();
        let mut to_fetch = Vec::new();
        for (depth, ranges) in plan.mappings {
            let bottom = Image {
                layers: image.layers[..depth].to_vec(),
                shared_layers: image.shared_layers.min(depth),
                ..image.clone()
            };
            let added = (depth > 0).then(|| self.add_file(name, image, &bottom, Some(&ranges)));
            let (file, is_cold) = added.transpose()?.unzip();
            let source = Source { file, is_cold: is_cold == Some(true), ranges };
            if is_committed && depth > 0 {
                // Before a page is copied into a mapping, Linux reads the one beneath it.
                to_fetch.push((self.stacks.open(&bottom)?, bottom, source.overlap(&plan.copies)));
            }
            sources.push(source);
        }
        // One fetch after another would take long, if the layers are in the repository alone.
        let beneath =
            to_fetch.iter().map(|(stack, bottom, ranges)| (bottom, &**stack, &ranges[..]));
        self.layer_files.prefetch(beneath.chain([(image, &*stack, &plan.copies[..])]));
        Ok(Layout { sources, copied_bytes: stack.gather(&plan.copies)?, copies: plan.copies })
    }

    /// Adds the file of `bottom` to the memory `name`, whose own image is `whole`. Returns the file's path, and
    /// whether it has never been read.
    fn add_file(
        &self,
        name: &str,
        whole: &Image,
        bottom: &Image,
        ranges: Option<&[Range<u64>]>,
    ) -> Result<(PathBuf, bool), Error> {
        let file_name = file_name_of(bottom);
        let mut state = self.state();
        if !state.files.contains_key(&file_name) {
            // Opening the layers may have to wait for the repository.
            drop(state);
            let stack = self.stacks.open(bottom)?;
            let _changing = self.changing.lock().expect("not poisoned");
            state = self.state();
            if !state.files.contains_key(&file_name) {
                self.create_file(&mut state, &file_name, bottom, stack)?;
            }
        }
        let is_new = state.link(name, &file_name);
        let files = state.memories.get_mut(name).expect("it was just linked");
        if let Some(ranges) = ranges {
            files.insert(file_name.clone(), ranges.to_vec());
        }
        if is_new {
            let saved =
                SavedExport { files: files.keys().cloned().collect(), ..SavedExport::of(whole) };
            self.save(name, &saved)?;
        }
        let file = &state.files[&file_name];
        Ok((file.export.path().to_owned(), file.history.touched.is_empty()))
    }

    fn create_file(
        &self,
        state: &mut State,
        name: &str,
        image: &Image,
        stack: Arc<Stack>,
    ) -> Result<(), Error> {
        let saved_files = self.save(name, &SavedExport::of(image))?;
        let device = MemoryDevice::unopened(image.size, History::new(&saved_files));
        device.set_content(Ok(stack));
        self.serve(state, name, image, device)
    }

    fn save(&self, name: &str, saved: &SavedExport) -> Result<ExportFiles, Error> {
        let files = self.saved.files_of(name).map_err(cannot("save the export"))?;
        files.export.save(saved).map_err(cannot("save the export")).map(|()| files)
    }

    fn serve(
        &self,
        state: &mut State,
        name: &str,
        image: &Image,
        device: Arc<MemoryDevice>,
    ) -> Result<(), Error> {
        let history = Arc::clone(&device.history);
        let export = self.mount.export_memory(name, device).map_err(cannot("export the memory"))?;
        state.files.insert(
            name.to_owned(),
            MemoryFile { image: image.clone(), export, history, users: 0 },
        );
        state.unused.push_back(name.to_owned());
        Ok(())
    }

    /// Serves a file that the last process had.
    pub(crate) fn take_over_file(
        &self,
        name: &str,
        image: &Image,
        device: Arc<MemoryDevice>,
    ) -> Result<(), Error> {
        self.serve(&mut self.state(), name, image, device)
    }

    /// Takes over a memory, after its files. Fails if one of those was lost.
    pub(crate) fn take_over(&self, name: &str, files: &[String]) -> Result<(), Error> {
        let mut state = self.state();
        let (found, lost): (Vec<_>, Vec<_>) =
            files.iter().partition(|it| state.files.contains_key(*it));
        found.into_iter().for_each(|file| _ = state.link(name, file));
        lost.first().map_or(Ok(()), |_| {
            Err(cannot("export the memory again")(std::io::ErrorKind::NotFound.into()))
        })
    }

    /// The histories of the files of the memory `name`.
    pub(crate) fn histories(&self, name: &str) -> Vec<Arc<History>> {
        let state = self.state();
        let files = state.memories.get(name).into_iter().flat_map(HashMap::keys);
        files.map(|file| Arc::clone(&state.files[file].history)).collect()
    }

    /// The ranges of the memory `name` that were read first, in ascending order.
    pub(crate) fn touched(&self, name: &str) -> Vec<Range<u64>> {
        let state = self.state();
        let Some(files) = state.memories.get(name) else { return Vec::new() };
        let is_spliced = files.values().any(|mapped| !mapped.is_empty());
        let mut touched = Vec::new();
        for (file, mapped) in files {
            let read = state.files[file].history.touched.ranges();
            // The guests of other snapshots may have read other parts of the file.
            let is_mapped = |range: &Range<u64>| {
                let next = mapped.partition_point(|it| it.end <= range.start);
                !is_spliced || mapped.get(next).is_some_and(|it| it.start < range.end)
            };
            touched.extend(read.into_iter().filter(is_mapped));
        }
        touched.sort_by_key(|range| range.start);
        touched
    }

    /// Removes the memory `name`, if there is one, and the unused files that are not worth keeping.
    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        let mut state = self.state();
        self.saved.forget(name);
        for file_name in state.memories.remove(name).into_iter().flat_map(HashMap::into_keys) {
            let file = state.files.get_mut(&file_name).expect("a file outlasts its users");
            file.users -= 1;
            if file.users == 0 {
                state.unused.push_back(file_name);
            }
        }
        drop(state);
        self.close_unused(MOST_UNUSED_FILES)
    }

    /// Closes the unused files, apart from the latest `most_kept` if those may be of use again.
    pub(crate) fn close_unused(&self, most_kept: usize) -> Result<(), Error> {
        let _changing = self.changing.lock().expect("not poisoned");
        let state = self.state();
        let layers_if_read = |name: &String| {
            let MemoryFile { image, history, .. } = &state.files[name];
            (name.clone(), (!history.touched.is_empty()).then(|| image.layers.clone()))
        };
        let latest_first = Vec::from_iter(state.unused.iter().rev().map(layers_if_read));
        drop(state);
        // An open file would keep a deleted layer's room on the disk.
        let mut known = HashMap::new();
        let mut exists = |layer| *known.entry(layer).or_insert_with(|| self.layer_files.has(layer));
        let mut kept = 0;
        for (name, layers) in latest_first {
            if kept < most_kept && layers.is_some_and(|it| it.into_iter().all(&mut exists)) {
                kept += 1;
                continue;
            }
            let Some(file) = self.state().take_if_unused(&name) else { continue };
            self.saved.forget(&name);
            file.export.close().map_err(cannot("remove the export"))?;
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("not poisoned")
    }
}

impl State {
    fn take_if_unused(&mut self, file_name: &str) -> Option<MemoryFile> {
        self.unused.remove(self.unused.iter().position(|name| name == file_name)?);
        self.files.remove(file_name)
    }

    /// Gives the memory `name` the file `file_name`. Returns whether it did not have that yet.
    fn link(&mut self, name: &str, file_name: &str) -> bool {
        let files = self.memories.entry(name.to_owned()).or_default();
        let is_new = !files.contains_key(file_name);
        if is_new {
            files.insert(file_name.to_owned(), Vec::new());
            self.files.get_mut(file_name).expect("the caller has checked").users += 1;
            self.unused.retain(|other| other != file_name);
        }
        is_new
    }
}

/// The top layer's id, and a digest of the whole list. After a merge, other layers can lie beneath the same top one.
fn file_name_of(image: &Image) -> String {
    let ids = String::from_iter(image.layers.iter().map(ToString::to_string));
    let digest = xxh3_128(format!("{} {ids}", image.size).as_bytes());
    format!("{}.{digest:032x}", image.layers.last().map(ToString::to_string).unwrap_or_default())
}
