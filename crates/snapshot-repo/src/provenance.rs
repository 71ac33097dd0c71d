//! Where a snapshot was captured, and where its memory can be restored.
//!
//! Under KVM the rules are those of Firecracker's `docs/snapshotting/versioning.md`: the same model of
//! processor unless a CPU template hides the difference, and the same series of host kernel. Firecracker's
//! `snapshot-support.md` adds that a later kernel may work, so a host with a later kernel is tried as a last
//! resort.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vmm::{EngineInfo, Tsc};

/// The prefixes of the `/proc/cpuinfo` flags that name instructions and registers. A running guest has chosen
/// its code paths by those. Other flags matter only to the host, and vary with its kernel.
const GUEST_VISIBLE: [&str; 24] = [
    "abm",
    "adx",
    "aes",
    "amx",
    "avx",
    "bmi",
    "clflushopt",
    "clwb",
    "f16c",
    "fma",
    "fsgsbase",
    "gfni",
    "invpcid",
    "la57",
    "movbe",
    "pclmul",
    "pku",
    "rdpid",
    "rdrand",
    "rdseed",
    "sha",
    "sse",
    "vaes",
    "xsave",
];

/// Where a snapshot was captured, which decides where it can be restored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Provenance {
    /// The engine that wrote the device state.
    pub engine: EngineInfo,
    /// The host's processor model.
    pub cpu: String,
    /// Under KVM, the processor's vendor and those of its features that a guest may rely on. Otherwise it is empty.
    #[serde(default)]
    pub cpu_features: BTreeSet<String>,
    /// The host's kernel release.
    pub host_kernel: String,
    /// Under KVM, the processor's vendor, family and model, between slashes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_model: Option<String>,
    /// Under KVM, the guests' time-stamp counter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tsc: Option<Tsc>,
}

impl Provenance {
    /// The provenance of a snapshot that `engine` captures on this host.
    pub fn of_this_host(engine: EngineInfo) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let tsc = engine.kvm.then(Tsc::of_this_host).flatten();
        let kernel = read("/proc/sys/kernel/osrelease");
        Self { tsc, ..Self::from_cpuinfo(engine, &read("/proc/cpuinfo"), kernel.trim()) }
    }

    fn from_cpuinfo(engine: EngineInfo, cpuinfo: &str, host_kernel: &str) -> Self {
        let field = |name| {
            let line = cpuinfo
                .lines()
                .filter_map(|line| line.split_once(':'))
                .find(|(key, _)| key.trim() == name);
            line.map_or("unknown", |(_, value)| value.trim())
        };
        let flags = field("flags")
            .split(' ')
            .filter(|flag| GUEST_VISIBLE.iter().any(|it| flag.starts_with(it)));
        // Features are recorded only under KVM, because an emulator presents the same processor on every
        // host.
        let cpu_features = if engine.kvm {
            flags.chain([field("vendor_id")]).map(String::from).collect()
        } else {
            BTreeSet::new()
        };
        let model = ["vendor_id", "cpu family", "model"].map(field).join("/");
        Self {
            cpu_model: engine.kvm.then_some(model),
            tsc: None,
            engine,
            cpu: field("model name").to_owned(),
            cpu_features,
            host_kernel: host_kernel.to_owned(),
        }
    }

    /// Returns the reason why this host cannot restore memory that was captured on `origin`, or `None` if
    /// there is no such reason.
    pub fn objection_to(&self, origin: &Self) -> Option<String> {
        if !self.engine.restores(&origin.engine) {
            return Some(format!("it needs {}, and this node runs {}", origin.engine, self.engine));
        }
        if self.engine.kvm && self.kernel_series() < origin.kernel_series() {
            let then = &origin.host_kernel;
            let now = &self.host_kernel;
            return Some(format!("it was captured on Linux {then}, and this node has {now}"));
        }
        if let Some((own, needed)) = self.tsc.zip(origin.tsc)
            && !own.can_replace(needed)
        {
            return Some(format!(
                "its TSC ran at {} kHz, and this node's cannot be changed from {}",
                needed.khz, own.khz
            ));
        }
        let difference = self.processor_unlike(origin)?;
        Some(format!(
            "it was captured on {}, and this node's {} {difference}",
            origin.cpu, self.cpu
        ))
    }

    fn processor_unlike(&self, origin: &Self) -> Option<String> {
        let models = self.cpu_model.as_ref().zip(origin.cpu_model.as_ref());
        let template = &origin.engine.cpu_template;
        if template.is_some() && *template == self.engine.cpu_template {
            let is_other_vendor =
                models.is_some_and(|(own, other)| own.split('/').next() != other.split('/').next());
            return is_other_vendor.then(|| "is another vendor's".into());
        }
        let lacking: Vec<_> = origin.cpu_features.difference(&self.cpu_features).cloned().collect();
        if !lacking.is_empty() {
            return Some(format!("lacks {}", lacking.join(", ")));
        }
        let is_other_model = models.is_some_and(|(own, other)| own != other);
        is_other_model.then(|| "is another model, and the two share no cpu_template".into())
    }

    /// Whether restoring memory from `origin` may fail on this host, even though
    /// [`objection_to`](Self::objection_to) finds no reason to refuse it.
    pub fn doubts(&self, origin: &Self) -> bool {
        let is_model_unknown = origin.cpu_model.is_none() && self.cpu != origin.cpu;
        self.engine.kvm && (self.kernel_series() != origin.kernel_series() || is_model_unknown)
    }

    /// Whether `origin` is the same engine on the same kind of host, so that a restore that fails here
    /// would fail there too.
    pub fn is_like(&self, origin: &Self) -> bool {
        self.kind() == origin.kind() && (!self.engine.kvm || self.host_kernel == origin.host_kernel)
    }

    /// A value that is equal for two hosts only if each restores the other's snapshots.
    pub fn kind(&self) -> serde_json::Value {
        let series = self.engine.kvm.then(|| self.kernel_series());
        let fixed_mhz = self.tsc.filter(|it| !it.is_scalable).map(|it| (it.khz + 500) / 1000);
        serde_json::json!([self.engine, self.cpu_features, self.cpu_model, series, fixed_mhz])
    }

    fn kernel_series(&self) -> Vec<u32> {
        self.host_kernel.split(['.', '-']).take(2).map_while(|part| part.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(kvm: bool, vendor: &str, flags: &str) -> Provenance {
        let cpuinfo =
            format!("vendor_id\t: {vendor}\nmodel name\t: a {vendor}\nflags\t\t: {flags}\n");
        Provenance::from_cpuinfo(EngineInfo::new("qemu", "7.2.0", kvm), &cpuinfo, "6.12")
    }

    /// An Intel host, with the same flags whatever its model.
    fn xeon(model: u32, kernel: &str) -> Provenance {
        let cpuinfo =
            format!("vendor_id: GenuineIntel\ncpu family: 6\nmodel: {model}\nflags: avx2\n");
        Provenance::from_cpuinfo(EngineInfo::new("firecracker", "1.16.1", true), &cpuinfo, kernel)
    }

    #[test]
    fn another_model_of_processor_needs_the_same_cpu_template() {
        let mut cascade_lake = xeon(85, "6.12");
        let mut ice_lake = xeon(106, "6.12");
        assert!(ice_lake.objection_to(&cascade_lake).unwrap().contains("another model"));
        cascade_lake.engine.cpu_template = Some("t2cl".into());
        assert!(ice_lake.objection_to(&cascade_lake).is_some());
        assert_eq!(xeon(85, "6.12").objection_to(&cascade_lake), None);
        ice_lake.engine.cpu_template = Some("t2cl".into());
        assert_eq!(ice_lake.objection_to(&cascade_lake), None);
    }

    #[test]
    fn an_earlier_series_of_host_kernel_is_refused_and_a_later_one_is_doubted() {
        let old = xeon(85, "6.8.0-1");
        let patched = xeon(85, "6.8.12");
        let new = xeon(85, "6.12.1");
        assert!(old.objection_to(&new).unwrap().contains("on Linux 6.12.1"));
        assert!(new.objection_to(&old).is_none() && new.doubts(&old));
        assert!(old.objection_to(&patched).is_none() && !old.doubts(&patched));
        assert!(old.kind() == patched.kind() && old.kind() != new.kind());
    }

    #[test]
    fn another_tsc_rate_needs_a_processor_that_can_scale_it() {
        let at = |khz, is_scalable| Provenance {
            tsc: Some(Tsc { khz, is_scalable }),
            ..xeon(85, "6.8")
        };
        let origin = at(2_500_000, false);
        assert!(at(3_000_000, false).objection_to(&origin).unwrap().contains("2500000 kHz"));
        assert_eq!(at(2_500_100, false).objection_to(&origin), None);
        assert_eq!(at(3_000_000, true).objection_to(&origin), None);
    }

    #[test]
    fn memory_restores_on_a_processor_that_can_do_all_that_its_own_could() {
        let old = host(true, "Intel", "sse2 avx2 md_clear");
        let new = host(true, "Intel", "sse2 avx2 avx512f");
        assert_eq!(new.objection_to(&old), None);
        assert!(old.objection_to(&new).unwrap().ends_with("lacks avx512f"));
        assert!(
            host(true, "AMD", "sse2 avx2").objection_to(&old).unwrap().ends_with("lacks Intel")
        );
        assert!(
            host(false, "Intel", "").objection_to(&old).unwrap().contains("needs qemu 7.2.0 (KVM)")
        );
        assert_eq!(host(false, "AMD", "").objection_to(&host(false, "Intel", "avx2")), None);
    }
}
