//! A relay's life: it takes commands until it is told to stop, or is no longer needed.

use std::io;
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::protocol::{Command, MAX_CONNECTIONS, UPLINK};
use crate::ticket::Tickets;
use crate::{carry, channel, server};

/// A relay ends once it has had no connection for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const LINK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the last commands have to finish.
const GRACE: Duration = Duration::from_secs(1);

/// Runs a relay on this thread, which must be in the guest's network namespace. `listener` listens on
/// [`COMMAND_SOCKET`](crate::protocol::COMMAND_SOCKET).
pub fn serve(listener: std::os::unix::net::UnixListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { Arc::<Relay>::default().run(UnixListener::from_std(listener)?).await })
}

#[derive(Default)]
struct Relay {
    tickets: Arc<Tickets>,
    ending: CancellationToken,
}

impl Relay {
    async fn run(self: Arc<Self>, listener: UnixListener) -> io::Result<()> {
        let mut commands = JoinSet::new();
        let take_commands = async {
            loop {
                while commands.try_join_next().is_some() {}
                commands.spawn(Arc::clone(&self).obey(listener.accept().await?.0));
            }
        };
        tokio::select! {
            failure = take_commands => return failure,
            () = self.ending.cancelled() => {}
            () = self.until_idle() => {}
            () = until_unlinked(&listener) => {}
        }
        self.ending.cancel();
        // The server can start the next relay as soon as the socket's name is free.
        drop(listener);
        let _ = timeout(GRACE, commands.join_all()).await;
        Ok(())
    }

    async fn until_idle(&self) {
        let mut open = self.tickets.watch();
        while timeout(IDLE_LIMIT, open.changed()).await.is_ok() || !open.borrow().is_empty() {}
    }

    async fn obey(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        if stream.peer_cred()?.uid() != 0 {
            return Ok(());
        }
        match channel::receive(&mut stream).await? {
            // Without an answer, the server gives the connection to the next relay.
            (Command::Carry(_), _) if self.ending.is_cancelled() => return Ok(()),
            (Command::Carry(address), sockets) => self.carry(address, sockets)?,
            (Command::Review, _) => self.tickets.review().await,
            (Command::Watch, _) => self.ending.cancelled().await,
            (Command::Stop, _) => self.ending.cancel(),
        }
        channel::send(&mut stream, &(), &[]).await
    }

    fn carry(&self, address: SocketAddrV4, sockets: Vec<OwnedFd>) -> io::Result<()> {
        let mut sockets = sockets.into_iter().map(|socket| TcpStream::from_std(socket.into()));
        let guest = sockets.next().ok_or(io::ErrorKind::InvalidInput)??;
        let service = sockets.next().transpose()?;
        if self.tickets.watch().borrow().len() >= MAX_CONNECTIONS {
            let reason = format!(
                "a connection was refused: the sandbox is at its limit of {MAX_CONNECTIONS} relayed connections"
            );
            tokio::spawn(server::report(reason));
            return guest.set_zero_linger();
        }
        let ticket = self.tickets.issue(address);
        ticket.spawn(carry::carry(Arc::clone(&ticket), guest, service));
        Ok(())
    }
}

/// Resolves once the namespace of `socket` has been cut off from its host. That is how a relay ends if its VM
/// died while no server ran.
async fn until_unlinked(socket: &UnixListener) {
    while rustix::net::netdevice::name_to_index(socket, UPLINK).is_ok() {
        sleep(LINK_CHECK_INTERVAL).await;
    }
}
