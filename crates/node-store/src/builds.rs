//! The builds that this node was asked for, each with its log once it has ended. A build expires a day after it was
//! last saved.

use jiff::{SignedDuration, Timestamp};
use rusqlite::params;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::database::{Database, DatabaseThread, to_json};
use crate::error::Result;

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);

/// Stores each build's record and log as JSON. The crate `template-builder` has their types.
#[derive(Clone)]
pub struct BuildRecords(pub(crate) DatabaseThread);

impl BuildRecords {
    /// Adds or replaces a build, and deletes those that have expired.
    pub async fn save(
        &self,
        id: Uuid,
        template: &str,
        record: &impl Serialize,
        log: &[impl Serialize],
    ) -> Result<()> {
        let template = template.to_owned();
        let record = to_json(record)?;
        let log = to_json(log)?;
        let job = move |db: &Database| {
            let now = Timestamp::now().as_second();
            db.execute("DELETE FROM builds WHERE updated_at < ?", [now - KEPT_FOR.as_secs()])?;
            let row = params![id.to_string(), template, record, now, log];
            db.execute("INSERT OR REPLACE INTO builds VALUES (?, ?, ?, ?, ?)", row)
        };
        self.0.call(job).await
    }

    /// Returns one build's record and its log.
    pub async fn get<R, E>(&self, id: Uuid) -> Result<Option<(R, Vec<E>)>>
    where
        R: DeserializeOwned + Send + 'static,
        E: DeserializeOwned + Send + 'static,
    {
        let job = move |db: &Database| {
            let record =
                db.documents("SELECT record FROM builds WHERE id = ?", [id.to_string()])?.pop();
            let log = db.documents("SELECT log FROM builds WHERE id = ?", [id.to_string()])?.pop();
            Ok(record.zip(log))
        };
        self.0.call(job).await
    }

    /// Returns the records of the builds of the template with this name.
    pub async fn of_template<R: DeserializeOwned + Send + 'static>(
        &self,
        template: &str,
    ) -> Result<Vec<R>> {
        let template = template.to_owned();
        self.0
            .call(move |db| {
                db.documents("SELECT record FROM builds WHERE template = ?", [template])
            })
            .await
    }

    /// Returns the records of all builds.
    pub async fn all<R: DeserializeOwned + Send + 'static>(&self) -> Result<Vec<R>> {
        self.0.call(|db| db.documents("SELECT record FROM builds", [])).await
    }
}
