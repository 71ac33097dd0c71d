//! The commands that make, list, pause, resume and delete sandboxes and snapshots.

use std::process::ExitCode;

use aenv_client::{Client, Error, Filter};
use anyhow::{Context, Result, bail};
use api_types::{Connect, Fork, NewSandbox, NewSnapshot, Pause, SetTimeout, State};

use crate::args::{List, OnTimeout, Size, Start, Timeout};
use crate::cleanup::wanted_labels;
use crate::failure::{FailureCount, require_running};
use crate::output::Format;
use crate::tables;

pub(crate) struct Lifecycle {
    pub(crate) client: Client,
    pub(crate) output: Format,
}

impl Lifecycle {
    pub(crate) async fn start(&self, args: Start) -> Result<ExitCode> {
        let mut request = NewSandbox::default();
        request.template_id = args.template;
        request.timeout = args.timeout.seconds;
        request.cpu_count = args.size.cpus;
        request.memory_mb = args.size.memory_mib;
        request.memory = args.reboot.then_some(false);
        request.auto_pause = args.on_timeout.map(|action| action == OnTimeout::Pause);
        request.idle_timeout = args.idle_timeout;
        request.volume_mounts = Some(args.volumes);
        request.env_vars = Some(args.env.into_iter().collect());
        request.metadata = Some(args.metadata.into_iter().collect());
        self.output.print(&self.client.create(&request).await?, |it| [it.sandbox_id.clone()])
    }

    pub(crate) async fn list(&self, args: List) -> Result<ExitCode> {
        let mut filter = Filter::default();
        filter.state = args.state;
        filter.metadata = wanted_labels(args.metadata)?;
        filter.template = args.template;
        self.output.print(&self.client.list(&filter).await?, |list| tables::sandboxes(list))
    }

    pub(crate) async fn list_snapshots(&self) -> Result<ExitCode> {
        self.output.print(&self.client.snapshots().await?, |list| tables::snapshots(list))
    }

    pub(crate) async fn fork(&self, id: &str, count: u32, timeout: Timeout) -> Result<ExitCode> {
        let parent = self.client.find(id).await?;
        let mut request = Fork::default();
        request.count = Some(count);
        request.timeout = timeout.seconds;
        let outcomes = self.client.fork(&parent.sandbox.sandbox_id, &request).await?;

        let mut failures = FailureCount::default();
        let children = outcomes.into_iter().zip(1..).filter_map(|(child, number)| {
            failures
                .check(child.with_context(|| format!("child {number} of {count} did not start")))
        });
        let children: Vec<_> = children.collect();
        self.output.print(&children, |all| all.iter().map(|child| child.sandbox_id.clone()))?;
        Ok(failures.status())
    }

    pub(crate) async fn snapshot(
        &self,
        id: &str,
        name: Option<String>,
        filesystem_only: bool,
    ) -> Result<ExitCode> {
        let source = self.client.find(id).await?;
        let mut request = NewSnapshot::default();
        request.name = name;
        request.memory = filesystem_only.then_some(false);
        let snapshot = self.client.snapshot(&source.sandbox.sandbox_id, &request).await?;
        self.output.print(&snapshot, |it| [it.snapshot_id.clone()])
    }

    pub(crate) async fn set_timeout(&self, id: &str, seconds: u32) -> Result<ExitCode> {
        let target = self.client.find(id).await?;
        require_running(&target)?;
        let mut request = SetTimeout::default();
        request.timeout = seconds;
        self.client.set_timeout(&target.sandbox.sandbox_id, &request).await?;
        self.output.print(&[target.sandbox.sandbox_id], |_| [])
    }

    pub(crate) async fn pause(&self, ids: &[String], filesystem_only: bool) -> Result<ExitCode> {
        let mut request = Pause::default();
        request.memory = filesystem_only.then_some(false);
        let pause = async |id: &str| match self.client.pause(id, &request).await {
            // 409 means that the sandbox is already paused.
            Err(Error::Api { status: 409, .. }) => Ok(()),
            outcome => Ok(outcome?),
        };
        self.for_sandboxes("pause", ids, pause).await
    }

    pub(crate) async fn resume(
        &self,
        ids: &[String],
        timeout: Timeout,
        reboot: bool,
        size: Size,
    ) -> Result<ExitCode> {
        let mut request = Connect::default();
        request.timeout = timeout.seconds;
        request.memory = reboot.then_some(false);
        request.cpu_count = size.cpus;
        request.memory_mb = size.memory_mib;
        let resume = async |id: &str| {
            let boots = reboot || size.cpus.is_some() || size.memory_mib.is_some();
            if boots && self.client.get(id).await?.state == State::Running {
                bail!("it is running: pause it first, since only a resume can boot it");
            }
            Ok(self.client.connect(id, &request).await.map(drop)?)
        };
        self.for_sandboxes("resume", ids, resume).await
    }

    pub(crate) async fn delete(&self, ids: &[String]) -> Result<ExitCode> {
        self.for_sandboxes("delete", ids, async |id| Ok(self.client.delete(id).await?)).await
    }

    pub(crate) async fn delete_and_discard_writes(&self, ids: &[String]) -> Result<ExitCode> {
        let delete = async |id: &str| Ok(self.client.delete_and_discard_writes(id).await?);
        self.for_sandboxes("delete", ids, delete).await
    }

    pub(crate) async fn delete_snapshots(&self, names: &[String]) -> Result<ExitCode> {
        let delete = async |name: &str| Ok(self.client.delete_snapshot(name).await?);
        self.for_each("delete", names, FailureCount::default(), delete).await
    }

    /// Runs `act` on the sandbox that each id prefix names, continuing after failures. All the prefixes are
    /// resolved first, because deleting one sandbox could change what a later prefix matches.
    async fn for_sandboxes(
        &self,
        verb: &str,
        prefixes: &[String],
        act: impl AsyncFn(&str) -> Result<()>,
    ) -> Result<ExitCode> {
        let mut failures = FailureCount::default();
        let mut ids = Vec::new();
        for prefix in prefixes {
            let found = match self.client.find(prefix).await {
                // Stop here, because the remaining lookups would all fail in the same way.
                Err(error @ (Error::Unreachable { .. } | Error::Unauthorized(_))) => Err(error)?,
                found => found.map(|found| found.sandbox.sandbox_id),
            };
            ids.extend(failures.check(found.map_err(Into::into)).filter(|id| !ids.contains(id)));
        }
        self.for_each(verb, &ids, failures, act).await
    }

    /// Runs `act` on each target, continuing after failures. With JSON output, it prints the targets that
    /// succeeded.
    async fn for_each(
        &self,
        verb: &str,
        targets: &[String],
        mut failures: FailureCount,
        act: impl AsyncFn(&str) -> Result<()>,
    ) -> Result<ExitCode> {
        let mut done = Vec::new();
        for target in targets {
            let outcome = act(target).await.with_context(|| format!("cannot {verb} {target:?}"));
            done.extend(failures.check(outcome).map(|()| target));
        }
        self.output.print(&done, |_| [])?;
        Ok(failures.status())
    }
}
