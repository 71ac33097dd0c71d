//! The life of envd as PID 1: it boots the machine, and then serves.

use std::convert::Infallible;
use std::error::Error;
use std::io::{self, Write};

use rustix::process;
use rustix::system::{RebootCommand, reboot};

use crate::error::{Context, StartError};
use crate::kernel::Kernel;
use crate::{boot, server};

/// Boots the machine and serves for ever. Call it on the main thread of PID 1, in the initramfs.
///
/// If booting fails, it prints the cause on the console and resets the machine, which ends the VMM.
///
/// # Panics
///
/// If this process is not PID 1.
pub fn run_as_init() -> ! {
    assert!(process::getpid().is_init(), "only PID 1 may boot the machine");
    let Err(error) = boot_and_serve();
    let cause = error.source().map(ToString::to_string).unwrap_or_default();
    let _ = writeln!(io::stderr(), "envd: boot failed: {error}: {cause}");
    // Wait for the message to leave the serial port, or the reset would cut it off.
    let _ = rustix::termios::tcdrain(io::stderr());
    let _ = reboot(RebootCommand::Restart);
    std::process::exit(1)
}

fn boot_and_serve() -> Result<Infallible, StartError> {
    let listeners = boot::prepare()?;
    let kernel = Kernel::open().step("open /dev/urandom")?;
    server::run(listeners, Some(kernel))
}
