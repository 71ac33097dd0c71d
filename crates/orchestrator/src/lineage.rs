//! The family tree of snapshots and sandboxes. Named snapshots and forks are its branches, and sandboxes are its leaves.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use node_store::{Records, RepositoryClient, Snapshot, Snapshots};
use node_tasks::Tasks;
use sandbox_model::{Record, State};
use snapshot_repo::{Name, Named, SnapshotId};

use crate::error::Result;

/// One member of the family of a node's sandboxes and its repository's snapshots.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Relative {
    /// The id of the sandbox or of the snapshot. A fork has the id of its unnamed snapshot.
    pub id: String,
    /// What it is.
    pub role: Role,
    /// The id of the nearest of its ancestors that is listed too.
    pub parent: Option<String>,
    /// When it was made. For a fork, this is when its oldest remaining descendant was made.
    pub created_at: Timestamp,
    /// The size of the files that it has and its parent has not.
    pub own_bytes: u64,
}

/// What a [`Relative`] is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Role {
    /// A snapshot with these names.
    Snapshot(Vec<Name>),
    /// A state without a name that has two or more lines of descendants.
    Fork,
    /// A sandbox.
    Sandbox(State),
}

struct Member {
    role: Role,
    created_at: Timestamp,
    /// Its ancestors' ids, oldest first.
    past: Vec<String>,
    /// The names of its files, with their sizes.
    files: BTreeMap<String, u64>,
}

fn texts(ids: &[SnapshotId]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

#[derive(Clone)]
pub(crate) struct Lineage {
    pub(crate) slots_dir: PathBuf,
    pub(crate) records: Records,
    pub(crate) snapshots: Snapshots,
    pub(crate) repository: RepositoryClient,
    pub(crate) tasks: Tasks,
}

impl Lineage {
    /// Returns this node's sandboxes, the repository's named snapshots and the forks between them, oldest first.
    pub(crate) async fn family(&self) -> Result<Vec<Relative>> {
        let mut members = named_snapshots(self.repository.fail_fast().await?.all_named().await?);
        let mut sandboxes = Vec::new();
        for record in self.records.all().await? {
            let head = self.snapshots.get(record.head).await?;
            sandboxes.push((record, head));
        }
        let lineage = self.clone();
        let measure_and_relate = move || {
            for (record, head) in sandboxes {
                members.insert(record.id().to_string(), lineage.member_of(&record, head.as_ref()));
            }
            Ok(relate(members))
        };
        self.tasks.blocking(measure_and_relate).await
    }

    /// Describes a sandbox as a member of the family. This reads the sizes of files, and so blocks the thread.
    fn member_of(&self, record: &Record, head: Option<&Snapshot>) -> Member {
        let with_size = |name: String| self.snapshots.file_size(&name).map(|size| (name, size));
        let mut files: BTreeMap<_, _> =
            head.iter().flat_map(|head| head.file_names()).filter_map(with_size).collect();
        if let Some(placement) = &record.placement {
            files.extend(uncaptured_layers(&self.slots_dir.join(&placement.slot)));
        }
        let role = Role::Sandbox(record.sandbox.lifecycle.state);
        Member { role, created_at: record.sandbox.created_at, past: texts(&record.lineage), files }
    }
}

/// One member for each snapshot, however many names it has. The name of a build is shown only if there is no tag.
fn named_snapshots(all: Vec<Named>) -> HashMap<String, Member> {
    let mut members = HashMap::new();
    for Named { tag, snapshot, .. } in all {
        let member = members.entry(snapshot.manifest.id.to_string()).or_insert_with(|| Member {
            role: Role::Snapshot(Vec::new()),
            created_at: snapshot.manifest.created_at,
            past: texts(&snapshot.manifest.lineage),
            files: snapshot.files.into_iter().map(|(name, blob)| (name, blob.size())).collect(),
        });
        if let Role::Snapshot(names) = &mut member.role {
            names.push(tag.name);
            names.sort();
            if names.iter().any(|name| name.build().is_none()) {
                names.retain(|name| name.build().is_none());
            }
        }
    }
    members
}

/// The names and sizes of the layers in a slot, the folder of one VM. They hold what the VM has written to its disk
/// since its last capture.
fn uncaptured_layers(slot: &Path) -> impl Iterator<Item = (String, u64)> {
    let describe = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok().filter(|name| name.ends_with(".lsmt"))?;
        Some((name, entry.metadata().ok()?.blocks() * 512))
    };
    fs::read_dir(slot).into_iter().flatten().flatten().filter_map(describe)
}

/// Adds the forks to `members`, and finds each one's parent. The oldest comes first.
fn relate(mut members: HashMap<String, Member>) -> Vec<Relative> {
    members.extend(forks(&members));
    let relative = |(id, member): (&String, &Member)| {
        let parent = member.past.iter().rev().find_map(|point| members.get_key_value(point));
        let is_own =
            |name: &String| parent.is_none_or(|(_, parent)| !parent.files.contains_key(name));
        Relative {
            id: id.clone(),
            role: member.role.clone(),
            parent: parent.map(|(id, _)| id.clone()),
            created_at: member.created_at,
            own_bytes: member
                .files
                .iter()
                .filter(|(name, _)| is_own(name))
                .map(|(_, size)| size)
                .sum(),
        }
    };
    let mut relatives: Vec<_> = members.iter().map(relative).collect();
    relatives.sort_by(|one, other| (one.created_at, &one.id).cmp(&(other.created_at, &other.id)));
    relatives
}

/// Finds the unnamed snapshots after which the members' pasts differ. Each gets the files that its descendants share.
fn forks(members: &HashMap<String, Member>) -> Vec<(String, Member)> {
    let mut heirs = HashMap::<&String, Vec<(&String, &Member, usize)>>::new();
    for (id, member) in members {
        for (depth, point) in
            member.past.iter().enumerate().filter(|(_, it)| !members.contains_key(*it))
        {
            heirs.entry(point).or_default().push((
                member.past.get(depth + 1).unwrap_or(id),
                member,
                depth,
            ));
        }
    }
    let fork = |(point, heirs): (&String, Vec<(&String, &Member, usize)>)| {
        let &(first_step, first, depth) = heirs.first()?;
        heirs.iter().find(|(step, ..)| *step != first_step)?;
        let mut files = first.files.clone();
        files.retain(|name, _| heirs.iter().all(|(_, heir, _)| heir.files.contains_key(name)));
        let created_at = heirs.iter().map(|(_, heir, _)| heir.created_at).min()?;
        Some((
            point.clone(),
            Member { role: Role::Fork, created_at, past: first.past[..depth].to_vec(), files },
        ))
    };
    heirs.into_iter().filter_map(fork).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_without_a_name_is_shown_only_where_the_family_parts() {
        // Each file is named by a digit, which is also its size.
        let member = |past: &str, files: &str| Member {
            role: Role::Sandbox(State::Running),
            created_at: Timestamp::UNIX_EPOCH,
            past: past.chars().map(String::from).collect(),
            files: files.chars().map(|it| (it.into(), it.to_digit(10).unwrap().into())).collect(),
        };
        let members =
            [("R", member("", "1")), ("a", member("RxyF", "1235")), ("b", member("RxyFz", "1236"))];
        let family = relate(members.into_iter().map(|(id, member)| (id.into(), member)).collect());
        let shown = family.iter().map(|it| (it.id.as_str(), it.parent.as_deref(), it.own_bytes));
        assert_eq!(
            Vec::from_iter(shown),
            [("F", Some("R"), 5), ("R", None, 1), ("a", Some("F"), 5), ("b", Some("F"), 6)]
        );
    }
}
