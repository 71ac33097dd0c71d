//! A build's log, while it runs. A command cannot make it grow without bound.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lock;
use crate::log::Level;

/// Of commands' output, counting a little for each line.
const MAX_OUTPUT: usize = 4 << 20;
const LINE_COST: usize = 100;
const MAX_LINE: usize = 4096;
/// How much of its output a failed command's message has.
const TAIL_LINES: usize = 20;

/// One entry of a build's log. It is a stored format: its fields are only ever added to.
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

#[derive(Default)]
pub(super) struct Journal(Mutex<State>);

#[derive(Default)]
struct State {
    entries: Vec<BuildEntry>,
    output: usize,
    is_working: bool,
    followers: Vec<Arc<Journal>>,
}

impl Journal {
    pub(super) fn info(&self, step: &str, message: impl Into<String>) {
        self.add(Level::Info, step, message.into());
    }

    pub(super) fn warn(&self, step: &str, message: impl Into<String>) {
        self.add(Level::Warn, step, message.into());
    }

    fn add(&self, level: Level, step: &str, message: String) {
        let (entry, mut state) =
            (BuildEntry { at: Timestamp::now(), level, step: step.into(), message }, lock(&self.0));
        state.followers.iter().for_each(|follower| lock(&follower.0).entries.push(entry.clone()));
        state.entries.push(entry);
    }

    /// Notes that the wait for a turn is over.
    pub(super) fn begin_work(&self) {
        let mut state = lock(&self.0);
        state.is_working = true;
        state.followers.iter().for_each(|follower| follower.begin_work());
    }

    pub(super) fn is_working(&self) -> bool {
        lock(&self.0).is_working
    }

    /// Gives `follower` all that this has, and will get.
    pub(super) fn lead(&self, follower: &Arc<Self>) {
        let (mut ours, mut theirs) = (lock(&self.0), lock(&follower.0));
        theirs.entries.extend(ours.entries.iter().cloned());
        theirs.is_working = ours.is_working;
        ours.followers.push(Arc::clone(follower));
    }

    pub(super) fn entries(&self, offset: usize, limit: usize) -> Vec<BuildEntry> {
        lock(&self.0).entries.iter().skip(offset).take(limit).cloned().collect()
    }

    pub(super) fn last_step(&self) -> String {
        lock(&self.0).entries.last().map_or(super::record::BASE, |entry| &entry.step).to_owned()
    }

    fn add_output(&self, step: &str, line: &str) {
        let before = {
            let mut state = lock(&self.0);
            let after = state.output + line.len() + LINE_COST;
            std::mem::replace(&mut state.output, after)
        };
        match (before <= MAX_OUTPUT, before + line.len() + LINE_COST <= MAX_OUTPUT) {
            (_, true) => self.info(step, line),
            (true, false) => self.warn(step, "The log is full: further output is left out"),
            _ => {}
        }
    }
}

/// One command's output, cut into lines.
pub(super) struct Transcript<'a> {
    log: Option<(&'a Journal, &'a str)>,
    /// The unfinished line of each of its two streams.
    partial: [Vec<u8>; 2],
    tail: VecDeque<String>,
}

impl<'a> Transcript<'a> {
    /// `log` is where the lines go, and under which step.
    pub(super) fn new(log: Option<(&'a Journal, &'a str)>) -> Self {
        Self { log, partial: Default::default(), tail: VecDeque::new() }
    }

    pub(super) fn push(&mut self, stream: usize, bytes: &[u8]) {
        for byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end_line(stream),
                _ => self.partial[stream].push(*byte),
            }
            if self.partial[stream].len() == MAX_LINE {
                self.end_line(stream);
            }
        }
    }

    fn end_line(&mut self, stream: usize) {
        let line = String::from_utf8_lossy(&std::mem::take(&mut self.partial[stream])).into_owned();
        if line.is_empty() {
            return;
        }
        self.log.inspect(|(journal, step)| journal.add_output(step, &line));
        self.tail.push_back(line);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
    }

    /// The last lines, each after a line break.
    pub(super) fn finish(mut self) -> String {
        (0..2).for_each(|stream| self.end_line(stream));
        self.tail.iter().map(|line| format!("\n{line}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_fills_the_log_once_and_its_end_is_still_known() {
        let journal = Journal::default();
        let mut transcript = Transcript::new(Some((&journal, "1")));
        transcript.push(0, "line\n".repeat(100_000).as_bytes());
        transcript.push(1, b"the ");
        transcript.push(1, b"end");
        assert!(transcript.finish().ends_with("\nline\nthe end"));
        journal.info("2", "next");
        let entries = journal.entries(MAX_OUTPUT / (LINE_COST + 4), usize::MAX);
        assert_eq!(Vec::from_iter(entries.iter().map(|it| &it.message[..4])), ["The ", "next"]);
    }
}
