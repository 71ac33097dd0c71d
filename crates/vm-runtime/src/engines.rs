//! Chooses the engine that can restore a snapshot.

use std::sync::Arc;

use sandbox_model::with_causes;
use snapshot_repo::{Manifest, Provenance};
use vmm::Engine;

use crate::error::{Error, Result};

/// The node's engine, and the other versions of it that the node keeps for older snapshots.
pub struct Engines {
    main: Arc<dyn Engine>,
    others: Vec<Arc<dyn Engine>>,
    provenance: Provenance,
}

impl Engines {
    pub(crate) fn new(main: Arc<dyn Engine>, others: Vec<Arc<dyn Engine>>) -> Self {
        Self { provenance: Provenance::of_this_host(main.info().clone()), main, others }
    }

    /// The engine that boots this node's VMs.
    pub fn main(&self) -> &Arc<dyn Engine> {
        &self.main
    }

    /// Describes this host with its main engine.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    /// Describes this host with each of its other engines.
    pub fn other_provenances(&self) -> Vec<Provenance> {
        self.others.iter().map(|engine| self.provenance_with(engine.as_ref())).collect()
    }

    /// Returns the engine to start a snapshot with. Fails if none can restore its memory on this host.
    pub(crate) fn choose(&self, snapshot: &Manifest) -> Result<&Arc<dyn Engine>> {
        if !snapshot.has_memory() {
            return Ok(&self.main);
        }
        let mut all = [&self.main].into_iter().chain(&self.others);
        let engine =
            all.find(|it| it.info().restores(&snapshot.provenance.engine)).unwrap_or(&self.main);
        match self.provenance_with(engine.as_ref()).objection_to(&snapshot.provenance) {
            Some(objection) => Err(Error::Incompatible(objection)),
            None => Ok(engine),
        }
    }

    /// An engine may refuse a snapshot from another kind of host for a reason that [`choose`](Self::choose)
    /// did not foresee. This turns such a refusal into [`Error::Incompatible`], so that another node is tried.
    pub(crate) fn explain_refusal(
        &self,
        engine: &dyn Engine,
        snapshot: &Manifest,
        error: Error,
    ) -> Error {
        let origin = &snapshot.provenance;
        let is_refusal =
            matches!(error, Error::Engine(vmm::Error::Refused { .. } | vmm::Error::Exited { .. }));
        if !is_refusal || !snapshot.has_memory() || self.provenance_with(engine).is_like(origin) {
            return error;
        }
        Error::Incompatible(format!(
            "it was captured by {} on {} under Linux {}, and this node's engine refuses it ({})",
            origin.engine,
            origin.cpu,
            origin.host_kernel,
            with_causes(&error)
        ))
    }

    fn provenance_with(&self, engine: &dyn Engine) -> Provenance {
        let mut provenance = self.provenance.clone();
        provenance.engine = engine.info().clone();
        provenance
    }
}
