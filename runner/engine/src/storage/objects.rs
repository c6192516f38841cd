//! Writes objects to the store, and reads them back into folders.

use std::path::Path;
use std::time::Duration;

use hearth_store::{Manifest, NewObject, ObjectRef, Relation, Written};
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
    /// Another such object. It may be set only together with `parent`.
    pub other_parent: Option<ObjectRef>,
    /// The name of a file in the folder that only continues the parent's file of that name.
    pub appended_file: Option<&'a str>,
}

impl<'a> Content<'a> {
    /// Returns content with a new id and no parent. `kind` becomes the prefix of the id.
    pub fn new(kind: &str, folder: &'a Path, about: Value) -> Self {
        Self { id: hearth_model::new_id(kind), folder, about, parent: None, other_parent: None, appended_file: None }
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
        let Content { id, folder, mut about, parent, other_parent, appended_file } = content;
        // The reservation lets the collector find the object if this write never ends. It also keeps the parents' packs.
        let parents: Vec<_> = parent.iter().chain(&other_parent).collect();
        let parent_ids: Vec<_> = parents.iter().map(|parent| parent.id.as_str()).collect();
        let shared_packs = self.db.reserve_object(org, &id, &parent_ids).await?;
        failpoint::reach("store-reserved").await?;
        let mut manifests = Vec::new();
        for (parent, packs) in parents.into_iter().zip(shared_packs) {
            manifests.push(match packs {
                Some(packs) => self.shareable_manifest(parent, &packs).await?,
                None => None,
            });
        }
        let parent = manifests.first().and_then(Option::as_ref);
        let other_parent = manifests.get(1).and_then(Option::as_ref);

        let folder = folder.to_owned();
        let about_parent = parent.map(|manifest| manifest.about.clone());
        let (mut files, about) = crate::blocking(move || {
            input_files::list(&folder, &mut about, about_parent.as_ref()).map(|files| (files, about))
        })
        .await?;
        for file in files.iter_mut().filter(|file| appended_file == Some(&file.name)) {
            file.relation = Relation::Appends;
        }
        Ok(self.store.write(NewObject { id: &id, org, files, about, parent, other_parent }).await?)
    }

    /// Returns the length of an object's file, or `None` if that file is missing or visibly damaged.
    pub async fn intact_file_bytes(&self, object: &ObjectRef, name: &str) -> Result<Option<u64>> {
        let check = async {
            let manifest = self.store.manifest(object).await?;
            self.store.check_file(&manifest, name).await?;
            Ok(manifest.file_bytes(name))
        };
        match check.await {
            Ok(bytes) => Ok(bytes),
            Err(error @ hearth_store::Error::Io(_)) => Err(error.into()),
            Err(_) => Ok(None),
        }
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
