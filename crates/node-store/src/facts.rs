//! What a node remembers about itself, such as its id and where its repository was.

use crate::database::DatabaseThread;
use crate::error::Result;

/// A small table of text values, by name. The names are part of the stored format.
#[derive(Clone)]
pub struct Facts(pub(crate) DatabaseThread);

impl Facts {
    /// Returns a value, if it was ever set.
    pub async fn get(&self, name: &'static str) -> Result<Option<String>> {
        self.0.call(move |db| db.fact(name)).await
    }

    /// Sets a value, so that it survives a power cut.
    pub async fn set(&self, name: &'static str, value: impl Into<String>) -> Result<()> {
        let value = value.into();
        self.0.call(move |db| db.put_fact(name, &value)).await?;
        self.0.sync().await
    }
}
