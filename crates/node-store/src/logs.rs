//! The log of each sandbox. A log outlasts its sandbox, and is deleted when the record of the sandbox's end is.

use node_tasks::warn_if_failed;
use rusqlite::{OptionalExtension, params};
use sandbox_model::{Level, LogEntry, SandboxId};

use crate::database::{Database, DatabaseThread, to_json};
use crate::error::{Result, failed};

/// A log has four sections, and keeps this many of the latest entries in each. So a guest's many commands push
/// out neither what the node wrote, nor the guest's OOM kills, nor what its network has refused.
const MAX_ENTRIES: u32 = 1000;
/// The sections, as the column `of_guest` has them.
const OF_NODE: u8 = 0;
const OF_GUEST: u8 = 1;
const OOM_KILLS: u8 = 2;
const REFUSALS: u8 = 3;

pub(crate) fn section_of(entry: &LogEntry) -> u8 {
    if entry.is_oom_kill() {
        OOM_KILLS
    } else if entry.is_refusal() {
        REFUSALS
    } else if entry.is_from_guest() {
        OF_GUEST
    } else {
        OF_NODE
    }
}

/// Reads and writes the logs of sandboxes. Appending to the log of a sandbox that has ended does nothing.
#[derive(Clone)]
pub struct Logs(pub(crate) DatabaseThread);

impl Logs {
    /// Adds one of the node's own entries to a sandbox's log. It goes to the server's log too, unless it is a
    /// refusal, of which a guest can cause many. A failure is only logged.
    pub async fn add(&self, id: &SandboxId, entry: LogEntry) {
        if !entry.is_refusal() {
            trace(&entry);
        }
        let id = id.clone();
        let append = move |db: &Database| {
            db.transaction(|| {
                db.append_to_log(&id, &entry)?;
                drop_oldest(db, &id, section_of(&entry))
            })
        };
        warn_if_failed("add to a sandbox's log", self.0.call(append).await);
    }

    /// Adds the events that a guest has reported. `last_event` is the number that the guest gave the last one.
    pub async fn add_guest_events(
        &self,
        id: &SandboxId,
        entries: Vec<LogEntry>,
        last_event: u64,
    ) -> Result<()> {
        let id = id.clone();
        let append = move |db: &Database| {
            db.transaction(|| {
                entries.iter().try_for_each(|entry| db.append_to_log(&id, entry))?;
                drop_oldest(db, &id, OF_GUEST)?;
                drop_oldest(db, &id, OOM_KILLS)?;
                let update = "UPDATE sandboxes SET last_event = ? WHERE id = ?";
                db.execute(update, params![last_event.cast_signed(), id.as_str()])
            })
        };
        self.0.call(append).await
    }

    /// Returns the number of the last guest event that was added, or 0 if there was none or the sandbox is not living.
    pub async fn last_guest_event(&self, id: &SandboxId) -> Result<u64> {
        let id = id.clone();
        let read = move |db: &Database| {
            let query = "SELECT last_event FROM sandboxes WHERE id = ?";
            let number = db.connection.query_row(query, [id.as_str()], |row| row.get(0)).optional();
            Ok(number.map_err(failed)?.map_or(0, i64::cast_unsigned))
        };
        self.0.call(read).await
    }

    /// Returns a sandbox's log, oldest first.
    pub async fn read(&self, id: &SandboxId) -> Result<Vec<LogEntry>> {
        let id = id.clone();
        self.0.call(move |db| db.log(&id)).await
    }

    /// Gives a sandbox that arrives from another node the log that it had there.
    pub async fn replace(&self, id: &SandboxId, entries: Vec<LogEntry>) -> Result<()> {
        let id = id.clone();
        let replace = move |db: &Database| {
            db.transaction(|| {
                db.execute("DELETE FROM logs WHERE sandbox = ?", [id.as_str()])?;
                for entry in &entries {
                    let row = params![id.as_str(), to_json(entry)?, section_of(entry)];
                    db.execute(
                        "INSERT INTO logs (sandbox, entry, of_guest) VALUES (?, ?, ?)",
                        row,
                    )?;
                }
                Ok(())
            })
        };
        self.0.call(replace).await
    }
}

fn drop_oldest(db: &Database, id: &str, section: u8) -> Result<()> {
    let statement = "DELETE FROM logs WHERE number IN (SELECT number FROM logs
        WHERE sandbox = ? AND of_guest = ? ORDER BY number DESC LIMIT -1 OFFSET ?)";
    db.execute(statement, params![id, section, MAX_ENTRIES])
}

/// Writes an entry to the server's log alone.
pub fn trace(entry: &LogEntry) {
    // `tracing` takes only fields whose names are known at compile time.
    let field = |name| entry.fields.get(name).map(String::as_str);
    let [template, parent, snapshot, mode, cause, agent, error] =
        ["template", "parent", "snapshot", "mode", "cause", "agent", "error"].map(field);
    if entry.level == Level::Info {
        tracing::info!(template, parent, snapshot, mode, cause, "{}", entry.message);
    } else {
        tracing::warn!(mode, cause, agent, error, "{}", entry.message);
    }
}
