//! A cache of what a sandbox of each template needs from a node. A scheduler has no access to the repository,
//! so it asks any node to look the template up.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use orchestrator::Need;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};
use vmm::Machine;

use crate::client::{ClusterClient, QUICK_CALL_TIMEOUT};
use crate::protocol::{Describe, Wanted};

/// How long a template's needs are cached. If the template's name moves to another build meanwhile, the only cost
/// is a poorer placement.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// The size that is assumed for a template that cannot be looked up.
const DEFAULT_MACHINE: Machine = Machine::new(1, 512);

#[derive(Default)]
pub(super) struct Needs(Mutex<Option<Known>>);

/// The cached needs, by template name. They all expire together.
struct Known {
    since: Instant,
    by_name: HashMap<String, Arc<OnceCell<Need>>>,
}

impl Needs {
    pub(super) async fn of(&self, client: &ClusterClient, wanted: Wanted) -> Need {
        let (name, cpus, memory_mib, reboot) = match wanted {
            Wanted::Known(need) => return need,
            Wanted::Template { name, cpus, memory_mib, reboot } => (name, cpus, memory_mib, reboot),
        };
        let cell = self.cell(&name);
        // Use only half of the caller's timeout for the look-up, so that the caller still gets a placement in
        // time.
        let found =
            timeout(QUICK_CALL_TIMEOUT / 2, cell.get_or_try_init(|| look_up(client, name))).await;
        let mut need = found.ok().and_then(Result::ok).cloned().unwrap_or_default();
        let had = need.machine.unwrap_or(DEFAULT_MACHINE);
        let machine = Machine::new(cpus.unwrap_or(had.cpus), memory_mib.unwrap_or(had.memory_mib));
        // A reboot or a change of size boots the guest instead of restoring its memory, so any engine will do.
        if reboot || machine != had {
            need.provenance = None;
        }
        need.machine = Some(machine);
        need
    }

    fn cell(&self, name: &str) -> Arc<OnceCell<Need>> {
        let mut known = self.0.lock().expect("not poisoned");
        known.take_if(|it| it.since.elapsed() > KEPT_FOR);
        let known =
            known.get_or_insert_with(|| Known { since: Instant::now(), by_name: HashMap::new() });
        Arc::clone(known.by_name.entry(name.to_owned()).or_default())
    }
}

async fn look_up(client: &ClusterClient, template: String) -> Result<Need, ()> {
    let node = client.directory.members().any_node().ok_or(())?;
    client.ask(&node, &Describe { template }).await.map_err(drop)
}
