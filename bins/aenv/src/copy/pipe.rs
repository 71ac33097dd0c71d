//! Blocking `Read` and `Write` adapters over a channel of chunks.

use std::io::{self, BufRead, Cursor, ErrorKind, Read, Write};

use tokio::sync::mpsc::{Receiver, Sender};

pub(super) struct Writer(pub(super) Sender<Vec<u8>>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(bytes.to_vec()).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Reader {
    chunks: Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Reader {
    pub(super) fn new(chunks: Receiver<Vec<u8>>) -> Self {
        Self { chunks, current: Cursor::default() }
    }

    /// Reads a short line, and returns the number on it if there is one.
    pub(super) fn number(&mut self) -> io::Result<Option<u64>> {
        let mut line = String::new();
        self.take(32).read_line(&mut line)?;
        Ok(line.trim_end().parse().ok())
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.current.fill_buf()?.is_empty()
            && let Some(chunk) = self.chunks.blocking_recv()
        {
            self.current = Cursor::new(chunk);
        }
        self.current.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.current.consume(len);
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.current.read(buffer)
    }
}
