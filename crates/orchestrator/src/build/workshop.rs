//! A VM that a build works in. Dropping it ends the VM.
//!
//! None is booted but the first. Each is restored from a *blank*: a guest that was captured before it
//! mounted its disk, and so takes any disk of that size. All templates of one size share the blank's
//! memory as their bottom layer, so an image costs only what it adds to that.

use std::sync::Arc;
use std::time::Duration;

use envd_proto::build::Task;
use envd_proto::control::Init;
use envd_proto::process::Config;
use sandbox_net::Policy;
use snapshot_repo::{Guest, Manifest};

use super::agent::{Agent, succeeded};
use super::journal::Transcript;
use crate::error::{Error, Result};
use crate::instance::Instance;
use crate::lifecycle::Scope;
use crate::node::Node;
use crate::store::Snapshot;
use crate::{compact, prefetch, random};

/// How often a command is checked for having ended while its output is still open.
const CHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// The disk is not mounted, and there is no network.
    Blank,
    Working,
}

pub(super) struct Workshop {
    node: Arc<Node>,
    instance: Option<Instance>,
    pub(super) agent: Agent,
    identity: Init,
    /// The blank's memory, and the disk as it was last captured.
    head: Manifest,
    disk: Snapshot,
}

impl Workshop {
    /// Starts `origin`, a blank or what is to become one, on the disk of `disk`.
    pub(super) async fn open(
        node: &Arc<Node>,
        origin: &Snapshot,
        disk: &Snapshot,
        mode: Mode,
    ) -> Result<Self> {
        let mut identity =
            Init::new(random::id(), "build".into(), random::secret(), random::bytes::<64>().into());
        identity.blank = mode == Mode::Blank;
        let mut egress = Policy::default();
        egress.internet = mode == Mode::Working;
        let mut head = Manifest::clone(origin);
        (head.id, head.disk) = (disk.id, disk.disk.clone());

        // A start that is cut off would leave its VM behind. This way, that is dropped.
        let (turn, shared, origin, disk) =
            (node.next_turn().await, Arc::clone(node), origin.clone(), disk.clone());
        node.spawn(async move {
            let instance = Instance::start_on(
                &shared,
                turn,
                &origin,
                prefetch::disk_of(&disk),
                &identity,
                Some(&egress),
            )
            .await?;
            let agent = Agent::new(&shared, &instance, &identity);
            Ok(Self { node: shared, agent, instance: Some(instance), identity, head, disk })
        })
        .await
    }

    fn instance(&self) -> &Instance {
        self.instance.as_ref().expect("only a drop takes it")
    }

    /// Has what follows use the variables and the folder of `guest`, as `user` or else its own.
    pub(super) async fn act_as(&mut self, guest: &Guest, user: Option<&String>) -> Result<()> {
        self.identity.env_vars.clone_from(&guest.env_vars);
        self.identity.default_user = user.or(guest.user.as_ref()).cloned();
        self.identity.default_workdir.clone_from(&guest.workdir);
        self.identity.entropy = random::bytes::<64>().into();
        self.agent
            .watch(self.agent.connect().await?.init(self.agent.key(), &self.identity))
            .await
            .map(drop)
    }

    /// Runs a command to its end. As in a container, whatever it leaves running ends with it.
    pub(super) async fn run(&self, process: Config, mut transcript: Transcript<'_>) -> Result<()> {
        let mut envd = self.agent.connect().await?;
        let (mut running, pid) = self.agent.start(&mut envd, process).await?;
        let free_its_output = async {
            loop {
                tokio::time::sleep(CHECK_EVERY).await;
                if !self.agent.task(Task::Exists(format!("/proc/{pid}"))).await? {
                    self.agent.task(Task::KillAll).await?;
                }
            }
        };
        let exit = tokio::select! {
            exit = self.agent.follow(&mut running, &mut transcript) => exit?,
            failed = free_its_output => return failed,
        };
        let tail = transcript.finish();
        self.agent.task(Task::KillAll).await?;
        succeeded(&exit, &tail)
    }

    /// Puts the guest's variables into `text`. It runs nothing that `text` says.
    pub(super) async fn expand(&self, text: &str) -> Result<String> {
        let quoted = quoted(text);
        let (process, mut envd) = (
            self.agent.shell(&format!("printf %s \"{quoted}\""), false).await?,
            self.agent.connect().await?,
        );
        let output =
            self.agent.watch(self.agent.start(&mut envd, process).await?.0.output()).await?;
        let said = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        match output.exit_code {
            0 => Ok(said(&output.stdout)),
            _ => Err(Error::Invalid(format!(
                "its variables cannot be expanded: {:.500}",
                said(&output.stderr).trim()
            ))),
        }
    }

    /// Captures the disk, as that of `guest`, and goes on.
    pub(super) async fn seal(&mut self, guest: Guest) -> Result<Snapshot> {
        let node = Arc::clone(&self.node);
        if !self.identity.blank {
            compact::make_room(&node, &self.disk).await;
            self.instance().flush(&node, node.config.builds.timeout).await?;
        }
        let instance = self.instance.as_mut().expect("only a drop takes it");
        let frozen = instance.freeze(&node, Scope::Filesystem).await?;
        instance.vm.thaw().await?;
        let stored = instance.store(&node, frozen, &self.head, guest, Vec::new()).await?;
        let snapshot = stored.snapshot.clone();
        instance.settle(&node, stored).await;
        if !self.identity.blank {
            compact::look_ahead(&node, &snapshot);
        }
        (self.head.id, self.head.disk, self.disk) =
            (snapshot.id, snapshot.disk.clone(), snapshot.clone());
        Ok(snapshot)
    }

    /// Captures all of it, as `guest`.
    pub(super) async fn capture(mut self, mut guest: Guest) -> Result<Snapshot> {
        guest.control_key = self.agent.key().to_owned();
        let instance = self.instance.as_mut().expect("only a drop takes it");
        let mut frozen = instance.freeze(&self.node, Scope::Full).await?;
        frozen.flushed = true;
        Ok(instance.store(&self.node, frozen, &self.head, guest, Vec::new()).await?.snapshot)
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        if let Some(instance) = self.instance.take() {
            let (node, disk) = (Arc::clone(&self.node), self.disk.clone());
            self.node.tasks.spawn(async move {
                instance.end(&node).await;
                drop(disk);
            });
        }
    }
}

/// `text` for the inside of a shell's double quotes, where only `$NAME` and `${…}` are left to expand.
fn quoted(text: &str) -> String {
    let mut quoted = String::new();
    for (at, c) in text.char_indices() {
        let starts_name = |next: char| next.is_ascii_alphabetic() || matches!(next, '_' | '{');
        let is_variable =
            c == '$' && text[at + 1..].starts_with(starts_name) && !text[..at].ends_with('$');
        if matches!(c, '\\' | '"' | '`' | '$') && !is_variable {
            quoted.push('\\');
        }
        quoted.push(c);
    }
    quoted
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_variables_are_left_to_the_shell() {
        assert_eq!(super::quoted("$A/${B:-c}"), "$A/${B:-c}");
        assert_eq!(super::quoted("pa$$word $1 $(x) `y`"), r"pa\$\$word \$1 \$(x) \`y\`");
    }
}
