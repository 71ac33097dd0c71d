//! The settings for pulls and builds.

use std::time::Duration;

/// How images are pulled and templates built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BuildConfig {
    /// How registries are reached.
    pub registries: image_oci::Settings,
    /// The default size in bytes of the disk that an image is put on.
    pub disk_size: u64,
    /// The size limit in bytes for any upload, and for an image's layers together, as its registry holds them.
    /// An image that is read on demand has no limit.
    pub max_image_size: u64,
    /// How many builds work at a time. By default that is half of the host's CPUs, and at least two.
    pub concurrency: usize,
    /// How long one build may work. Time in the queue does not count.
    pub timeout: Duration,
}

impl Default for BuildConfig {
    fn default() -> Self {
        Self {
            registries: image_oci::Settings::default(),
            disk_size: 32 << 30,
            max_image_size: 20 << 30,
            concurrency: (vm_runtime::host_cpus() / 2).max(2),
            timeout: Duration::from_secs(2 * 3600),
        }
    }
}
