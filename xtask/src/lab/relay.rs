//! Forwards the lab's output as it arrives.
//!
//! A stream ends at an end marker, not when it is closed, because the command may leave processes that hold
//! it open.

use std::io::{self, Read, Write};

/// Copies `from` to `to` up to `end_mark`, or to the end if the mark never comes.
pub(super) fn copy(mut from: impl Read, mut to: impl Write, end_mark: Vec<u8>) -> io::Result<()> {
    let mut pending = Vec::new();
    let mut buffer = [0; 1 << 16];
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return to.write_all(&pending).and_then(|()| to.flush());
        }
        pending.extend_from_slice(&buffer[..count]);
        // Write everything before the first position where the marker starts, or where it may start once more
        // bytes arrive.
        let may_be_mark = |at: &usize| pending[*at..].iter().zip(&end_mark).all(|(a, b)| a == b);
        let output = (0..pending.len()).find(may_be_mark).unwrap_or(pending.len());
        to.write_all(pending.drain(..output).as_slice())?;
        to.flush()?;
        if pending.len() >= end_mark.len() {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_ends_at_the_mark_wherever_reads_are_split() {
        let stream = b"one\0en\0two\0\0endlate";
        for split in 0..stream.len() {
            let mut output = Vec::new();
            copy(stream[..split].chain(&stream[split..]), &mut output, b"\0end".into()).unwrap();
            assert_eq!(output, b"one\0en\0two\0");
        }
    }

    #[test]
    fn a_stream_that_breaks_off_loses_nothing() {
        let mut output = Vec::new();
        copy(&b"one\0en"[..], &mut output, b"\0end".into()).unwrap();
        assert_eq!(output, b"one\0en");
    }
}
