//! The history of what a guest has used.

use envd_proto::report::Report;
use jiff::Timestamp;

const MAX_SAMPLES: usize = 360;

/// What a guest said that it used, at one moment. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// When the guest was asked.
    pub at: Timestamp,
    /// The number of its vCPUs.
    pub cpus: u32,
    /// The share of all its vCPUs that was busy since the sample before, from 0 to 100.
    pub cpu_percent: f32,
    /// The memory that its kernel manages.
    pub memory_total: u64,
    /// The memory that cannot be reclaimed.
    pub memory_used: u64,
    /// The memory that caches files.
    pub memory_cached: u64,
    /// The size of its root filesystem.
    pub disk_total: u64,
    /// The used part of its root filesystem.
    pub disk_used: u64,
}

impl Sample {
    pub(super) fn of(Report { usage, .. }: &Report, cpus: u32) -> Self {
        // Clients read these as signed numbers, and a guest may report anything.
        let bytes = |count: u64| count.min(i64::MAX.cast_unsigned());
        Self {
            at: Timestamp::now(),
            cpus,
            cpu_percent: usage.cpu_percent.clamp(0.0, 100.0),
            memory_total: bytes(usage.memory_total),
            memory_used: bytes(usage.memory_used),
            memory_cached: bytes(usage.memory_cached),
            disk_total: bytes(usage.disk_total),
            disk_used: bytes(usage.disk_used),
        }
    }
}

/// Appends a sample. If there are too many, this drops the one whose removal leaves the smallest gap. The first and the
/// latest always stay, so the series spans the whole time in which samples were taken.
pub(super) fn add_sample(samples: &mut Vec<Sample>, sample: Sample) {
    samples.push(sample);
    let gap_without = |index: &usize| samples[index + 1].at.duration_since(samples[index - 1].at);
    if samples.len() > MAX_SAMPLES
        && let Some(most_crowded) = (1..samples.len() - 1).min_by_key(gap_without)
    {
        samples.remove(most_crowded);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_is_thinned_evenly_and_keeps_both_ends() {
        let mut samples = Vec::new();
        for second in 0..=36_000 {
            let at = Timestamp::from_second(second).unwrap();
            add_sample(&mut samples, Sample { at, ..Sample::of(&Report::default(), 1) });
        }
        let times: Vec<_> = samples.iter().map(|sample| sample.at.as_second()).collect();
        assert_eq!((times.len(), times[0], times[MAX_SAMPLES - 1]), (MAX_SAMPLES, 0, 36_000));
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 200), "{times:?}");
    }
}
