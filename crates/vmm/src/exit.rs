//! Why a VMM ended, from what it left behind.
//!
//! The host's evidence comes first. A guest writes what it likes on its console, but all that it can
//! get by that is the blame.

use std::path::Path;

use rustix::process::WaitIdStatus;

use crate::{cgroup, console};

/// How a VMM's process ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// Its guest's kernel panicked.
    Panic,
    /// Its guest halted, powered off or rebooted.
    Shutdown,
    /// The host's kernel killed it for lack of memory.
    OutOfMemory,
    /// It crashed, or something killed it. This holds what is known of that.
    Crash(String),
}

/// What only a process's parent learns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    Code(i32),
    Signal(i32),
}

impl Status {
    pub(crate) fn of(status: &WaitIdStatus) -> Option<Self> {
        status.exit_status().map(Self::Code).or(status.terminating_signal().map(Self::Signal))
    }
}

impl Exit {
    /// How the VMM in `dir` ended, while nobody was waiting for it.
    pub fn found_in(dir: &Path) -> Self {
        Self::of(dir, None)
    }

    pub(crate) fn of(dir: &Path, status: Option<Status>) -> Self {
        match cgroup::ran_out_of_memory(dir) {
            true => Self::OutOfMemory,
            false => Self::told_by(&console::last_output(dir), status),
        }
    }

    fn told_by(output: &str, status: Option<Status>) -> Self {
        let last = |count| output.lines().rev().take(count);
        let says = |count, words: &str| last(count).any(|line| line.contains(words));
        match status {
            _ if has_halted(output) => Self::Shutdown,
            Some(Status::Signal(signal)) => Self::Crash(format!("signal {signal} ended it")),
            Some(Status::Code(code @ 1..)) => Self::Crash(format!("it exited with {code}")),
            // QEMU exits with 0 then.
            _ if says(1, "terminating on signal") => Self::Crash("a signal ended it".into()),
            _ if says(usize::MAX, "Kernel panic") || says(4, "Kernel Offset:") => Self::Panic,
            Some(_) => Self::Shutdown,
            None if says(4, "] reboot: ") || says(4, "sysrq: Resetting") => Self::Shutdown,
            None => Self::Crash("it ended without a word".into()),
        }
    }
}

/// Whether a guest's last words are those of a kernel that stops and leaves its VMM running.
pub(crate) fn has_halted(output: &str) -> bool {
    let last = output.lines().last().unwrap_or_default();
    last.contains("] reboot: ") && (last.contains("System halted") || last.ends_with("Power down"))
}

#[cfg(test)]
mod tests {
    use super::Status::{Code, Signal};
    use super::*;

    const PANIC: &str = "[ 9.1] Kernel panic - not syncing: sysrq triggered crash\n[ 9.2] </TASK>";

    #[test]
    fn a_guests_words_count_only_if_its_vmm_did_not_crash() {
        assert_eq!(Exit::told_by(PANIC, Some(Code(0))), Exit::Panic);
        assert_eq!(Exit::told_by(PANIC, None), Exit::Panic);
        for status in [Signal(9), Code(1)] {
            assert!(matches!(Exit::told_by(PANIC, Some(status)), Exit::Crash(_)));
        }
    }

    #[test]
    fn silence_is_a_shutdown_only_with_a_clean_exit() {
        assert_eq!(Exit::told_by("", Some(Code(0))), Exit::Shutdown);
        assert_eq!(Exit::told_by("[ 3.0] reboot: Restarting system", None), Exit::Shutdown);
        assert!(matches!(Exit::told_by("", None), Exit::Crash(_)));
        let terminated = "qemu-system-x86_64: terminating on signal 15 from pid 7";
        assert!(matches!(Exit::told_by(terminated, Some(Code(0))), Exit::Crash(_)));
    }

    #[test]
    fn a_halted_guest_has_shut_down_however_its_vmm_is_ended() {
        assert_eq!(Exit::told_by("[ 3.0] reboot: System halted", Some(Signal(9))), Exit::Shutdown);
        assert!(!has_halted("[ 3.0] reboot: System halted\nand yet it runs"));
    }
}
