//! QMP, QEMU's control protocol: one JSON object per line, with events interleaved among the replies.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest};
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

    /// Passes QEMU a file that it could not open itself, and returns the path at which it can open that file.
    pub(crate) async fn pass_file(&mut self, file: &File) -> Result<String, Error> {
        let socket = self.writer.as_ref();
        // A descriptor needs a byte to travel with. QEMU keeps it for the next command that takes one.
        let send = || {
            let descriptors = [file.as_fd()];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(sendmsg(socket, &[IoSlice::new(b" ")], &mut control, SendFlags::NOSIGNAL)?)
        };
        socket.async_io(Interest::WRITABLE, send).await.cannot("write to QEMU")?;
        Ok(format!("/dev/fdset/{}", self.call("add-fd", json!({})).await?["fdset-id"]))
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
