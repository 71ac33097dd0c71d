//! The data and rules of AgentENV's sandboxes. Nothing here does I/O, so all of it is tested without a VM.
//!
//! - [`Sandbox`] is what clients see, and [`Record`] is what a node stores.
//! - [`Lifecycle::after`] says which state follows an [`Event`].
//! - [`Ending`] is what is kept of a sandbox that has ended, and [`LogEntry`] is one line of its log.
//! - [`ErrorKind`] classifies the errors of every crate above this one.
//!
//! Other programs use these types through the crate `orchestrator`.

mod ending;
mod error;
mod id;
mod incident;
mod lifecycle;
pub mod limits;
mod log;
mod options;
pub mod random;
mod reason;
mod record;
mod sandbox;
mod scope;
mod volume;

pub use ending::{Ended, Ending, ExitReport};
pub use error::{ErrorKind, Invalid, IoError, cannot, with_causes};
pub use id::{SandboxId, is_id, may_be_from_node};
pub use incident::{Incident, IncidentKind};
pub use lifecycle::{AutoPause, Event, Lifecycle, Refused, State};
pub use log::{Level, LogEntry};
pub use options::{Ingress, NewSandbox, Pause, Resume, Size};
pub use reason::{Cause, Reason};
pub use record::{Placement, Record, RestorePoint, extend_lineage};
pub use sandbox::{Sandbox, Stage};
pub use scope::{OnTimeout, Scope};
pub use volume::{
    MAX_VOLUMES, MountSource, NewMount, VolumeAccess, VolumeMount, WhichCopy, WriteBack,
    check_mount_paths, check_mounts, mounts_in_state,
};
