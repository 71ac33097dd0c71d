//! Chooses how this host exports disks to VMs, through ublk or FUSE, and gives the reason for the choice.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use api_types::Choice;
use blockdev::Kind;

use crate::settings::ExportSetting;

/// How long the ublk trial may take. It takes milliseconds, unless it hangs in the kernel.
const TRIAL_LIMIT: Duration = Duration::from_secs(20);

pub(crate) fn choose(setting: ExportSetting) -> Result<Choice> {
    blockdev_fuse::check().context("cannot open /dev/fuse, which guest memory needs")?;
    let (kind, reason) = match setting {
        ExportSetting::Fuse => (Kind::Fuse, "it was asked for".to_owned()),
        _ => match try_ublk() {
            Ok(()) => (Kind::Ublk, "a trial device works".into()),
            Err(why) if setting == ExportSetting::Auto => (Kind::Fuse, format!("{why:#}")),
            Err(why) => return Err(why.context("ublk cannot be used here")),
        },
    };
    Ok(Choice::new(kind.to_string(), reason))
}

impl ExportSetting {
    /// Returns the setting to pass to the storage process. If FUSE was chosen, the setting is `Fuse`, so that
    /// the storage process does not try ublk on a host where the trial has failed.
    pub(crate) fn resolved_as(self, choice: &Choice) -> Self {
        if choice.name == Kind::Fuse.to_string() { Self::Fuse } else { self }
    }
}

/// Checks that a ublk device can be added. The trial runs in a child process, because a call that hangs in
/// the kernel cannot be cancelled.
fn try_ublk() -> Result<()> {
    blockdev_ublk::exporter(0)?;
    // The child's errors go to a file and not a pipe, because a child that cannot be killed would keep the pipe open.
    let mut errors = tempfile::tempfile()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg("try-ublk").stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?);
    let mut trial = command.spawn().context("cannot start a trial of ublk")?;
    let start = Instant::now();
    while start.elapsed() < TRIAL_LIMIT {
        if let Some(status) = trial.try_wait()? {
            let mut said = String::new();
            errors.rewind().and_then(|()| errors.read_to_string(&mut said))?;
            let cause = said.trim().trim_start_matches("error: ");
            ensure!(status.success(), "a trial ublk device failed: {cause}");
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    trial.kill()?;
    std::thread::spawn(move || trial.wait());
    bail!(
        "adding a ublk device did not return in {TRIAL_LIMIT:?}, a known fault of Linux 6.18.4 and 6.18.5"
    )
}
