//! Extracts a summary of each failure from a test runner's output. The full report may be buried under other
//! suites' output, or be cut from a log that keeps only its end.

/// How many lines of detail are kept for each test. The last lines are kept, because in a chain of exceptions,
/// the one that failed the test comes last.
const MAX_DETAILS: usize = 12;
const MAX_WIDTH: usize = 300;

#[derive(Default)]
pub(crate) struct Failures {
    pub(crate) lines: Vec<String>,
    /// The index in `lines` at which the details of the current test start.
    details: Option<usize>,
}

impl Failures {
    pub(crate) fn read_pytest(&mut self, line: &str) {
        if let Some(test) = title(line, '_') {
            self.begin(format!("failed {test}"));
        } else if title(line, '-').or(title(line, '=')).is_some() {
            self.details = None;
        } else if [">", "E ", "tests/"].iter().any(|it| line.starts_with(it)) {
            self.keep(line);
        }
    }

    /// Reads a line from Rust's test harness. A test's thread is named after the test, and a panic's message
    /// ends at a note or an empty line.
    pub(crate) fn read_libtest(&mut self, line: &str) {
        if line.starts_with("thread '") && line.contains(" panicked at ") {
            self.begin(line.into());
        } else if line.is_empty() || line.starts_with("note: ") {
            self.details = None;
        } else {
            self.keep(line);
        }
    }

    fn begin(&mut self, heading: String) {
        self.lines.push(heading);
        self.details = Some(self.lines.len());
    }

    fn keep(&mut self, line: &str) {
        let Some(start) = self.details else { return };
        if self.lines.len() - start == MAX_DETAILS {
            self.lines.remove(start);
        }
        self.lines.push(format!("  {}", &line[..line.floor_char_boundary(MAX_WIDTH)]));
    }
}

/// Returns the title in a line such as `___ title ___`. A long title has only one `rule` character on each
/// side.
fn title(line: &str, rule: char) -> Option<&str> {
    let text = line.strip_prefix(rule)?.strip_suffix(rule)?.trim_matches(rule);
    let text = text.strip_prefix(' ')?.strip_suffix(' ')?;
    text.contains(char::is_alphanumeric).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_keeps_its_test_statement_cause_and_place_but_not_its_output() {
        let output = "\
tests/test_a.py::test_sum FAILED
=========== FAILURES ===========
_ test_sum _
    def test_sum():
>       assert add(1, 1) == 3
tests/test_a.py:2:
_ _ _ _ _ _ _ _
E       OverflowError
----- Captured stdout call -----
E is what it printed";
        let mut failures = Failures::default();
        output.lines().for_each(|line| failures.read_pytest(line));
        let gist = [
            "failed test_sum",
            "  >       assert add(1, 1) == 3",
            "  tests/test_a.py:2:",
            "  E       OverflowError",
        ];
        assert_eq!(failures.lines, gist);
    }

    #[test]
    fn a_panic_keeps_its_thread_and_its_message() {
        let panic = "thread 'sum' (7) panicked at a.rs:2:5:";
        let mut failures = Failures::default();
        for line in ["printed", panic, "overflow", "", "failures:"] {
            failures.read_libtest(line);
        }
        assert_eq!(failures.lines, [panic, "  overflow"]);
    }
}
