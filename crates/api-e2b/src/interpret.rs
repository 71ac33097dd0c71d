//! The API's types as the node's, with their defaults. [`crate::present`] has the other direction.

use std::time::Duration;

use api_types::NewSandbox;
use orchestrator::{OnTimeout, Scope};

use crate::error::ApiError;
use crate::extract::refuse_unsupported;
use crate::{Options, network};

/// E2B's oldest routes default to 15 seconds, but SDKs of that age always send a timeout.
pub(crate) fn timeout(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(300).into())
}

pub(crate) fn on_timeout(auto_pause: bool) -> OnTimeout {
    if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill }
}

/// E2B wants at least an hour. A training run has use for less.
pub(crate) fn retention(seconds: Option<u64>) -> Result<Option<Duration>, ApiError> {
    const CENTURY: u64 = 100 * 366 * 24 * 3600;
    match seconds {
        Some(seconds) if !(1..=CENTURY).contains(&seconds) => Err(ApiError::bad_request(format!(
            "pausedRetentionSeconds must be null, or from 1 second to 100 years, not {seconds}"
        ))),
        _ => Ok(seconds.map(Duration::from_secs)),
    }
}

/// What to save, by E2B's `memory` flag.
pub(crate) fn scope(memory: Option<bool>) -> Scope {
    if memory == Some(false) { Scope::Filesystem } else { Scope::Full }
}

pub(crate) fn resume_for(seconds: Option<u32>, memory: Option<bool>) -> orchestrator::Resume {
    let mut how = orchestrator::Resume::default();
    (how.timeout, how.reboot) = (timeout(seconds), memory == Some(false));
    how.with_memory = memory == Some(true);
    how
}

pub(crate) fn connect_for(body: &api_types::Connect) -> Result<orchestrator::Resume, ApiError> {
    refuse_unsupported(&body.other)?;
    let mut how = resume_for(body.timeout, body.memory);
    (how.size.cpus, how.size.memory_mib) = (body.cpu_count, body.memory_mb);
    Ok(how)
}

pub(crate) fn new_sandbox(
    body: NewSandbox,
    defaults: &Options,
) -> Result<orchestrator::NewSandbox, ApiError> {
    refuse_unsupported(&body.other)?;
    // An SDK that is given no template asks for `base`.
    let image = defaults.image_key.as_ref().and_then(|key| body.metadata.as_ref()?.get(key));
    let image = image.filter(|_| matches!(&*body.template_id, "base" | ""));
    let mut request = orchestrator::NewSandbox::new(image.unwrap_or(&body.template_id));
    (request.size.cpus, request.size.memory_mib) = (body.cpu_count, body.memory_mb);
    request.reboot = body.memory == Some(false);
    request.timeout = timeout(body.timeout);
    request.on_timeout = body.auto_pause.map_or(defaults.on_timeout, on_timeout);
    request.timeout_scope = scope(body.auto_pause_memory);
    request.auto_resume = body.auto_resume.is_some_and(|resume| resume.enabled);
    request.retention = body.paused_retention_seconds.map_or(Ok(defaults.retention), retention)?;
    request.idle_timeout = body.idle_timeout.map_or(defaults.idle_timeout, |seconds| {
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    });
    let settings = body.network.unwrap_or_default();
    request.ingress = network::ingress(&settings)?;
    request.egress = network::policy(body.allow_internet_access, &settings.egress)?;
    request.metadata = body.metadata.unwrap_or_default();
    request.env_vars = body.env_vars.unwrap_or_default();
    Ok(request)
}
