//! Counts how often each template was started.

use std::collections::HashMap;

use jiff::Timestamp;

/// The most templates that are counted. A training job may make a snapshot under a new name at every one of its
/// steps, so the counts need a bound.
const MAX_TEMPLATES: usize = 10_000;

/// The number of starts of each template, and the time of the last one.
#[derive(Default)]
pub(super) struct StartCounts(HashMap<String, (u64, Timestamp)>);

impl StartCounts {
    pub(super) fn count(&mut self, template: &str, now: Timestamp) {
        let (count, last_start) = self.0.entry(template.to_owned()).or_default();
        *count += 1;
        *last_start = now;
        if self.0.len() > MAX_TEMPLATES {
            self.forget_older_half();
        }
    }

    pub(super) fn get(&self, template: &str) -> Option<(u64, Timestamp)> {
        self.0.get(template).copied()
    }

    pub(super) fn forget(&mut self, template: &str) {
        self.0.remove(template);
    }

    fn forget_older_half(&mut self) {
        let mut times = Vec::from_iter(self.0.values().map(|(_, last_start)| *last_start));
        let (_, median, _) = times.select_nth_unstable(MAX_TEMPLATES / 2);
        self.0.retain(|_, (_, last_start)| last_start > median);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_in_use_keeps_its_count_among_any_number_of_others() {
        let mut counts = StartCounts::default();
        for second in 0..50_000 {
            let now = Timestamp::from_second(second).unwrap();
            counts.count(&format!("step-{second}"), now);
            counts.count("task", now);
            assert!(counts.0.len() <= MAX_TEMPLATES);
        }
        assert_eq!(counts.get("task").unwrap().0, 50_000);
        assert_eq!(counts.get("step-0"), None);
    }
}
