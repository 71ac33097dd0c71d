//! What a request may ask for. Each refusal names the limit.

use std::collections::BTreeMap;

use vmm::Machine;

use crate::error::{Error, Result};

/// The guest's kernel and envd need about half of this.
const SMALLEST: Machine = Machine::new(1, 256);
/// Firecracker runs no more.
const MAX_CPUS: u32 = 32;

const MAX_LABELS: usize = 256;
const MAX_METADATA: usize = 64 << 10;
const MAX_VARIABLES: usize = 1024;
/// A quarter of what `execve` takes, which leaves the rest to each command's own arguments.
const MAX_ENVIRONMENT: usize = 512 << 10;
/// Linux's own limit on one.
const MAX_VARIABLE: usize = 128 << 10;

pub(crate) fn host_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) fn host_size() -> Machine {
    let (cpus, host) = (host_cpus(), rustix::system::sysinfo());
    let memory_mib = host.totalram.saturating_mul(host.mem_unit.into()) >> 20;
    Machine::new(
        u32::try_from(cpus).map_or(MAX_CPUS, |cpus| cpus.min(MAX_CPUS)),
        memory_mib.try_into().unwrap_or(u32::MAX),
    )
}

/// Checks whichever part of `wanted` differs from `had`, which was allowed once.
pub(crate) fn check_size(wanted: Machine, had: Machine, largest: Machine) -> Result<()> {
    let check = |what, part: fn(Machine) -> u32| {
        let (asked, least, most) = (part(wanted), part(SMALLEST), part(largest));
        match asked == part(had) || (least..=most).contains(&asked) {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "the limit on a sandbox's {what} is from {least} to {most}, not {asked}"
            ))),
        }
    };
    check("CPUs", |machine| machine.cpus)?;
    check("memory in MiB", |machine| machine.memory_mib)
}

pub(crate) fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    at_most("entries of metadata", metadata.len(), MAX_LABELS)?;
    at_most("bytes of metadata", bytes_in(metadata), MAX_METADATA)
}

/// A variable that `execve` cannot carry would make every command in the sandbox fail.
pub(crate) fn check_variables(variables: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in variables {
        let fault = if name.is_empty() || name.contains(['=', '\0']) {
            "its name is empty, or has `=` or NUL in it"
        } else if value.contains('\0') {
            "its value has NUL in it"
        } else if name.len() + value.len() + "=\0".len() > MAX_VARIABLE {
            "it is longer than the 128 KiB that Linux allows"
        } else {
            continue;
        };
        let name: String = name.chars().take(100).collect();
        return Err(Error::Invalid(format!("the variable {name:?} cannot be set: {fault}")));
    }
    at_most("variables", variables.len(), MAX_VARIABLES)?;
    at_most("bytes of variables", bytes_in(variables), MAX_ENVIRONMENT)
}

fn bytes_in(entries: &BTreeMap<String, String>) -> usize {
    entries.iter().map(|(name, value)| name.len() + value.len()).sum()
}

fn at_most(what: &str, count: usize, limit: usize) -> Result<()> {
    match count <= limit {
        true => Ok(()),
        false => Err(Error::Invalid(format!("{count} {what} are more than the limit of {limit}"))),
    }
}
