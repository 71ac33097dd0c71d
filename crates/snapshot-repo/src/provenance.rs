//! Where a snapshot was captured, and where its memory can be restored.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use vmm::EngineInfo;

/// The flags in `/proc/cpuinfo` that start like this name instructions and registers, which a running
/// guest has chosen its code by. The others are the host's own affair, and vary with its kernel.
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
    /// Under KVM, those features of that processor which a guest may have come to rely on.
    #[serde(default)]
    pub cpu_features: BTreeSet<String>,
    /// The host's kernel release.
    pub host_kernel: String,
}

impl Provenance {
    /// This host, running `engine`.
    pub fn of_this_host(engine: EngineInfo) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        Self::from_cpuinfo(
            engine,
            &read("/proc/cpuinfo"),
            read("/proc/sys/kernel/osrelease").trim(),
        )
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
        // An emulator is the same processor on every host.
        let cpu_features =
            flags.chain([field("vendor_id")]).filter(|_| engine.kvm).map(String::from).collect();
        Self {
            engine,
            cpu: field("model name").to_owned(),
            cpu_features,
            host_kernel: host_kernel.to_owned(),
        }
    }

    /// Why this host cannot restore memory that was captured on `origin`, if it cannot.
    pub fn objection_to(&self, origin: &Self) -> Option<String> {
        if !self.engine.restores(&origin.engine) {
            return Some(format!("it needs {}, and this node runs {}", origin.engine, self.engine));
        }
        let lacking: Vec<_> = origin.cpu_features.difference(&self.cpu_features).cloned().collect();
        (!lacking.is_empty()).then(|| {
            format!(
                "it was captured on {}, and this node's {} lacks {}",
                origin.cpu,
                self.cpu,
                lacking.join(", ")
            )
        })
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

    #[test]
    fn memory_restores_on_a_processor_that_can_do_all_that_its_own_could() {
        let (old, new) =
            (host(true, "Intel", "sse2 avx2 md_clear"), host(true, "Intel", "sse2 avx2 avx512f"));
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
