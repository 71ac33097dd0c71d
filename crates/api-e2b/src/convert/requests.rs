//! Converts request bodies into the node's types, and fills in the defaults.

use std::time::Duration;

use api_types::NewSandbox;
use orchestrator::{OnTimeout, Scope};
use percent_encoding::percent_decode_str;

use super::{network, volumes};
use crate::error::ApiError;
use crate::extract::refuse_unsupported;
use crate::options::Options;

/// Returns a sandbox's timeout, which defaults to five minutes on every route. E2B's oldest routes default to
/// 15 seconds, but the SDKs that use those routes always send a timeout.
pub(crate) fn timeout(seconds: Option<u32>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(300).into())
}

pub(crate) fn on_timeout(auto_pause: bool) -> OnTimeout {
    if auto_pause { OnTimeout::Pause } else { OnTimeout::Kill }
}

/// Validates how long a paused sandbox is kept. The minimum is one second, because short times are useful in
/// training runs. E2B's minimum is an hour.
pub(crate) fn retention(seconds: Option<u64>) -> Result<Option<Duration>, ApiError> {
    const CENTURY: u64 = 100 * 366 * 24 * 3600;
    match seconds {
        Some(seconds) if !(1..=CENTURY).contains(&seconds) => Err(ApiError::bad_request(format!(
            "pausedRetentionSeconds must be null, or from 1 second to 100 years, not {seconds}"
        ))),
        _ => Ok(seconds.map(Duration::from_secs)),
    }
}

/// Converts E2B's `memory` flag into what a snapshot saves: memory and disk, or the disk alone.
pub(crate) fn scope(memory: Option<bool>) -> Scope {
    if memory == Some(false) { Scope::Filesystem } else { Scope::Full }
}

pub(crate) fn resume_for(seconds: Option<u32>, memory: Option<bool>) -> orchestrator::Resume {
    let mut how = orchestrator::Resume::default();
    how.timeout = timeout(seconds);
    how.reboot = memory == Some(false);
    how.with_memory = memory == Some(true);
    how
}

pub(crate) fn connect_for(body: &api_types::Connect) -> Result<orchestrator::Resume, ApiError> {
    refuse_unsupported(&body.other)?;
    let mut how = resume_for(body.timeout, body.memory);
    how.size.cpus = body.cpu_count;
    how.size.memory_mib = body.memory_mb;
    Ok(how)
}

/// Returns the name of what a new sandbox starts from. That is the request's template, unless the template is empty
/// or `base` and the request's metadata has an image under `image_key`.
pub fn template_of<'a>(body: &'a NewSandbox, image_key: Option<&str>) -> &'a str {
    // An SDK that is given no template asks for `base`.
    let names_no_template = matches!(&*body.template_id, "base" | "");
    match image_key.and_then(|key| body.metadata.as_ref()?.get(key)) {
        Some(image) if names_no_template => image,
        _ => &body.template_id,
    }
}

pub(crate) fn new_sandbox(
    body: NewSandbox,
    defaults: &Options,
) -> Result<orchestrator::NewSandbox, ApiError> {
    refuse_unsupported(&body.other)?;
    let mut request =
        orchestrator::NewSandbox::new(template_of(&body, defaults.image_key.as_deref()));
    request.size.cpus = body.cpu_count;
    request.size.memory_mib = body.memory_mb;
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
    request.volumes = body.volume_mounts.into_iter().flatten().map(volumes::new_mount).collect();
    request.metadata = body.metadata.unwrap_or_default();
    request.env_vars = body.env_vars.unwrap_or_default();
    Ok(request)
}

/// Decodes a `metadata` query parameter. SDKs percent-encode each key and value and then form-encode the
/// pairs, so the text is decoded twice.
pub(crate) fn decode_metadata(form: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(form.as_bytes())
        .map(|(key, value)| (decode(&key), decode(&value)))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_image_in_the_metadata_replaces_only_the_default_template() {
        let body = |template| {
            serde_json::from_value(
                json!({"templateID": template, "metadata": {"image": "debian:12"}}),
            )
            .unwrap()
        };
        assert_eq!(template_of(&body("base"), Some("image")), "debian:12");
        assert_eq!(template_of(&body("own"), Some("image")), "own");
        assert_eq!(template_of(&body("base"), Some("other")), "base");
        assert_eq!(template_of(&body("base"), None), "base");
    }
}
