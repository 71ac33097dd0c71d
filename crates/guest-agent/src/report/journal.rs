//! Keeps the latest events, each with a sequence number. Their count and their sizes stay within the limits
//! of a report.

use std::collections::VecDeque;
use std::time::Duration;

use envd_proto::report::{Event, MAX_EVENT_TEXT, MAX_EVENTS, MAX_REPORT};

const CUT: &str = "…";
/// An upper bound on the size of a report without its events, in bytes.
const REST_OF_REPORT: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Info,
    Warning,
}

#[derive(Default)]
pub(super) struct Journal {
    count: u64,
    events: VecDeque<Event>,
}

impl Journal {
    pub(super) fn push(
        &mut self,
        since_epoch: Duration,
        level: Level,
        source: &str,
        message: &str,
        fields: Vec<(&str, String)>,
    ) {
        self.count += 1;
        let mut event = Event::default();
        event.number = self.count;
        event.since_epoch = since_epoch;
        event.warning = level == Level::Warning;
        event.source = source.to_owned();
        event.message = message.to_owned();
        event.fields = fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        fit(&mut event);
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    pub(super) fn latest(&self) -> u64 {
        self.count
    }

    /// Discards the events up to and including `number`, and returns as many of the remaining ones as fit in
    /// a report.
    pub(super) fn after(&mut self, number: u64) -> Vec<Event> {
        self.events.retain(|event| event.number > number);
        let mut size = REST_OF_REPORT;
        let fits = |event: &&Event| {
            size += serde_json::to_vec(event).map_or(0, |json| json.len() + ",".len());
            size <= MAX_REPORT
        };
        self.events.iter().take_while(fits).cloned().collect()
    }
}

/// Truncates an event's message and field values so that the event fits in [`MAX_EVENT_TEXT`]. The space is
/// shared evenly, so only the longest texts are truncated.
fn fit(event: &mut Event) {
    let mut room = MAX_EVENT_TEXT - event.fields.keys().map(String::len).sum::<usize>();
    let mut texts: Vec<_> = event.fields.values_mut().chain([&mut event.message]).collect();
    texts.sort_by_key(|text| text.len());
    let count = texts.len();
    for (done, text) in texts.into_iter().enumerate() {
        let share = room / (count - done);
        if text.len() > share {
            *text = [&text[..text.floor_char_boundary(share - CUT.len())], CUT].concat();
        }
        room -= text.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_events_make_way_and_leave_a_gap() {
        let mut journal = Journal::default();
        for _ in 0..MAX_EVENTS + 2 {
            journal.push(Duration::ZERO, Level::Info, "process", "started", Vec::new());
        }
        let events = journal.after(0);
        assert_eq!((events.len(), events[0].number), (MAX_EVENTS, 3));
        assert_eq!(journal.after(1001).len(), 1);
    }

    #[test]
    fn events_that_do_not_fit_in_one_report_come_in_the_next() {
        let mut journal = Journal::default();
        for _ in 0..100 {
            journal.push(Duration::ZERO, Level::Info, "process", &"\0".repeat(4000), Vec::new());
        }
        let mut taken = 0;
        while taken < journal.latest() {
            let events = journal.after(taken);
            assert!(serde_json::to_vec(&events).unwrap().len() < MAX_REPORT);
            assert_eq!(events[0].number, taken + 1);
            taken += events.len() as u64;
        }
    }

    #[test]
    fn only_the_longest_texts_are_cut_and_between_characters() {
        for padding in ["", "a", "aa", "aaa"] {
            let long = format!("{padding}{}", "🦀".repeat(2000));
            let fields = vec![("a", long.clone()), ("b", "b".repeat(1024)), ("c", long)];
            let mut journal = Journal::default();
            journal.push(Duration::ZERO, Level::Info, "process", "exited", fields);
            let Event { message, fields, .. } = journal.after(0).remove(0);
            let size = message.len() + fields.iter().map(|(k, v)| k.len() + v.len()).sum::<usize>();
            assert!((MAX_EVENT_TEXT - 3..=MAX_EVENT_TEXT).contains(&size), "{size}");
            assert_eq!((message.as_str(), fields["b"].len()), ("exited", 1024));
            assert!(fields["a"].ends_with("🦀…") && fields["c"].ends_with("🦀…"));
        }
    }
}
