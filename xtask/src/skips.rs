//! Reads test runners' output for the tests that did not run, so that none goes unnoticed.

/// The reason of the `#[ignore]` that puts a test in the `root` suite.
pub(crate) const NEEDS_ROOT: &str = "needs root";

/// A test that did not run.
#[derive(Debug, PartialEq)]
pub(crate) struct Skip {
    pub(crate) test: String,
    pub(crate) reason: String,
}

impl Skip {
    fn new(test: &str, reason: &str) -> Self {
        Self { test: test.into(), reason: reason.into() }
    }

    /// Parses a line of the summary that `pytest -rs` prints.
    pub(crate) fn from_pytest(line: &str) -> Option<Self> {
        let (_count, rest) = line.strip_prefix("SKIPPED [")?.split_once("] ")?;
        rest.split_once(": ").map(|(test, reason)| Self::new(test, reason))
    }
}

/// Parses the output of `cargo test -- --show-output`.
///
/// Rust's test harness cannot skip a test that has started. So a test that finds that it cannot run prints
/// `skipped: why`, or writes `SKIPPED what: why` bypassing the harness's capture, and then passes.
#[derive(Default)]
pub(crate) struct Libtest {
    pub(crate) skips: Vec<Skip>,
    in_successes: bool,
    current_test: String,
}

impl Libtest {
    /// Reads one line, and returns whether to show it. The captured output of passing tests is not shown.
    pub(crate) fn read(&mut self, line: &str) -> bool {
        if line == "successes:" {
            self.in_successes = true;
        } else if line == "failures:" || line.starts_with("test result: ") {
            self.in_successes = false;
        }

        if let Some((_, notice)) = line.split_once("SKIPPED") {
            let notice = notice.trim_start_matches([':', ' ']);
            let (what, why) = notice.split_once(": ").unwrap_or(("a test", notice));
            self.skips.push(Skip::new(what, why));
        } else if !self.in_successes {
            if let Some((test, rest)) =
                line.strip_prefix("test ").and_then(|l| l.split_once(" ... ignored"))
            {
                self.skips.push(Skip::new(test, rest.strip_prefix(", ").unwrap_or("ignored")));
            }
        } else if let Some(test) =
            line.strip_prefix("---- ").and_then(|l| l.strip_suffix(" stdout ----"))
        {
            self.current_test = test.into();
        } else if let Some(why) = line.strip_prefix("skipped: ") {
            self.skips.push(Skip::new(&self.current_test, why));
        }
        !self.in_successes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_tests_that_are_ignored_or_give_up_are_both_found() {
        let output = "\
test mounts ... ignored, needs root
test samples::read ... ok
successes:
---- samples::read stdout ----
skipped: OVERLAYBD_SAMPLES is not set
successes:
    samples::read
test result: ok. 1 passed; 0 failed; 1 ignored";
        let mut libtest = Libtest::default();
        let shown: Vec<_> = output.lines().filter(|line| libtest.read(line)).collect();
        let skips = [
            Skip::new("mounts", NEEDS_ROOT),
            Skip::new("samples::read", "OVERLAYBD_SAMPLES is not set"),
        ];
        assert_eq!(libtest.skips, skips);
        assert_eq!(
            shown,
            output.lines().filter(|line| line.starts_with("test ")).collect::<Vec<_>>()
        );
    }

    #[test]
    fn a_notice_is_found_in_the_middle_of_the_harness_s_line() {
        let mut libtest = Libtest::default();
        libtest.read("test other ... SKIPPED the sample: it is not there");
        assert_eq!(libtest.skips, [Skip::new("the sample", "it is not there")]);
    }

    #[test]
    fn a_pytest_skip_keeps_the_colons_of_its_reason() {
        let skip = Skip::from_pytest("SKIPPED [2] tests/test_fork.py:12: needs: ublk");
        assert_eq!(skip, Some(Skip::new("tests/test_fork.py:12", "needs: ublk")));
        assert_eq!(Skip::from_pytest("tests/test_fork.py::test_a SKIPPED (needs: ublk)"), None);
    }
}
