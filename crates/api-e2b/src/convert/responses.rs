//! Converts the node's sandboxes and snapshots into response bodies.

use api_types::{Choice, EndedSandbox, Node, PauseMode, PausedBy, SandboxDetail, Snapshot};
use orchestrator::{AutoPause, Ended, OnTimeout, Sandbox, Scope, Stage, State, Tag};

use super::{network, volumes};
use crate::error::{blame, end_reason};
use crate::state::Api;

impl Api {
    pub(crate) fn summary(&self, sandbox: &Sandbox) -> api_types::Sandbox {
        let mut body = api_types::Sandbox::default();
        body.sandbox_id = sandbox.id.to_string();
        body.template_id = sandbox.template.template().to_owned();
        body.alias.clone_from(&body.template_id);
        body.client_id = self.node.id().to_owned();
        body.envd_version.clone_from(&sandbox.envd_version);
        body.domain.clone_from(&self.options.domain);
        body.envd_access_token = Some(sandbox.access_token.clone());
        body.traffic_access_token =
            (!sandbox.ingress.public).then(|| sandbox.traffic_token.clone());
        body.cpu_count = sandbox.machine.cpus;
        body.memory_mb = sandbox.machine.memory_mib;
        body
    }

    pub(crate) fn detail(&self, sandbox: Sandbox) -> SandboxDetail {
        let mut body = SandboxDetail::default();
        body.sandbox = self.summary(&sandbox);
        body.state = state(sandbox.lifecycle.apparent_state());
        body.started_at = sandbox.created_at;
        body.end_at = sandbox.lifecycle.deadline;
        body.lifecycle.on_timeout = match sandbox.lifecycle.on_timeout {
            OnTimeout::Kill => api_types::OnTimeout::Kill,
            _ => api_types::OnTimeout::Pause,
        };
        body.lifecycle.auto_resume = sandbox.lifecycle.auto_resume.is_some();
        body.paused_retention_seconds = sandbox.lifecycle.retention.map(|time| time.as_secs());
        body.idle_timeout = sandbox.lifecycle.idle_timeout.map(|time| time.as_secs());
        body.expires_at = sandbox.lifecycle.expires_at();
        let saved = if sandbox.lifecycle.saved == Scope::Full {
            PauseMode::Full
        } else {
            PauseMode::Filesystem
        };
        body.snapshot_stage = match sandbox.stage {
            Stage::Committed => api_types::Stage::Committed,
            Stage::Durable => api_types::Stage::Durable,
            _ => api_types::Stage::Captured,
        };
        body.pause_mode = (sandbox.lifecycle.apparent_state() == State::Paused).then_some(saved);
        body.paused_by = sandbox.lifecycle.auto_paused.map(|cause| match cause {
            AutoPause::MemoryPressure => PausedBy::MemoryPressure,
            AutoPause::Idle => PausedBy::Idle,
            _ => PausedBy::Unknown,
        });
        body.parent_id = sandbox.parent.clone().map(String::from);
        body.restores = sandbox.restores;
        body.sound = sandbox.incidents.is_empty();
        body.incidents = incidents(&sandbox);
        body.envd_unresponsive_at_pause = sandbox.unresponsive_at_pause.then_some(true);
        let largest = self.node.largest();
        let own = sandbox.machine;
        body.max_cpu_count = Some(largest.cpus.max(own.cpus));
        body.max_memory_mb = Some(largest.memory_mib.max(own.memory_mib));
        body.allow_internet_access = Some(sandbox.egress.internet);
        body.network = network::describe(&sandbox);
        body.volume_mounts = volumes::mounts(&sandbox);
        body.disk_size_mb = sandbox.disk_size >> 20;
        body.metadata = sandbox.metadata;
        body
    }

    pub(crate) fn listed(&self, sandbox: Sandbox) -> SandboxDetail {
        let mut body = self.detail(sandbox);
        body.sandbox.envd_access_token = None;
        body.sandbox.traffic_access_token = None;
        body
    }

    pub(crate) fn describe_node(&self) -> Node {
        let engine = self.node.engine();
        let mut body = Node::default();
        body.node_id = self.node.id().to_owned();
        body.version = env!("CARGO_PKG_VERSION").to_owned();
        body.engine = Choice::new(&engine.name, &self.options.engine_reason);
        body.engine_version = engine.version.clone();
        body.kvm = engine.kvm;
        body.disk_export = self.options.disk_export.clone();
        body
    }
}

pub(crate) fn state(state: State) -> api_types::State {
    match state {
        State::Running => api_types::State::Running,
        _ => api_types::State::Paused,
    }
}

pub(crate) fn snapshot(tag: Tag) -> Snapshot {
    let mut body = Snapshot::default();
    body.snapshot_id = tag.name.to_string();
    body.names = vec![tag.name.to_string()];
    body.sandbox_id = tag.sandbox.unwrap_or_default();
    body.created_at = tag.created_at;
    body.stage = api_types::Stage::Committed;
    body
}

pub(crate) fn incidents(sandbox: &Sandbox) -> Vec<api_types::Incident> {
    let describe = |incident: &orchestrator::Incident| {
        let mut body = api_types::Incident::default();
        body.timestamp = incident.at;
        body.kind.clone_from(&incident.kind);
        body.message.clone_from(&incident.message);
        body
    };
    sandbox.incidents.iter().map(describe).collect()
}

pub(crate) fn ended(ended: Ended) -> EndedSandbox {
    let mut body = EndedSandbox::default();
    body.sound = ended.is_sound();
    let sandbox = ended.sandbox;
    body.volume_mounts = volumes::mounts(&sandbox);
    body.sandbox_id = sandbox.id.into();
    body.template_id = sandbox.template.to_string();
    body.parent_id = sandbox.parent.map(String::from);
    body.metadata = sandbox.metadata;
    body.started_at = sandbox.created_at;
    body.ended_at = ended.at;
    body.end_reason = end_reason(ended.reason);
    body.blame = blame(ended.reason);
    body.restores = sandbox.restores;
    body.restore_point = ended.restore_point;
    body.detail = ended.detail;
    body.has_final_disk = ended.has_final_disk;
    body
}
