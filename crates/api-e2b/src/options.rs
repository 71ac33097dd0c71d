//! The settings of the API.

use std::time::Duration;

use api_types::Choice;
use orchestrator::OnTimeout;

/// The API's key and domain, and its defaults for new sandboxes.
#[non_exhaustive]
pub struct Options {
    /// The key that clients must send in `X-API-Key`.
    pub api_key: String,
    /// The domain under which a sandbox's port is reached, as `<port>-<id>.<domain>`. It may end in the port
    /// number of the API.
    pub domain: String,
    /// What happens when a sandbox times out, if its create request did not say.
    pub on_timeout: OnTimeout,
    /// How long a paused sandbox is kept, if its create request did not say. `None` means for ever.
    pub retention: Option<Duration>,
    /// How long a sandbox may be idle before it is paused, if its create request did not say. `None` means that it
    /// is never paused for being idle.
    pub idle_timeout: Option<Duration>,
    /// A metadata key. If a create request's template is empty or `base`, the sandbox starts from the pulled image
    /// that the request's metadata names under this key.
    pub image_key: Option<String>,
    /// The most requests that the proxy has open to one sandbox at a time.
    pub max_connections_per_sandbox: usize,
    /// Why the node's VM engine was chosen. `GET /node` shows it.
    pub engine_reason: String,
    /// How the node exports disks, and why that way was chosen. `GET /node` shows it.
    pub disk_export: Choice,
}

impl Options {
    /// Returns the default options: the domain is `localhost`, a sandbox pauses when it times out, and a
    /// paused sandbox is kept for ever.
    pub fn new(api_key: impl Into<String>) -> Self {
        Self {
            api_key: api_key.into(),
            domain: "localhost".into(),
            on_timeout: OnTimeout::Pause,
            retention: None,
            idle_timeout: None,
            image_key: None,
            max_connections_per_sandbox: 2048,
            engine_reason: String::new(),
            disk_export: Choice::default(),
        }
    }
}
