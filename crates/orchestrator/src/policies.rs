//! What the node does to sandboxes without being asked. Each policy is a task that watches sandboxes through their
//! handles, and asks their actors like any client.

pub(crate) mod earlier_requests;
pub(crate) mod fork_point;
pub(crate) mod idle;
pub(crate) mod network_notices;
pub(crate) mod polling;
pub(crate) mod pressure;
mod shortage;
pub(crate) mod watchdog;
