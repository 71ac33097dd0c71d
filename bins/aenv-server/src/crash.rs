//! Crashes on demand, for the tests of recovery.
//!
//! `AENV_CRASH_FILE` names a file that holds the name of a step of a sandbox operation and a count, such as
//! `record 2`. Each time that step finishes, the count goes down by one. When the count reaches zero, the
//! server removes the file and kills itself with SIGKILL.

use std::sync::Mutex;
use std::{env, fs};

use rustix::process::{Signal, getpid, kill_process};

const VARIABLE: &str = "AENV_CRASH_FILE";

pub(crate) fn hook() -> Option<fn(&str)> {
    env::var_os(VARIABLE).map(|_| count_down as _)
}

fn count_down(step: &str) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let (_held, Some(path)) = (ONE_AT_A_TIME.lock(), env::var_os(VARIABLE)) else { return };
    let text = fs::read_to_string(&path).unwrap_or_default();
    let count = text.split_once(' ').filter(|(name, _)| *name == step);
    match count.and_then(|(_, count)| count.trim().parse::<u32>().ok()) {
        Some(left @ 2..) => _ = fs::write(path, format!("{step} {}", left - 1)),
        Some(_) => _ = (fs::remove_file(path), kill_process(getpid(), Signal::KILL)),
        None => {}
    }
}
