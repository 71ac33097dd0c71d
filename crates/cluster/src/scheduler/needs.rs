//! What each template asks of a node. A scheduler has no way to the repository, so it asks any node.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use orchestrator::Need;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};
use vmm::Machine;

use crate::calls::{Calls, QUICK};
use crate::protocol::{Describe, Wanted};

/// A name that has moved meanwhile costs only a poorer choice.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// What a template that cannot be looked up is taken for.
const USUAL: Machine = Machine::new(1, 512);

#[derive(Default)]
pub(super) struct Needs(Mutex<Option<Known>>);

/// They are all forgotten at once.
struct Known {
    since: Instant,
    by_name: HashMap<String, Arc<OnceCell<Need>>>,
}

impl Needs {
    pub(super) async fn of(&self, calls: &Calls, wanted: Wanted) -> Need {
        let (name, cpus, memory_mib, reboot) = match wanted {
            Wanted::Known(need) => return need,
            Wanted::Template { name, cpus, memory_mib, reboot } => (name, cpus, memory_mib, reboot),
        };
        let cell = self.cell(&name);
        // Whoever asks waits no longer than this for a whole answer.
        let found = timeout(QUICK / 2, cell.get_or_try_init(|| look_up(calls, name))).await;
        let mut need = found.ok().and_then(Result::ok).cloned().unwrap_or_default();
        let had = need.machine.unwrap_or(USUAL);
        let machine = Machine::new(cpus.unwrap_or(had.cpus), memory_mib.unwrap_or(had.memory_mib));
        // A boot needs no particular engine.
        need.provenance.take_if(|_| reboot || machine != had);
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

async fn look_up(calls: &Calls, template: String) -> Result<Need, ()> {
    let node = calls.directory.members().any_node().ok_or(())?;
    calls.ask(&node, &Describe { template }).await.map_err(drop)
}
