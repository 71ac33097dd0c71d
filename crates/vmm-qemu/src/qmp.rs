//! QMP, QEMU's control protocol: one JSON object per line, with events interleaved among the replies.

use std::fs::File;
use std::io;
use std::path::Path;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use vmm::{Context, Error, Process};

/// The socket's name in the VM's folder.
pub(crate) const SOCKET: &str = "qmp.sock";

const MAX_LINE: u64 = 1 << 20;

pub(crate) struct Qmp {
    reader: BufReader<OwnedReadHalf>,
    /// The part of the next line that has been read so far. It is kept here so that a call that times out
    /// loses no bytes.
    line: Vec<u8>,
    writer: OwnedWriteHalf,
    last_id: u64,
    resumed: bool,
}

impl Qmp {
    pub(crate) async fn connect(dir: &Path) -> Result<Self, Error> {
        let dir = File::open(dir).cannot("open the VM's folder")?;
        let (reader, writer) = Process::connect(dir, SOCKET).await?.into_split();
        let mut qmp = Self {
            reader: BufReader::new(reader),
            line: Vec::new(),
            writer,
            last_id: 0,
            resumed: false,
        };
        qmp.call("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    /// Runs a command. Each command has an id, so a late reply to an earlier command that timed out is
    /// skipped.
    pub(crate) async fn call(&mut self, command: &str, arguments: Value) -> Result<Value, Error> {
        self.last_id += 1;
        let request = json!({"execute": command, "arguments": arguments, "id": self.last_id});
        self.writer.write_all(format!("{request}\n").as_bytes()).await.cannot("write to QEMU")?;
        loop {
            let mut message = self.next().await?;
            if message["id"] != self.last_id {
                continue;
            }
            return match message["error"]["desc"].as_str() {
                None => Ok(message["return"].take()),
                Some(text) => Err(Error::Refused {
                    action: format!("run {command} in QEMU"),
                    message: text.to_owned(),
                }),
            };
        }
    }

    /// Waits until the vCPUs have started at least once since this connection was made.
    pub(crate) async fn resumed(&mut self) -> Result<(), Error> {
        while !self.resumed {
            self.next().await?;
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Value, Error> {
        let read = async {
            let room = MAX_LINE.saturating_sub(self.line.len() as u64);
            (&mut self.reader).take(room).read_until(b'\n', &mut self.line).await?;
            io::Result::Ok(serde_json::from_slice::<Value>(&std::mem::take(&mut self.line))?)
        };
        let message = read.await.cannot("read from QEMU")?;
        self.resumed |= message["event"] == "RESUME";
        Ok(message)
    }
}
