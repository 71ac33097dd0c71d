//! Works out why a VM ended, from its exit status, cgroup, log and console.
//!
//! A guest can write anything on its console. So the console can only put the blame on the guest, as a panic
//! or a shutdown. A crash of the VMM or a lack of memory is reported only on evidence from the host.

use std::path::Path;

use rustix::process::WaitIdStatus;

use crate::{cgroup, console};

/// What QEMU and Firecracker log before an orderly exit. The log is needed because the exit status of an
/// adopted VMM, which is not our child, is not available.
const CLEAN_EXIT_MESSAGES: [&str; 2] = ["(shutdown)", "exiting successfully"];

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
    /// The VMM crashed, or something killed it. The text says what is known about the cause.
    Crash(String),
}

/// A process's exit status, which only its parent can learn.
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
    /// Works out how the VMM in `dir` ended when its exit status is unknown, because nobody was waiting for
    /// it.
    pub fn found_in(dir: &Path) -> Self {
        Self::of(dir, None)
    }

    pub(crate) fn of(dir: &Path, status: Option<Status>) -> Self {
        let [console, log] =
            [console::FILE, console::VMM_LOG].map(|it| console::tail(&dir.join(it)));
        if cgroup::ran_out_of_memory(dir) {
            Self::OutOfMemory
        } else {
            Self::classify(&console, &log, status)
        }
    }

    fn classify(console: &str, log: &str, status: Option<Status>) -> Self {
        let last_lines = |count| console.lines().rev().take(count);
        match status {
            _ if has_halted(console) => Self::Shutdown,
            Some(Status::Signal(signal)) => Self::Crash(format!("signal {signal} ended it")),
            Some(Status::Code(code @ 1..)) => Self::Crash(format!("it exited with {code}")),
            // QEMU exits with status 0 when it handles a terminating signal, so only its log shows that.
            _ if log.contains("terminating on signal") => Self::Crash("a signal ended it".into()),
            None if !CLEAN_EXIT_MESSAGES.iter().any(|words| log.contains(words)) => {
                Self::Crash("it ended without a word".into())
            }
            _ if console.contains("Kernel panic") => Self::Panic,
            _ if last_lines(4).any(|line| line.contains("Kernel Offset:")) => Self::Panic,
            _ => Self::Shutdown,
        }
    }
}

/// Whether the console's last line shows a kernel that has halted or powered down, which may leave its VMM
/// running.
pub(crate) fn has_halted(output: &str) -> bool {
    let last = output.lines().last().unwrap_or_default();
    last.contains("] reboot: ") && (last.contains("System halted") || last.ends_with("Power down"))
}

#[cfg(test)]
mod tests {
    use super::Status::{Code, Signal};
    use super::*;

    const PANIC: &str = "[ 9.1] Kernel panic - not syncing: sysrq triggered crash\n[ 9.2] </TASK>";

    const CLEAN_EXIT: &str = "runstate_set current_run_state 9 (running) new_state 11 (shutdown)";
    const TERMINATED: &str = "qemu-system-x86_64: terminating on signal 15 from pid 7";

    #[test]
    fn a_guests_words_count_only_if_its_vmm_did_not_crash() {
        assert_eq!(Exit::classify(PANIC, "", Some(Code(0))), Exit::Panic);
        assert_eq!(Exit::classify(PANIC, CLEAN_EXIT, None), Exit::Panic);
        for (log, status) in
            [("", Some(Signal(9))), ("", Some(Code(1))), ("", None), (TERMINATED, Some(Code(0)))]
        {
            assert!(matches!(Exit::classify(PANIC, log, status), Exit::Crash(_)));
        }
    }

    #[test]
    fn a_guest_cannot_pass_off_its_shutdown_as_a_crash() {
        for console in ["", TERMINATED] {
            assert_eq!(Exit::classify(console, "", Some(Code(0))), Exit::Shutdown);
            assert_eq!(Exit::classify(console, CLEAN_EXIT, None), Exit::Shutdown);
        }
    }

    #[test]
    fn a_halted_guest_has_shut_down_however_its_vmm_is_ended() {
        assert_eq!(
            Exit::classify("[ 3.0] reboot: System halted", "", Some(Signal(9))),
            Exit::Shutdown
        );
        assert!(!has_halted("[ 3.0] reboot: System halted\nand yet it runs"));
    }
}
