//! A build's log while the build runs. A command cannot make it grow without bound.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use node_tasks::lock;
use sandbox_model::Level;
use serde::{Deserialize, Serialize};

use crate::record::BASE;

/// The most bytes of commands' output that a log takes. Each line counts [`LINE_OVERHEAD`] more.
const MAX_OUTPUT: usize = 4 << 20;
const LINE_OVERHEAD: usize = 100;

/// One entry of a build's log. This is a stored format: fields are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BuildEntry {
    /// When it happened.
    pub at: Timestamp,
    /// How much it matters.
    pub level: Level,
    /// `base`, a step's number from 1, or `finalize`.
    pub step: String,
    /// What happened, or a line of a command's output.
    pub message: String,
}

/// A log in memory. Each build has one, and so has each run, the work that identical builds share. A run's
/// entries are copied to the journals of those builds.
#[derive(Default)]
pub(crate) struct Journal(Mutex<State>);

#[derive(Default)]
struct State {
    entries: Vec<BuildEntry>,
    output_bytes: usize,
    is_working: bool,
    followers: Vec<Arc<Journal>>,
}

impl Journal {
    pub(crate) fn info(&self, step: &str, message: impl Into<String>) {
        self.add(Level::Info, step, message.into());
    }

    pub(crate) fn warn(&self, step: &str, message: impl Into<String>) {
        self.add(Level::Warn, step, message.into());
    }

    /// Adds a line of a command's output, unless the log is full.
    pub(crate) fn add_output(&self, step: &str, line: &str) {
        let mut state = lock(&self.0);
        let was_full = state.output_bytes > MAX_OUTPUT;
        state.output_bytes += line.len() + LINE_OVERHEAD;
        let is_full = state.output_bytes > MAX_OUTPUT;
        drop(state);
        if !is_full {
            self.info(step, line);
        } else if !was_full {
            self.warn(step, "The log is full: further output is left out");
        }
    }

    /// Notes that the build has left the queue.
    pub(crate) fn begin_work(&self) {
        let mut state = lock(&self.0);
        state.is_working = true;
        state.followers.iter().for_each(|follower| follower.begin_work());
    }

    pub(crate) fn is_working(&self) -> bool {
        lock(&self.0).is_working
    }

    /// Gives `follower` every entry that this journal has, and every one that it gets later.
    pub(crate) fn add_follower(&self, follower: &Arc<Self>) {
        let mut ours = lock(&self.0);
        let mut theirs = lock(&follower.0);
        theirs.entries.extend(ours.entries.iter().cloned());
        theirs.is_working = ours.is_working;
        ours.followers.push(Arc::clone(follower));
    }

    pub(crate) fn entries(&self, offset: usize, limit: usize) -> Vec<BuildEntry> {
        lock(&self.0).entries.iter().skip(offset).take(limit).cloned().collect()
    }

    pub(crate) fn last_step(&self) -> String {
        lock(&self.0).entries.last().map_or(BASE, |entry| &entry.step).to_owned()
    }

    fn add(&self, level: Level, step: &str, message: String) {
        let entry = BuildEntry { at: Timestamp::now(), level, step: step.into(), message };
        let mut state = lock(&self.0);
        state.followers.iter().for_each(|follower| lock(&follower.0).entries.push(entry.clone()));
        state.entries.push(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_fills_the_log_once_and_later_steps_are_still_named() {
        let journal = Journal::default();
        (0..100_000).for_each(|_| journal.add_output("1", "line"));
        journal.info("2", "next");
        let entries = journal.entries(MAX_OUTPUT / (LINE_OVERHEAD + 4), usize::MAX);
        assert_eq!(Vec::from_iter(entries.iter().map(|it| &it.message[..4])), ["The ", "next"]);
    }
}
