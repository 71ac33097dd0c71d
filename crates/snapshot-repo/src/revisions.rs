//! Small documents that any node may change, without a lock and without losing another's change.
//!
//! Each change is a new *revision*, `<folder>/<name>/<number>.json`, and the highest number counts. A revision is written
//! only if it does not exist. So of two nodes that have read the same revision, only one can write the next, and the other
//! has to read again. A deletion is a revision without a value. Garbage collection removes it once no node can still be
//! about to write on top of the revision before it.
//!
//! Old revisions are removed, so a node that has read a very old one can write its successor again, to no effect. To tell
//! that from a write which counted and was at once replaced, each revision names the writes that it builds on.

use std::marker::PhantomData;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use object_store::path::Path;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Repository;
use crate::collect::is_old;
use crate::error::Result;
use crate::layout::{AUTHORITIES, SECRETS, VOLUMES};
use crate::objects::{FAN_OUT, encode};

/// How many writes a revision names, its own included.
const NAMED_WRITES: usize = 32;

/// A folder of the repository, whose documents are of the type `T`.
pub struct DocumentFolder<'a, T> {
    repository: &'a Repository,
    folder: &'static str,
    value: PhantomData<fn() -> T>,
}

/// One document, as it was when it was read.
pub struct Revision<T> {
    /// `None` if there is no such document.
    pub value: Option<T>,
    name: String,
    number: u64,
    writes: Vec<Uuid>,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    value: Option<T>,
    /// The ids of this write and of those before it, the latest first.
    #[serde(default)]
    writes: Vec<Uuid>,
}

impl Repository {
    /// The volumes, by name. Each document must have its files in a [`Committed`](crate::Committed) named `content`, where
    /// garbage collection looks for them. Call [`announce_volumes`](Self::announce_volumes) before adding one.
    pub fn volumes<T>(&self) -> DocumentFolder<'_, T> {
        DocumentFolder { repository: self, folder: VOLUMES, value: PhantomData }
    }

    /// The secrets, by name.
    pub fn secrets<T>(&self) -> DocumentFolder<'_, T> {
        DocumentFolder { repository: self, folder: SECRETS, value: PhantomData }
    }

    /// The certificate authorities that guests are told to trust.
    pub fn authorities<T>(&self) -> DocumentFolder<'_, T> {
        DocumentFolder { repository: self, folder: AUTHORITIES, value: PhantomData }
    }
}

impl<T: DeserializeOwned> DocumentFolder<'_, T> {
    /// Reads the document `name`, which must be fit for a file's name.
    pub async fn read(&self, name: &str) -> Result<Revision<T>> {
        loop {
            let Some(number) = self.numbers(name).await?.pop() else {
                return Ok(Revision {
                    value: None,
                    name: name.to_owned(),
                    number: 0,
                    writes: Vec::new(),
                });
            };
            // If it is gone, a later revision has just replaced it.
            if let Some(Stored { value, writes }) =
                self.repository.objects.read(&self.path(name, number)).await?
            {
                return Ok(Revision { value, name: name.to_owned(), number, writes });
            }
        }
    }

    /// Reads every document that has a value, in the order of their names.
    pub async fn read_all(&self) -> Result<Vec<Revision<T>>> {
        let names = stream::iter(self.names(|_| true).await?);
        let mut all: Vec<_> = names
            .map(|name| async move { self.read(&name).await })
            .buffered(FAN_OUT)
            .try_collect()
            .await?;
        all.retain(|revision| revision.value.is_some());
        Ok(all)
    }

    /// Replaces a document with `value`, or deletes it. If it has changed since `old` was read, this does nothing and
    /// returns false. It also returns false if the document is changed dozens of times before this call has ended, and the
    /// caller may then do its change twice.
    pub async fn replace(&self, old: &Revision<T>, value: Option<&T>) -> Result<bool>
    where
        T: Serialize,
    {
        let Revision { name, number, .. } = old;
        let write = Uuid::new_v4();
        let writes = [write].iter().chain(&old.writes).take(NAMED_WRITES).copied().collect();
        let bytes = encode(&Stored { value, writes });
        let path = self.path(name, number + 1);
        if self.repository.objects.put_unless_present(&path, bytes.into()).await? {
            let mut numbers = self.numbers(name).await?;
            let highest = numbers.pop();
            self.remove(name, numbers).await?;
            if highest == Some(number + 1) {
                return Ok(true);
            }
        }
        // Even a refused write may have counted, if its response was lost and its request was sent again.
        Ok(self.read(name).await?.writes.contains(&write))
    }

    /// `numbers` must be in ascending order, so that no old revision is ever the highest that is left.
    async fn remove(&self, name: &str, numbers: Vec<u64>) -> Result<()> {
        for number in numbers {
            self.repository.objects.delete(&self.path(name, number)).await?;
        }
        Ok(())
    }

    /// The names of the documents that have a revision which `is_wanted`.
    async fn names(&self, is_wanted: impl Fn(&ObjectMeta) -> bool) -> Result<Vec<String>> {
        let found = self.repository.objects.list_documents(self.folder).await?;
        let name_of = |it: &ObjectMeta| Some(it.location.parts().nth(1)?.as_ref().to_owned());
        let mut names = Vec::from_iter(found.iter().filter(|it| is_wanted(it)).filter_map(name_of));
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// The numbers of a document's revisions, in ascending order.
    async fn numbers(&self, name: &str) -> Result<Vec<u64>> {
        let files = self.repository.objects.file_names(&format!("{}/{name}", self.folder)).await?;
        let mut numbers = Vec::from_iter(files.iter().filter_map(|file| number_of(file)));
        numbers.sort_unstable();
        Ok(numbers)
    }

    fn path(&self, name: &str, number: u64) -> Path {
        format!("{}/{name}/{number:020}.json", self.folder).into()
    }
}

impl DocumentFolder<'_, IgnoredAny> {
    /// Removes what is left of the documents that were deleted long ago.
    pub(crate) async fn clear_deleted(&self) -> Result<()> {
        let has_aged = |it: &ObjectMeta| is_old(it.last_modified.into());
        for name in self.names(has_aged).await? {
            let Revision { value: None, number, .. } = self.read(&name).await? else { continue };
            let folder = format!("{}/{name}", self.folder);
            if self.repository.objects.list_documents(&folder).await?.iter().all(has_aged) {
                let mut numbers = self.numbers(&name).await?;
                numbers.retain(|other| *other <= number);
                self.remove(&name, numbers).await?;
                self.repository.remove_if_empty(folder).await;
            }
        }
        Ok(())
    }
}

fn number_of(file_name: &str) -> Option<u64> {
    file_name.strip_suffix(".json")?.parse().ok()
}
