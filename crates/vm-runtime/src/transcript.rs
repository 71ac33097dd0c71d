//! Cuts a command's output into lines, and remembers the last few for an error's message.

use std::collections::VecDeque;

/// A longer line is split.
const MAX_LINE_BYTES: usize = 4096;
/// How many of a failed command's last lines are quoted in the error's message.
const TAIL_LINES: usize = 20;

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

/// Splits one command's output into lines, passes each to a callback, and keeps the last few.
pub struct Transcript<'a> {
    on_line: Box<dyn Fn(&str) + Send + Sync + 'a>,
    /// The unfinished line of each stream.
    partial: [Vec<u8>; 2],
    tail: VecDeque<String>,
}

impl<'a> Transcript<'a> {
    /// `on_line` is called with each line that is not empty.
    pub fn new(on_line: impl Fn(&str) + Send + Sync + 'a) -> Self {
        Self { on_line: Box::new(on_line), partial: Default::default(), tail: VecDeque::new() }
    }

    pub(crate) fn push(&mut self, stream: Stream, bytes: &[u8]) {
        for byte in bytes {
            let partial = &mut self.partial[stream as usize];
            let is_line_break = matches!(byte, b'\n' | b'\r');
            if !is_line_break {
                partial.push(*byte);
            }
            if is_line_break || partial.len() == MAX_LINE_BYTES {
                self.end_line(stream);
            }
        }
    }

    /// Returns the last lines, each after a line break.
    pub(crate) fn finish(mut self) -> String {
        self.end_line(Stream::Stdout);
        self.end_line(Stream::Stderr);
        self.tail.iter().map(|line| format!("\n{line}")).collect()
    }

    fn end_line(&mut self, stream: Stream) {
        let bytes = std::mem::take(&mut self.partial[stream as usize]);
        if bytes.is_empty() {
            return;
        }
        let line = String::from_utf8_lossy(&bytes).into_owned();
        (self.on_line)(&line);
        self.tail.push_back(line);
        if self.tail.len() > TAIL_LINES {
            self.tail.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_of_a_flood_has_its_last_lines_and_an_unfinished_one() {
        let mut transcript = Transcript::new(|_| {});
        transcript.push(Stream::Stdout, "line\r\n".repeat(100_000).as_bytes());
        transcript.push(Stream::Stderr, b"the ");
        transcript.push(Stream::Stderr, b"end");
        assert_eq!(transcript.finish(), "\nline".repeat(TAIL_LINES - 1) + "\nthe end");
    }
}
