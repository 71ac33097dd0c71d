//! Garbage collection: deletes what no name, volume, paused sandbox or node refers to. [`crate::holds`] explains why
//! that is safe while other nodes use the repository.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use object_store::ObjectMeta;
use object_store::path::Path;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use crate::error::Result;
use crate::holds::{Condemned, parse_hold};
use crate::layout::{BLOBS, CONDEMNED, FOLDERS, HOLDS, NAMES, SANDBOXES, STEPS, WORKING_SETS};
use crate::objects::{encode, encode_as};
use crate::repository::{step_path, working_set_path};
use crate::{Committed, Named, Repository, Step, VOLUMES_VERSION};

/// The shortest validity of the notice with which a round of deletions announces the blobs that it may delete.
const SHORTEST_ROUND: Duration = Duration::from_secs(120);
const BLOBS_PER_ROUND: usize = 5000;
/// Unfinished work older than this counts as abandoned. It is long enough to allow for wrong clocks.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// The key of the build step that [announces volumes](Repository::announce_volumes). It is not one of a real step.
const VOLUMES_STEP: &str = "volumes";

/// The part of a volume's document that names its files.
#[derive(Deserialize)]
struct Volume {
    content: Committed,
}

/// The result of a garbage collection. Sizes are those of the stored objects, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Garbage {
    /// How many files were deleted, or would be in a dry run.
    pub files: u64,
    /// The total size of the deleted files.
    pub bytes: u64,
    /// How many files stay.
    pub kept_files: u64,
    /// The total size of the files that stay.
    pub kept_bytes: u64,
}

/// Everything that is still referred to, and so must be kept.
#[derive(Default)]
struct Live {
    blobs: HashSet<String>,
    working_sets: HashSet<Path>,
    steps: HashSet<Path>,
    /// The cached build steps whose blobs are all kept anyway. Keeping such a step costs nothing, and a running build
    /// may be about to list it.
    harmless_steps: HashSet<Path>,
}

fn digest(blob: &ObjectMeta) -> &str {
    blob.location.filename().unwrap_or_default()
}

pub(crate) fn is_old(time: SystemTime) -> bool {
    time.elapsed().is_ok_and(|age| age > ABANDONED)
}

impl Repository {
    /// Keeps nodes that do not know of volumes from collecting garbage, since they would take the volumes' files for
    /// garbage. They do read every build step, and stop at one of a later format version. So this stores `content` as one.
    pub async fn announce_volumes(&self, content: &Committed) -> Result<()> {
        let step = Step { key: VOLUMES_STEP.into(), snapshot: content.clone() };
        self.objects.put(&step_path(VOLUMES_STEP), encode_as(VOLUMES_VERSION, &step)).await
    }

    /// Deletes what nothing refers to, or with `dry_run` only counts it. Other nodes may commit, restore and
    /// collect meanwhile. If the document of any name, volume, sandbox or build step cannot be read, the collection
    /// fails, and deletes nothing more.
    pub async fn collect(&self, dry_run: bool) -> Result<Garbage> {
        Ok(self.collect_and_name(dry_run).await?.0)
    }

    /// Like [`collect`](Self::collect), but also returns the digests of the unreferenced files, to be passed
    /// to [`Cache::forget`](crate::Cache::forget).
    pub async fn collect_and_name(&self, dry_run: bool) -> Result<(Garbage, Vec<String>)> {
        self.confirm().await?;
        let start = Instant::now();
        // List the objects before scanning for references, so that nothing committed during the scan is a
        // candidate.
        let (blobs, working_sets, mut steps) = tokio::try_join!(
            self.objects.list(BLOBS),
            self.objects.list(WORKING_SETS),
            self.objects.list(STEPS)
        )?;
        let live = self.live().await?;
        let round = SHORTEST_ROUND + 8 * start.elapsed();

        let mut unused: Vec<_> =
            blobs.iter().filter(|it| !live.blobs.contains(digest(it))).collect();
        if !dry_run {
            steps.retain(|it| {
                let is_spared =
                    live.harmless_steps.contains(&it.location) && !is_old(it.last_modified.into());
                !is_spared
                    && !live.steps.contains(&it.location)
                    && it.location != step_path(VOLUMES_STEP)
            });
            self.objects.delete_all(steps.into_iter().map(|it| it.location).collect()).await?;
            for candidates in std::mem::take(&mut unused).chunks(BLOBS_PER_ROUND) {
                unused.extend(self.delete_if_dead(candidates, round).await?);
            }
            let working_sets = working_sets.into_iter().map(|it| it.location);
            self.objects
                .delete_all(working_sets.filter(|it| !live.working_sets.contains(it)).collect())
                .await?;
            self.clear_abandoned().await?;
            self.secrets().clear_deleted().await?;
            self.volumes().clear_deleted().await?;
        }
        let files = unused.len() as u64;
        let bytes = unused.iter().map(|it| it.size).sum();
        let total: u64 = blobs.iter().map(|it| it.size).sum();
        let garbage = Garbage {
            files,
            bytes,
            kept_files: blobs.len() as u64 - files,
            kept_bytes: total - bytes,
        };
        Ok((garbage, unused.into_iter().map(|blob| digest(blob).to_owned()).collect()))
    }

    async fn live(&self) -> Result<Live> {
        let mut live = Live::default();
        let holds = self.objects.list(HOLDS).await?;
        live.blobs
            .extend(holds.iter().filter_map(|it| Some(parse_hold(&it.location)?.0.to_owned())));
        let (names, sandboxes, steps) = tokio::try_join!(
            self.objects.read_all::<Named>(NAMES),
            self.objects.read_all::<Committed>(SANDBOXES),
            self.objects.read_all::<Step>(STEPS)
        )?;
        let mut kept: Vec<_> = sandboxes.into_iter().collect::<Result<_>>()?;
        let volumes = self.volumes::<Volume>().read_all().await?;
        kept.extend(volumes.into_iter().filter_map(|it| Some(it.value?.content)));
        for named in names {
            let Named { tag, snapshot } = named?;
            live.steps
                .extend(tag.built.iter().flat_map(|built| &built.steps).map(|key| step_path(key)));
            kept.push(snapshot);
        }
        let steps: Vec<_> = steps.into_iter().collect::<Result<_>>()?;
        let listed = steps.iter().filter(|step| live.steps.contains(&step_path(&step.key)));
        for Committed { manifest, files } in kept.iter().chain(listed.map(|step| &step.snapshot)) {
            live.blobs.extend(files.values().map(|blob| blob.digest()));
            live.working_sets.insert(working_set_path(manifest.id));
        }
        let is_whole =
            |step: &&Step| step.snapshot.files.values().all(|it| live.blobs.contains(&it.digest()));
        live.harmless_steps =
            steps.iter().filter(is_whole).map(|step| step_path(&step.key)).collect();
        Ok(live)
    }

    /// Writes a notice that `candidates` are about to be deleted, and scans for references again. Then deletes and
    /// returns the candidates that still have none. Fails if that takes more than half of `round`.
    ///
    /// On failure the notice in `condemned/` stays until it expires, because a delete request may still be in
    /// flight.
    async fn delete_if_dead<'a>(
        &self,
        candidates: &[&'a ObjectMeta],
        round: Duration,
    ) -> Result<Vec<&'a ObjectMeta>> {
        let id = Uuid::new_v4();
        let deadline = Instant::now() + round / 2;
        let path = Path::from(format!("{CONDEMNED}/{id}.json"));
        let blobs = candidates.iter().map(|blob| digest(blob).to_owned()).collect();
        let delete = async {
            self.objects
                .put(&path, encode(&Condemned { id, seconds: round.as_secs(), blobs }))
                .await?;
            let live = self.live().await?;
            let mut dead = candidates.to_vec();
            dead.retain(|blob| !live.blobs.contains(digest(blob)) && Instant::now() < deadline);
            self.objects
                .delete_all(dead.iter().map(|blob| blob.location.clone()).collect())
                .await?;
            self.objects.delete(&path).await.map(|()| dead)
        };
        timeout_at(deadline, delete).await.unwrap_or_else(|elapsed| {
            Err(crate::Error::Store {
                action: "finish with",
                object: path.to_string(),
                cause: elapsed.into(),
            })
        })
    }

    /// Removes the notices left by collections that crashed. In a folder, it also removes the temporary files
    /// left by writers that crashed.
    async fn clear_abandoned(&self) -> Result<()> {
        let notices = self.objects.list(CONDEMNED).await?.into_iter();
        let notices = notices.filter(|it| is_old(it.last_modified.into())).map(|it| it.location);
        self.objects.delete_all(notices.collect()).await?;

        for folder in FOLDERS {
            self.remove_unfinished(folder, |_, written| is_old(written)).await;
        }
        Ok(())
    }
}
