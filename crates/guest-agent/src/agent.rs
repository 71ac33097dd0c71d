//! All that the agent remembers between calls.

use std::io;
use std::sync::Arc;

use crate::control::Control;
use crate::files::{Commits, Watchers};
use crate::kernel::Kernel;
use crate::limits::Groups;
use crate::process::{Launcher, NullDevice, Table};
use crate::report::Reporter;

pub(crate) struct Agent {
    pub(crate) commits: Commits,
    pub(crate) control: Control,
    pub(crate) groups: Option<Arc<Groups>>,
    pub(crate) launcher: Launcher,
    pub(crate) null_device: NullDevice,
    pub(crate) processes: Table,
    pub(crate) reporter: Reporter,
    pub(crate) watchers: Watchers,
}

impl Agent {
    /// `kernel` is present when the machine is ours: that is, as PID 1.
    pub(crate) fn new(kernel: Option<Kernel>) -> io::Result<Self> {
        Ok(Self {
            groups: kernel.is_some().then(Groups::set_up).transpose()?,
            launcher: Launcher::new(kernel.is_some())?,
            reporter: Reporter::new(kernel.is_some())?,
            control: Control::new(kernel),
            commits: Commits::default(),
            null_device: NullDevice::open()?,
            processes: Table::default(),
            watchers: Watchers::default(),
        })
    }
}
