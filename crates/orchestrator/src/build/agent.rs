//! The calls with which the node itself runs commands in a guest. Each fails if the VM ends meanwhile.

use std::time::Duration;

use envd_client::{Client, Progress, Running};
use envd_proto::build::Task;
use envd_proto::control::Init;
use envd_proto::process::{Config, Exit};
use vmm::Process;

use super::journal::Transcript;
use crate::error::{Error, Result};
use crate::greet;
use crate::instance::Instance;
use crate::link::Link;
use crate::node::Node;

const BASH: &str = "/bin/bash";

/// The way to one guest's envd.
pub(super) struct Agent {
    link: Link,
    vmm: Process,
    control_key: String,
    access_token: String,
    /// How long any one call may take.
    limit: Duration,
}

impl Agent {
    pub(super) fn new(node: &Node, instance: &Instance, identity: &Init) -> Self {
        Self {
            link: instance.slot.link.clone(),
            vmm: instance.vm.process().clone(),
            control_key: instance.origin.guest.control_key.clone(),
            access_token: identity.access_token.clone(),
            limit: node.config.builds.timeout,
        }
    }

    pub(super) fn key(&self) -> &str {
        &self.control_key
    }

    pub(super) async fn connect(&self) -> Result<Client> {
        self.watch(greet::connect(&self.link)).await
    }

    /// Fails `work` if the VM ends meanwhile.
    pub(super) async fn watch<T>(
        &self,
        work: impl Future<Output = Result<T, impl Into<Error>>>,
    ) -> Result<T> {
        let work = async { work.await.map_err(Into::into) };
        self.vmm.watch("go on in the guest", self.limit, work).await
    }

    pub(super) async fn task(&self, task: Task) -> Result<bool> {
        self.watch(self.connect().await?.task(self.key(), &task)).await
    }

    /// Runs `script` as the SDKs would, or with `/bin/sh` in an image that has no bash.
    pub(super) async fn shell(&self, script: &str, is_login: bool) -> Result<Config> {
        let mut process = Config::shell(script);
        process.args.drain(..usize::from(!is_login));
        if !self.task(Task::Exists(BASH.into())).await? {
            process.cmd = "/bin/sh".into();
        }
        Ok(process)
    }

    pub(super) async fn start<'a>(
        &self,
        envd: &'a mut Client,
        process: Config,
    ) -> Result<(Running<'a>, u32)> {
        let mut running = self.watch(envd.start(&self.access_token, None, process)).await?;
        match self.watch(running.next()).await? {
            Progress::Start(pid) => Ok((running, pid)),
            _ => Err(envd_client::Error::NoExit.into()),
        }
    }

    pub(super) async fn follow(
        &self,
        running: &mut Running<'_>,
        transcript: &mut Transcript<'_>,
    ) -> Result<Exit> {
        loop {
            match self.watch(running.next()).await? {
                Progress::Stdout(bytes) => transcript.push(0, &bytes),
                Progress::Stderr(bytes) => transcript.push(1, &bytes),
                Progress::Exit(exit) => return Ok(exit),
                _ => {}
            }
        }
    }
}

/// `tail` is the end of its output.
pub(super) fn succeeded(exit: &Exit, tail: &str) -> Result<()> {
    let hint = if exit.status == "signal: killed" { ", perhaps for lack of memory" } else { "" };
    match exit.exit_code {
        0 => Ok(()),
        -1 => Err(Error::Invalid(format!("{:.40}{hint}{tail}", exit.status))),
        code => Err(Error::Invalid(format!("exit status {code}{tail}"))),
    }
}
