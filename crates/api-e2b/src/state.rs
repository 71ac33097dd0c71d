//! The state that all handlers share.

use std::sync::Arc;

use axum::extract::State;
use orchestrator::Orchestrator;

use crate::observe::Metrics;
use crate::options::Options;

pub(crate) struct Api {
    pub(crate) node: Orchestrator,
    pub(crate) options: Arc<Options>,
    pub(crate) metrics: Arc<Metrics>,
}

pub(crate) type ApiState = State<Arc<Api>>;
