//! Starts a guest's relay when it is needed, and gives it commands.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use egress_relay::channel;
use egress_relay::protocol::{COMMAND_SOCKET, Command};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::egress::Egress;

/// A relay may end just as it is given a connection. The next one then gets it.
const ATTEMPTS: u32 = 5;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct Relay {
    egress: Arc<Egress>,
    started: Notify,
}

impl Relay {
    pub(super) fn new(egress: Arc<Egress>) -> Self {
        Self { egress, started: Notify::new() }
    }

    pub(super) async fn is_running(&self) -> bool {
        self.connect().await.is_ok()
    }

    /// Gives the relay a connection to `address`, and starts a relay first if there is none.
    pub(super) async fn carry(
        &self,
        address: SocketAddrV4,
        sockets: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        for attempt in 0..ATTEMPTS {
            if self.command(Command::Carry(address), sockets).await.is_ok() {
                return Ok(());
            }
            sleep(RETRY_INTERVAL * attempt).await;
            match self.start().await {
                // Another connection has just started one.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                outcome => outcome?,
            }
        }
        self.command(Command::Carry(address), sockets).await
    }

    /// Fails if a relay runs and does not finish in time. After any other failure it has ended, with all its connections.
    pub(super) async fn review(&self) -> io::Result<()> {
        match self.command(Command::Review, &[]).await {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// This fails only if no relay runs, which leaves nothing to do.
    pub(super) async fn stop(&self) {
        let _ = self.command(Command::Stop, &[]).await;
    }

    /// Reports each crash of a relay. This never returns.
    pub(super) async fn keep_watching(&self) {
        loop {
            if let Ok(stream) = self.connect().await
                && channel::call::<()>(stream, &Command::Watch, &[]).await.is_err()
            {
                self.egress.notices.note_crash();
            }
            self.started.notified().await;
        }
    }

    async fn command(&self, command: Command, sockets: &[BorrowedFd<'_>]) -> io::Result<()> {
        timeout(COMMAND_TIMEOUT, channel::call(self.connect().await?, &command, sockets)).await?
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let connect = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(
                &socket,
                &SocketAddrUnix::new_abstract_name(COMMAND_SOCKET.as_bytes())?,
            )?;
            Ok(socket)
        };
        UnixStream::from_std(self.egress.slot.inside(connect).await?.into())
    }

    /// The server makes the relay's listener, so that commands can be sent before the relay has started.
    async fn start(&self) -> io::Result<()> {
        let command = self.egress.host.relay_command.clone();
        let runtime = tokio::runtime::Handle::current();
        // A thread or a process starts in the namespace of the thread that starts it.
        let start = move || {
            let listener =
                UnixListener::bind_addr(&SocketAddr::from_abstract_name(COMMAND_SOCKET)?)?;
            let [program, arguments @ ..] = &command[..] else {
                return std::thread::Builder::new()
                    .name("relay".into())
                    .spawn(|| egress_relay::serve(listener))
                    .map(drop);
            };
            let _runtime = runtime.enter();
            let mut command = tokio::process::Command::new(program);
            // A separate process group keeps the Ctrl-C that ends the server from reaching the relay.
            command.args(arguments).env_clear().process_group(0);
            let mut relay = command
                .stdin(OwnedFd::from(listener))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?;
            tokio::spawn(async move { relay.wait().await });
            Ok(())
        };
        self.egress.slot.inside(start).await.map(|()| self.started.notify_one())
    }
}
