//! What the host tells envd when a guest starts or runs again: who the guest is, what time it is, and whom to trust.

use std::time::{Duration, Instant};

use envd_client::Client;
use envd_proto::control::{Init, Trust};
use sandbox_model::{random, with_causes};
use sandbox_net::Credentials;

use crate::error::Result;

/// A guest's clock can be behind by as long as the call that set it took. If a call takes longer than this,
/// the clock is set again.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
const CLOCK_ATTEMPTS: usize = 3;

/// An identity with a random id and token, for a VM that belongs to no sandbox. `template` is the name that
/// the guest's processes see as `E2B_TEMPLATE_ID`.
pub fn anonymous_identity(template: &str) -> Init {
    Init::new(random::id(), template.into(), random::secret(), random::bytes::<64>().into())
}

/// Gives a guest its identity, which also sets its clock. Returns its envd's revision.
pub(crate) async fn initialize(
    envd: &mut Client,
    control_key: &str,
    identity: &Init,
) -> Result<u32> {
    let sent = Instant::now();
    let reply = envd.init(control_key, identity).await?;
    if sent.elapsed() > CLOCK_TOLERANCE {
        set_clock(envd, control_key).await?;
    }
    Ok(reply.revision)
}

pub(crate) async fn set_clock(envd: &mut Client, control_key: &str) -> Result<()> {
    for _ in 0..CLOCK_ATTEMPTS {
        let sent = Instant::now();
        envd.set_clock(control_key).await?;
        if sent.elapsed() <= CLOCK_TOLERANCE {
            break;
        }
    }
    Ok(())
}

/// Has a guest trust the authority of `credentials`. The error is a sentence for the sandbox's user.
pub(crate) async fn install_authority(
    mut envd: Client,
    control_key: &str,
    credentials: &dyn Credentials,
) -> Result<(), String> {
    let mut trust = Trust::default();
    trust.authority = credentials.authority().await?;
    if envd.trust(control_key, &trust).await.map_err(|error| with_causes(&error))?.needs_roots {
        trust.roots = Some(credentials.roots().await?);
        envd.trust(control_key, &trust).await.map_err(|error| with_causes(&error))?;
    }
    Ok(())
}
