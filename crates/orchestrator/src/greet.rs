//! What the host tells envd when a guest starts running again.

use std::io;
use std::time::{Duration, Instant};

use envd_client::Client;
use envd_proto::control::Init;
use envd_proto::net::ENVD_PORT;
use snapshot_repo::Guest;
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::link::Link;
use crate::random;
use crate::sandbox::Record;

/// Who a guest is told that it is, with entropy that no other guest gets.
pub(crate) fn identity(record: &Record, guest: &Guest) -> Init {
    let sandbox = &record.sandbox;
    let (template, entropy) =
        (sandbox.template.template().to_owned(), random::bytes::<64>().into());
    let mut init = Init::new(sandbox.id.clone(), template, sandbox.access_token.clone(), entropy);
    init.env_vars.clone_from(&record.env_vars);
    (init.default_user, init.default_workdir) = (guest.user.clone(), guest.workdir.clone());
    init
}

/// Waits for envd, and gives it the time and an identity.
pub(crate) async fn introduce(link: &Link, key: &str, identity: &Init) -> Result<()> {
    let mut envd = connect(link).await?;
    let sent = Instant::now();
    envd.init(key, identity).await?;
    if sent.elapsed() > CLOCK_TOLERANCE {
        set_clock(&mut envd, key).await?;
    }
    link.keep(envd.into_stream().await?);
    Ok(())
}

/// Gives back to a guest the time that it spent frozen. A hung guest does not hold this up for long.
pub(crate) async fn correct_clock(link: &Link, key: &str) -> Result<()> {
    let attempt = async { set_clock(&mut connect(link).await?, key).await };
    timeout(Duration::from_secs(5), attempt).await.map_err(|elapsed| unreachable(elapsed.into()))?
}

/// A guest's clock is late by as long as the call that set it was under way.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

async fn set_clock(envd: &mut Client, key: &str) -> Result<()> {
    for _ in 0..3 {
        let sent = Instant::now();
        envd.set_clock(key).await?;
        if sent.elapsed() <= CLOCK_TOLERANCE {
            break;
        }
    }
    Ok(())
}

/// Tries until envd answers; the caller sets the deadline.
///
/// A booting guest drops or refuses connections. TCP would wait a second before it tried again, so
/// each attempt is given up on sooner, with more patience each time for a guest that is only slow.
pub(crate) async fn connect(link: &Link) -> Result<Client> {
    let mut patience = Duration::from_millis(200);
    loop {
        match timeout(patience, link.connect(ENVD_PORT)).await {
            Ok(Ok(stream)) => return Ok(Client::over(stream).await?),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                sleep(Duration::from_millis(10)).await;
            }
            Ok(Err(error)) => return Err(unreachable(error)),
            Err(_) => patience = patience.mul_f32(1.5),
        }
    }
}

fn unreachable(source: io::Error) -> Error {
    Error::Io { action: "reach the guest's agent".into(), source }
}
