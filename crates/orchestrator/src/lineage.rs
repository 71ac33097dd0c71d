//! Who comes of whom: named snapshots and forks as branches, and sandboxes as leaves.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use jiff::Timestamp;
use snapshot_repo::{Name, Named, SnapshotId};

use crate::error::Result;
use crate::lifecycle::State;
use crate::node::Node;
use crate::sandbox::Record;

/// How many points of its past a sandbox or a snapshot remembers.
const MAX_POINTS: usize = 64;

/// One member of the family of a node's sandboxes and its repository's snapshots.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Relative {
    /// A sandbox's id, or a snapshot's own.
    pub id: String,
    /// What it is.
    pub role: Role,
    /// The id of the nearest of its ancestors that is listed too.
    pub parent: Option<String>,
    /// When it was made. For a fork, that is when the oldest of what is left of it was.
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
    /// A state without a name, from which two or more went on.
    Fork,
    /// A sandbox.
    Sandbox(State),
}

/// Adds a point to a lineage. The first stays, as the root of the family.
pub(crate) fn extended(lineage: &[SnapshotId], point: SnapshotId) -> Vec<SnapshotId> {
    let mut lineage = lineage.to_vec();
    if lineage.last() != Some(&point) {
        lineage.push(point);
    }
    if lineage.len() > MAX_POINTS {
        lineage.remove(1);
    }
    lineage
}

struct Member {
    role: Role,
    created_at: Timestamp,
    /// Its ancestors' ids, oldest first.
    past: Vec<String>,
    /// With their sizes.
    files: BTreeMap<String, u64>,
}

fn texts(ids: &[SnapshotId]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

pub(crate) async fn family(node: &Arc<Node>) -> Result<Vec<Relative>> {
    let mut members = HashMap::new();
    for Named { tag, snapshot, .. } in node.repository().await?.all_named().await? {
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
    node.blocking(move |node| {
        for record in node.store.records()? {
            members.insert(record.sandbox.id.clone(), of_sandbox(node, &record)?);
        }
        Ok(relate(members))
    })
    .await
}

fn of_sandbox(node: &Node, record: &Record) -> Result<Member> {
    let head = node.store.get(record.head)?;
    let sized = |name: String| Some((name.clone(), node.store.staging.size(&name).ok()?));
    let mut files: BTreeMap<_, _> =
        head.iter().flat_map(|it| it.file_names()).filter_map(sized).collect();
    // What it has written to its disk since then.
    let slot = record
        .placement
        .as_ref()
        .and_then(|it| fs::read_dir(node.home.slots_dir().join(&it.slot)).ok());
    for entry in slot.into_iter().flatten().flatten() {
        if let (Ok(name), Ok(metadata)) = (entry.file_name().into_string(), entry.metadata())
            && name.ends_with(".lsmt")
        {
            files.insert(name, metadata.blocks() * 512);
        }
    }
    let (role, created_at) =
        (Role::Sandbox(record.sandbox.lifecycle.state), record.sandbox.created_at);
    Ok(Member { role, created_at, past: texts(&record.lineage), files })
}

/// Oldest first.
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

/// The points without a name after which the members' pasts part. Each has the files that they share.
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
