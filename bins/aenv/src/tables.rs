//! Tables for people to read: a heading, and exactly one line for each item, whatever its labels contain.

use std::collections::BTreeMap;

use api_types::{OnTimeout, SandboxDetail, Snapshot, State};
use jiff::Timestamp;

pub(crate) fn sandboxes(list: &[SandboxDetail]) -> Vec<String> {
    let now = Timestamp::now();
    let rows = list.iter().map(|detail| {
        let state = match (detail.state, detail.paused_by) {
            (State::Paused, _) => "paused",
            (_, Some(_)) => "idle",
            _ => "running",
        };
        let timeout = match detail.lifecycle.on_timeout {
            _ if detail.state == State::Paused && detail.paused_by.is_none() => "-".to_owned(),
            OnTimeout::Kill => format!("kill in {}", span(now, detail.end_at)),
            _ => format!("pause in {}", span(now, detail.end_at)),
        };
        [
            detail.sandbox.sandbox_id.clone(),
            detail.sandbox.template_id.clone(),
            state.to_owned(),
            span(detail.started_at, now),
            timeout,
            labels(&detail.metadata),
        ]
    });
    align(["ID", "TEMPLATE", "STATE", "AGE", "TIMEOUT", "METADATA"], rows)
}

pub(crate) fn snapshots(list: &[Snapshot]) -> Vec<String> {
    let now = Timestamp::now();
    let rows = list
        .iter()
        .map(|it| [it.snapshot_id.clone(), it.sandbox_id.clone(), span(it.created_at, now)]);
    align(["NAME", "SANDBOX", "AGE"], rows)
}

pub(crate) fn labels(metadata: &BTreeMap<String, String>) -> String {
    Vec::from_iter(metadata.iter().map(|(key, value)| format!("{key}={value}"))).join(", ")
}

/// Returns the name of an enum value as the API spells it.
pub(crate) fn name(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

pub(crate) fn size(bytes: u64) -> String {
    indicatif::BinaryBytes(bytes).to_string()
}

/// Formats the time from `from` to `to` in the largest unit of which there are at least two, as in `119s` or
/// `2m`. A negative time gives `0s`.
pub(crate) fn span(from: Timestamp, to: Timestamp) -> String {
    let seconds = (to.as_second() - from.as_second()).max(0);
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (unit, suffix) =
        units.into_iter().find(|(unit, _)| seconds >= 2 * unit).unwrap_or((1, 's'));
    format!("{}{suffix}", seconds / unit)
}

pub(crate) fn align<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = rows.map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count())
        };
        row.iter().zip(widths).map(padded).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Escapes control characters, which would break the row or be interpreted by the terminal.
pub(crate) fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_control_characters_are_spelled_out() {
        let rows = [["long", "a\n\x1b"], ["x", ""]].map(|row| row.map(String::from));
        assert_eq!(align(["ID", "B"], rows.into_iter()), ["ID    B", r"long  a\n\u{1b}", "x"]);
    }

    #[test]
    fn a_span_is_coarse_and_never_negative() {
        let after = |seconds| span(Timestamp::UNIX_EPOCH, Timestamp::from_second(seconds).unwrap());
        assert_eq!([-5, 119, 300, 7200, 200_000].map(after), ["0s", "119s", "5m", "2h", "2d"]);
    }
}
