//! What a request may ask for. Each refusal names the limit.

use std::collections::BTreeMap;

use vmm::Machine;

use crate::error::Invalid;

/// The guest's kernel and envd need about half of this memory.
const SMALLEST_MACHINE: Machine = Machine::new(1, 256);
/// The most vCPUs that Firecracker runs.
pub const MAX_CPUS: u32 = 32;

const MAX_METADATA_ENTRIES: usize = 256;
const MAX_METADATA_BYTES: usize = 64 << 10;
const MAX_VARIABLES: usize = 1024;
/// A quarter of what `execve` takes, which leaves the rest for each command's arguments.
const MAX_ENVIRONMENT_BYTES: usize = 512 << 10;
/// Linux's own limit on one variable.
const MAX_VARIABLE_BYTES: usize = 128 << 10;

/// Checks the parts of `wanted` that differ from `current`. A size that was allowed once stays allowed.
pub(crate) fn check_size(
    wanted: Machine,
    current: Machine,
    largest: Machine,
) -> Result<(), Invalid> {
    let check = |what, part: fn(Machine) -> u32| {
        let asked = part(wanted);
        let least = part(SMALLEST_MACHINE);
        let most = part(largest);
        if asked == part(current) || (least..=most).contains(&asked) {
            return Ok(());
        }
        Err(Invalid(format!(
            "the limit on a sandbox's {what} is from {least} to {most}, not {asked}"
        )))
    };
    check("CPUs", |machine| machine.cpus)?;
    check("memory in MiB", |machine| machine.memory_mib)
}

pub(crate) fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<(), Invalid> {
    at_most("entries of metadata", metadata.len(), MAX_METADATA_ENTRIES)?;
    at_most("bytes of metadata", bytes_in(metadata), MAX_METADATA_BYTES)
}

/// Refuses environment variables that `execve` cannot carry. They would make every command in the
/// sandbox fail.
pub fn check_variables(variables: &BTreeMap<String, String>) -> Result<(), Invalid> {
    for (name, value) in variables {
        let fault = if name.is_empty() || name.contains(['=', '\0']) {
            "its name is empty, or has `=` or NUL in it"
        } else if value.contains('\0') {
            "its value has NUL in it"
        } else if name.len() + value.len() + "=\0".len() > MAX_VARIABLE_BYTES {
            "it is longer than the 128 KiB that Linux allows"
        } else {
            continue;
        };
        let name: String = name.chars().take(100).collect();
        return Err(Invalid(format!("the variable {name:?} cannot be set: {fault}")));
    }
    at_most("variables", variables.len(), MAX_VARIABLES)?;
    at_most("bytes of variables", bytes_in(variables), MAX_ENVIRONMENT_BYTES)
}

/// The total length of the names and the values.
pub fn bytes_in(entries: &BTreeMap<String, String>) -> usize {
    entries.iter().map(|(name, value)| name.len() + value.len()).sum()
}

fn at_most(what: &str, count: usize, limit: usize) -> Result<(), Invalid> {
    if count > limit {
        return Err(Invalid(format!("{count} {what} are more than the limit of {limit}")));
    }
    Ok(())
}
