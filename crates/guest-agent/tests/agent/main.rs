//! The real agent on loopback, running commands as the current account.

mod control;
mod files;
mod harness;
mod process;
mod report;
mod watch;
