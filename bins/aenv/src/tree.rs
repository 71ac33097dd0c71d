//! `aenv tree`.

use std::collections::HashMap;

use api_types::{Relative, RelativeKind, State};
use jiff::Timestamp;

use crate::tables::{align, size, span};

/// Draws the ancestry of snapshots and sandboxes as a tree. So that a long chain fits on the screen, a snapshot
/// that is an only child gets no extra indentation, unless its parent is a root.
pub(crate) fn draw(family: &[Relative]) -> Vec<String> {
    let mut children = HashMap::<_, Vec<_>>::new();
    family.iter().for_each(|it| children.entry(it.parent.as_deref()).or_default().push(it));
    let roots = children.remove(&None).unwrap_or_default();
    // Each item comes with the prefix of its own line, and the prefix of its descendants' lines.
    let mut pending: Vec<_> =
        roots.into_iter().rev().map(|it| (it, String::new(), String::new())).collect();
    let mut rows = Vec::new();
    let now = Timestamp::now();
    while let Some((relative, lead, indent)) = pending.pop() {
        let (name, kind) = match (relative.kind, relative.state) {
            (RelativeKind::Snapshot, _) => (relative.names.join(", "), "snapshot"),
            (RelativeKind::Sandbox, Some(State::Paused)) => (relative.id.clone(), "paused"),
            (RelativeKind::Sandbox, _) => (relative.id.clone(), "running"),
            _ => ("·".into(), "fork"),
        };
        rows.push([
            lead + &name,
            kind.into(),
            size(relative.own_bytes),
            span(relative.created_at, now),
        ]);

        let own_children = children.remove(&Some(relative.id.as_str())).unwrap_or_default();
        for (from_last, child) in own_children.iter().rev().enumerate() {
            let (branch, below) = match (from_last, own_children.len()) {
                (_, 1) if child.kind == RelativeKind::Snapshot && relative.parent.is_some() => {
                    ("↳ ", "")
                }
                (0, _) => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            pending.push((child, indent.clone() + branch, indent.clone() + below));
        }
    }
    align(["NAME", "KIND", "OWN SIZE", "AGE"], rows.into_iter())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_are_indented_and_chains_are_not() {
        let snapshot = |(name, parent): (&str, &str)| {
            let mut it = Relative::default();
            it.id = name.into();
            it.names = vec![name.into()];
            it.parent = Some(parent.into()).filter(|parent: &String| !parent.is_empty());
            it
        };
        let family =
            [("r", ""), ("a", "r"), ("b", "r"), ("c", "a"), ("d", "c"), ("s", "")].map(snapshot);
        let names = draw(&family)
            .into_iter()
            .skip(1)
            .map(|row| row.split("  snapshot").next().unwrap().trim_end().to_owned());
        assert_eq!(Vec::from_iter(names), ["r", "├─ a", "│  ↳ c", "│  ↳ d", "└─ b", "s"]);
    }
}
