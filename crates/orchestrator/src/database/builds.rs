//! The builds that were asked of this node lately, each with its log once it has ended.

use jiff::{SignedDuration, Timestamp};
use rusqlite::params;
use uuid::Uuid;

use super::{Database, failed};
use crate::build::{Build, BuildEntry};
use crate::error::Result;

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);

impl Database {
    pub(crate) fn put_build(&self, build: &Build, log: &[BuildEntry]) -> Result<()> {
        let now = Timestamp::now().as_second();
        self.execute("DELETE FROM builds WHERE updated_at < ?", [now - KEPT_FOR.as_secs()])?;
        let (record, log) = (
            serde_json::to_string(build).map_err(failed)?,
            serde_json::to_string(log).map_err(failed)?,
        );
        let row = params![build.id.to_string(), build.template(), record, now, log];
        self.execute("INSERT OR REPLACE INTO builds VALUES (?, ?, ?, ?, ?)", row)
    }

    pub(crate) fn build(&self, id: Uuid) -> Result<Option<Build>> {
        Ok(self.documents("SELECT record FROM builds WHERE id = ?", [id.to_string()])?.pop())
    }

    pub(crate) fn build_log(&self, id: Uuid) -> Result<Vec<BuildEntry>> {
        Ok(self
            .documents("SELECT log FROM builds WHERE id = ?", [id.to_string()])?
            .pop()
            .unwrap_or_default())
    }

    /// Those of one template, or of all.
    pub(crate) fn builds(&self, template: Option<&str>) -> Result<Vec<Build>> {
        match template {
            Some(template) => {
                self.documents("SELECT record FROM builds WHERE template = ?", [template])
            }
            None => self.documents("SELECT record FROM builds", []),
        }
    }

    fn documents<T: serde::de::DeserializeOwned>(
        &self,
        query: &str,
        parameters: impl rusqlite::Params,
    ) -> Result<Vec<T>> {
        self.column(query, parameters)?
            .iter()
            .map(|json| serde_json::from_str(json).map_err(failed))
            .collect()
    }
}
