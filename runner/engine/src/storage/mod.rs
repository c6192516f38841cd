//! Joins the store, which holds bytes, to the database, which decides what exists, and to the local cache.

mod about;
mod collect;
mod free_space;
mod layers;
mod sources;
mod uploads;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, ensure};
use hearth_db::{Db, Release};
use hearth_fair::{FairSemaphore, Permit, Share};
use hearth_model::RuntimeKind;
use hearth_model::config::StoreSettings;
use hearth_pool::{FILES, Pinned};
use hearth_store::{NewObject, ObjectRef, Store, Written};
use hearth_templates::archive::{
    Bounds, ROOT_BOUNDS, {self},
};
use hearth_templates::layer;
use moka::future::Cache;
use moka::policy::EvictionPolicy;
use serde_json::Value;
use tokio::sync::{Mutex, Notify};

pub use self::about::About;
pub use self::free_space::FreeSpace;
use self::layers::Layers;
pub use self::sources::files_in;
use self::uploads::Uploads;
use crate::data_dir::{
    DataDir, {self},
};
use crate::error::{Code, Result};
use crate::failpoint;

/// In each direction. Each holds up to about 128 MiB while it lasts.
const MAX_TRANSFERS: usize = 8;
/// The store can be read while the database is down, so a read does not wait long to learn whose it is.
const OWNER_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// The one file in a release's object, and in the object of a version's code.
pub const ARCHIVE: &str = "archive";

/// A folder of the cache that is removed when dropped.
pub struct Scratch {
    path: PathBuf,
    /// An upload counts against its org's share until its files are gone.
    permit: Option<Permit>,
}

impl Scratch {
    fn at(path: PathBuf) -> Self {
        Self { path, permit: None }
    }
}

impl AsRef<Path> for Scratch {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl std::ops::Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.path);
        let permit = self.permit.take();
        // Without a runtime the server is ending, and its next start clears the folder.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || {
                let _ = fs::remove_dir_all(path);
                drop(permit);
            });
        }
    }
}

/// A folder's files, on their way to become an object.
pub struct Content<'a> {
    pub id: String,
    pub folder: &'a Path,
    pub about: Value,
    /// Pages that this has are not stored again.
    pub parent: Option<ObjectRef>,
}

impl<'a> Content<'a> {
    pub fn new(kind: &str, folder: &'a Path, about: Value) -> Self {
        Self { id: hearth_model::new_id(kind), folder, about, parent: None }
    }
}

/// A snapshot's memory, unpacked. It stays on disk for as long as it is held, even once the cache has let go of it.
pub struct Image {
    folder: Scratch,
    pub about: Value,
    kibibytes: u32,
}

impl AsRef<Path> for Image {
    fn as_ref(&self) -> &Path {
        &self.folder
    }
}

impl Image {
    fn new((folder, about): (Scratch, Value)) -> Arc<Self> {
        let files = files_in(&folder).unwrap_or_default();
        let bytes: u64 =
            files.iter().filter_map(|(_, path)| path.metadata().ok()).map(|file| file.blocks() * 512).sum();
        Arc::new(Self { folder, about, kibibytes: (bytes >> 10).try_into().unwrap_or(u32::MAX) })
    }
}

pub struct Storage {
    store: Store,
    db: Db,
    scratch: PathBuf,
    pub layers: Layers,
    pub free_space: FreeSpace,
    /// The name of each layer's disk image, where the runtime needs one.
    layer_image: Option<&'static str>,
    /// By the snapshot's id.
    images: Cache<String, Arc<Image>>,
    writes: FairSemaphore,
    reads: FairSemaphore,
    uploads: Uploads,
    collecting: Mutex<fs::File>,
    has_garbage: Notify,
}

pub async fn open_store(data: &DataDir, settings: &StoreSettings) -> Store {
    match &settings.bucket {
        Some(bucket) => {
            Store::new(hearth_store::S3::open(&bucket.name, &bucket.prefix, settings.endpoint.as_deref()).await)
        }
        None => Store::new(hearth_store::Folder::new(data.store())),
    }
}

/// Marks a bucket's prefix as `owner`'s, if it is nobody's or `former`'s. Two databases on one store would each delete
/// what the other needs.
pub async fn claim_store(
    data: &DataDir,
    settings: &StoreSettings,
    owner: &str,
    former: Option<&str>,
) -> anyhow::Result<()> {
    let Some(bucket) = &settings.bucket else { return Ok(()) };
    let store = open_store(data, settings).await;
    let place = settings.endpoint.as_deref().unwrap_or("AWS");
    let failed = || format!("cannot use {bucket} at {place}; check `store.url`, `store.endpoint` and the credentials");
    match store.owner().await.with_context(failed)?.as_deref() {
        Some(known) if known == owner => Ok(()),
        Some(known) if Some(known) != former => anyhow::bail!(
            "{bucket} belongs to {known}, whose records are in another database; set `database` to that one, or choose \
             another `store.url`. Only if that database is gone for good, delete the key {} there",
            hearth_store::OWNER_KEY
        ),
        _ => store.set_owner(owner).await.with_context(failed),
    }
}

impl Storage {
    pub async fn open(data: &DataDir, db: Db, settings: &StoreSettings, runtime: RuntimeKind) -> anyhow::Result<Self> {
        let scratch = data.cache().join("scratch");
        let layers = data.layers();
        let in_use = db.layers_in_use().await?;
        let folder = scratch.clone();
        let mut in_use = in_use;
        in_use.extend(db.release_ids().await?.iter().map(|id| layers::root_name(id)));
        let layers = crate::blocking(move || {
            data_dir::renew_folder(&folder).and_then(|()| Layers::open(layers, &in_use, runtime.name()))
        })
        .await?;
        db.abandon_own_pending_objects().await?;
        let store = open_store(data, settings).await;
        let known = db.store_url().await?;
        let url = settings.url();
        if known != url {
            let probe = futures_util::future::OptionFuture::from(
                db.toolkit(None).await?.as_ref().map(|toolkit| store.manifest(toolkit)),
            )
            .await;
            if let Some(Err(error @ hearth_store::Error::Io(_))) = probe {
                return Err(error.into());
            }
            let known = if known.is_empty() { data.store().display().to_string() } else { known };
            ensure!(
                probe.is_none_or(|probe| probe.is_ok()),
                "`store.url` has changed, and the new store does not have this data dir's objects; copy all of {known} there, as `hearth migrate` does, or change it back. For a new host of a cluster, check `store.endpoint`"
            );
            db.set_store_url(&url).await?;
        }
        let images = Cache::builder().eviction_policy(EvictionPolicy::lru()).max_capacity(settings.cache_bytes >> 10);
        let images = images.weigher(|_, image: &Arc<Image>| image.kibibytes).build();
        Ok(Self {
            free_space: FreeSpace(vec![scratch.clone(), data.layers(), data.sandboxes()]),
            store,
            db,
            scratch,
            layers,
            layer_image: runtime.layer_image(),
            images,
            writes: FairSemaphore::new(MAX_TRANSFERS, Share::Half),
            reads: FairSemaphore::new(MAX_TRANSFERS, Share::Half),
            uploads: Uploads::new(),
            collecting: Mutex::new(data.collector_lock()?),
            has_garbage: Notify::new(),
        })
    }

    pub fn scratch_folder(&self) -> io::Result<Scratch> {
        let scratch = Scratch::at(self.scratch.join(hearth_model::new_id("t")));
        fs::create_dir(&scratch).map(|()| scratch)
    }

    /// A folder for a function's code or a recipe that the org is about to upload.
    pub fn upload_folder(&self, org: &str) -> Result<Scratch> {
        self.folder_holding(self.uploads.admit_code(org)?)
    }

    /// A folder for a root that the org is about to upload. It waits for the org's earlier one.
    pub async fn source_folder(&self, org: &str) -> Result<Scratch> {
        self.folder_holding(self.uploads.admit_source(org).await?)
    }

    fn folder_holding(&self, permit: Permit) -> Result<Scratch> {
        let mut folder = self.scratch_folder()?;
        folder.permit = Some(permit);
        Ok(folder)
    }

    /// Stores the objects, then has `publish` refer to them in the database. If any step fails, they are given up. Not
    /// cancel safe: what it leaves stays until the server's next start.
    pub async fn add<const N: usize, T, F: Future<Output = sqlx::Result<T>>>(
        &self,
        org: &str,
        contents: [Content<'_>; N],
        publish: impl FnOnce([Written; N]) -> F,
    ) -> Result<T> {
        let ids = contents.each_ref().map(|content| content.id.clone());
        let outcome = async {
            let mut written = Vec::new();
            for content in contents {
                written.push(self.write(org, content).await?);
            }
            failpoint::reach("store-written").await?;
            Ok(publish(std::array::from_fn(|at| written[at].clone())).await?)
        };
        let outcome = outcome.await;
        if outcome.is_err() {
            for id in &ids {
                let _ = self.db.abandon_object(id).await;
            }
            self.collect_soon();
        }
        outcome
    }

    async fn write(&self, org: &str, content: Content<'_>) -> Result<Written> {
        let _turn = self.writes.acquire(org).await;
        let Content { id, folder, mut about, parent } = content;
        let shared = self.db.reserve_object(org, &id, parent.as_ref().map(|parent| &*parent.id)).await?;
        failpoint::reach("store-reserved").await?;
        let parent = match parent.zip(shared) {
            Some((parent, shared)) => match self.store.manifest(&parent).await {
                Ok(mut manifest) => {
                    manifest.exclude_underused_packs(|key| shared.iter().any(|shared| shared == key));
                    Some(manifest)
                }
                Err(error @ hearth_store::Error::Io(_)) => return Err(error.into()),
                Err(_) => None,
            },
            None => None,
        };
        let folder = folder.to_owned();
        let about_parent = parent.as_ref().map(|parent| parent.about.clone());
        let gather = move || sources::gather(&folder, &mut about, about_parent.as_ref()).map(|files| (files, about));
        let (files, about) = crate::blocking(gather).await?;
        Ok(self.store.write(NewObject { id: &id, files, about, parent: parent.as_ref() }).await?)
    }

    /// An object's files, and what its writer said about them.
    pub async fn fetch(&self, object: &ObjectRef) -> Result<(Scratch, Value)> {
        Ok(self.fetch_some(object, |_| true).await?)
    }

    pub async fn fetch_some(
        &self,
        object: &ObjectRef,
        wanted: impl Fn(&str) -> bool,
    ) -> std::result::Result<(Scratch, Value), hearth_store::Error> {
        self.fetch_into(self.scratch_folder()?, object, wanted).await
    }

    async fn fetch_into(
        &self,
        folder: Scratch,
        object: &ObjectRef,
        wanted: impl Fn(&str) -> bool,
    ) -> std::result::Result<(Scratch, Value), hearth_store::Error> {
        let org = match tokio::time::timeout(OWNER_LOOKUP_TIMEOUT, self.db.org_of_object(&object.id)).await {
            Ok(Ok(Some(org))) => org,
            _ => String::new(),
        };
        let _turn = self.reads.acquire(&org).await;
        let manifest = self.store.manifest(object).await?;
        self.store.read(&manifest, &folder, wanted).await?;
        Ok((folder, manifest.about))
    }

    /// Those who ask at once share one fetch.
    pub async fn image(&self, snapshot: &ObjectRef) -> std::result::Result<Arc<Image>, hearth_store::Error> {
        let fetch = async { self.fetch_some(snapshot, |file| file != FILES).await.map(Image::new) };
        let image = self.images.try_get_with_by_ref(&snapshot.id, fetch).await;
        self.images.run_pending_tasks().await;
        image.map_err(|error| error.duplicate())
    }

    pub fn has_image(&self, snapshot: &str) -> bool {
        self.images.contains_key(snapshot)
    }

    /// What its writer said about it.
    pub async fn about(&self, object: &ObjectRef) -> std::result::Result<Value, hearth_store::Error> {
        match self.images.get(&object.id).await {
            Some(image) => Ok(image.about.clone()),
            None => Ok(self.store.manifest(object).await?.about),
        }
    }

    /// For a capture that has just been stored, so that its wake needs no fetch.
    pub async fn keep_image(&self, snapshot: &str, folder: Scratch, about: Value) {
        let settle = move || {
            fs::remove_file(folder.join(FILES))?;
            hearth_runtime::image::apply_diff(&folder).map(|()| Image::new((folder, about)))
        };
        if let Ok(image) = crate::blocking(settle).await {
            self.images.insert(snapshot.into(), image).await;
            self.images.run_pending_tasks().await;
        }
    }

    pub async fn forget_image(&self, snapshot: &str) {
        self.images.invalidate(snapshot).await;
        self.images.run_pending_tasks().await;
    }

    /// Makes a layer, in the runtime's form, of the archive in the folder `files`.
    pub async fn make_layer(&self, files: &Path, content: archive::Content, bounds: Bounds) -> Result<Scratch> {
        let archive = files.join(ARCHIVE);
        let staged = self.layers.stage();
        let image = self.layer_image;
        Ok(crate::blocking(move || layer::make(&archive, &staged, content, bounds, image).map(|()| staged)).await?)
    }

    /// The layers of a release and its ancestors, from the bottom up.
    pub async fn roots(&self, release: &str) -> Result<Vec<Pinned>> {
        let chain = self.db.release_chain(release).await?;
        futures_util::future::try_join_all(chain.iter().map(|release| self.root(release))).await
    }

    /// A release's own layer.
    pub async fn root(&self, release: &Release) -> Result<Pinned> {
        let unpack =
            async || self.make_layer(&self.fetch(&release.object).await?.0, archive::Content::Root, ROOT_BOUNDS).await;
        self.layers.get_root(&release.id, unpack).await
    }

    /// The runtime's programs and the guest, of this build.
    pub async fn toolkit(&self, build: &str) -> Result<Pinned> {
        let fetch = async || {
            let object = self
                .db
                .toolkit(Some(build))
                .await?
                .ok_or_else(|| Code::Unavailable.because(format!("there is no toolkit {build}")))?;
            Ok(self.fetch_into(self.layers.stage(), &object, |_| true).await?.0)
        };
        self.layers.get(&format!("toolkit-{build}"), fetch).await
    }
}
