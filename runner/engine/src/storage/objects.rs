//! Writes objects to the store, and reads them back into folders.

use std::path::Path;
use std::time::Duration;

use hearth_store::{Manifest, NewObject, ObjectRef, Written};
use serde_json::Value;

use super::scratch::Scratch;
use super::{Storage, input_files};
use crate::error::Result;
use crate::failpoint;

/// The store can be read while the database is down, so a read does not wait long to learn which org it counts for.
const ORG_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// A folder whose files are to become an object.
pub struct Content<'a> {
    pub id: String,
    pub folder: &'a Path,
    /// A description of the object, which goes into its manifest.
    pub about: Value,
    /// An object whose pages need not be stored again.
    pub parent: Option<ObjectRef>,
}

impl<'a> Content<'a> {
    /// Returns content with a new id and no parent. `kind` becomes the prefix of the id.
    pub fn new(kind: &str, folder: &'a Path, about: Value) -> Self {
        Self { id: hearth_model::new_id(kind), folder, about, parent: None }
    }
}

impl Storage {
    /// Writes the objects to the store, and then calls `commit`, which must make the database refer to them. If any
    /// step fails, the objects are deleted again.
    ///
    /// This is not cancel safe: what a dropped call has written stays until the server's next start.
    pub async fn add<const N: usize, T, F: Future<Output = sqlx::Result<T>>>(
        &self,
        org: &str,
        contents: [Content<'_>; N],
        commit: impl FnOnce([Written; N]) -> F,
    ) -> Result<T> {
        let ids = contents.each_ref().map(|content| content.id.clone());
        let write_and_commit = async {
            let mut written = Vec::new();
            for content in contents {
                written.push(self.write(org, content).await?);
            }
            failpoint::reach("store-written").await?;
            Ok(commit(std::array::from_fn(|index| written[index].clone())).await?)
        };
        let outcome = write_and_commit.await;
        if outcome.is_err() {
            for id in &ids {
                let _ = self.db.abandon_object(id).await;
            }
            self.collect_soon();
        }
        outcome
    }

    async fn write(&self, org: &str, content: Content<'_>) -> Result<Written> {
        let _permit = self.writes.acquire(org).await;
        let Content { id, folder, mut about, parent } = content;
        // The reservation lets the collector find the object if this write never ends. It also keeps the parent's
        // packs.
        let parents_packs = self.db.reserve_object(org, &id, parent.as_ref().map(|parent| &*parent.id)).await?;
        failpoint::reach("store-reserved").await?;
        let mut parent_manifest = None;
        if let Some(parent) = parent
            && let Some(packs) = parents_packs
        {
            parent_manifest = self.shareable_manifest(&parent, &packs).await?;
        }

        let folder = folder.to_owned();
        let about_parent = parent_manifest.as_ref().map(|manifest| manifest.about.clone());
        let (files, about) = crate::blocking(move || {
            input_files::list(&folder, &mut about, about_parent.as_ref()).map(|files| (files, about))
        })
        .await?;
        Ok(self.store.write(NewObject { id: &id, files, about, parent: parent_manifest.as_ref() }).await?)
    }

    /// Returns the parent's manifest, without the packs that a child should not keep alive. Returns `None` if the
    /// manifest is damaged, so that the child is stored whole.
    async fn shareable_manifest(&self, parent: &ObjectRef, shared_packs: &[String]) -> Result<Option<Manifest>> {
        match self.store.manifest(parent).await {
            Ok(mut manifest) => {
                manifest.exclude_underused_packs(|key| shared_packs.iter().any(|shared| shared == key));
                Ok(Some(manifest))
            }
            Err(error @ hearth_store::Error::Io(_)) => Err(error.into()),
            Err(_) => Ok(None),
        }
    }

    /// Returns a folder with all of an object's files, and the object's `about`.
    pub async fn fetch(&self, object: &ObjectRef) -> Result<(Scratch, Value)> {
        Ok(self.fetch_some(object, |_| true).await?)
    }

    /// Does the same as `fetch`, for the files whose names are `wanted`. The error tells a damaged object from a store
    /// that is down.
    pub async fn fetch_some(
        &self,
        object: &ObjectRef,
        wanted: impl Fn(&str) -> bool,
    ) -> std::result::Result<(Scratch, Value), hearth_store::Error> {
        self.fetch_into(self.scratch_folder()?, object, wanted).await
    }

    pub(super) async fn fetch_into(
        &self,
        folder: Scratch,
        object: &ObjectRef,
        wanted: impl Fn(&str) -> bool,
    ) -> std::result::Result<(Scratch, Value), hearth_store::Error> {
        let org = match tokio::time::timeout(ORG_LOOKUP_TIMEOUT, self.db.org_of_object(&object.id)).await {
            Ok(Ok(Some(org))) => org,
            // All reads whose org is unknown share one account, under the empty name.
            _ => String::new(),
        };
        let _permit = self.reads.acquire(&org).await;
        let manifest = self.store.manifest(object).await?;
        self.store.read(&manifest, &folder, wanted).await?;
        Ok((folder, manifest.about))
    }
}
