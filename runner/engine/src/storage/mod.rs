//! Stores and fetches snapshots, code, releases and toolkits, which are all called objects.
//!
//! Three places take part. The store (a folder or a bucket) holds the bytes. The database decides which objects exist,
//! so an object counts only once a record refers to it. The local disk holds unpacked copies for sandboxes to use.

mod about;
mod collect;
mod free_space;
mod images;
mod input_files;
mod layers;
mod objects;
mod old_data;
mod reserve;
mod scratch;
mod store;
mod unpack;
mod uploads;

use std::path::PathBuf;
use std::{fs, io};

use hearth_db::Db;
use hearth_fair::{FairSemaphore, Permit, Share};
use hearth_model::RuntimeKind;
use hearth_model::config::StoreSettings;
use hearth_store::Store;
use tokio::sync::{Mutex, Notify};

pub use self::about::About;
pub use self::free_space::FreeSpace;
use self::images::ImageCache;
pub use self::images::SAVED_FILES;
pub use self::input_files::files_in;
use self::layers::Layers;
pub use self::objects::Content;
pub use self::reserve::Reserve;
pub use self::scratch::Scratch;
pub use self::store::{claim_store, open_store};
use self::uploads::Uploads;
use crate::data_dir::{self, DataDir};
use crate::error::Result;

/// How many objects may be written at once, and how many may be read. Each transfer holds up to about 128 MiB.
const MAX_TRANSFERS: usize = 8;

/// The name of the one file in a release's object, and in the object of a version's code.
pub const ARCHIVE: &str = "archive";

/// The store, together with this host's unpacked copies and temporary folders.
pub(crate) struct Storage {
    store: Store,
    db: Db,
    scratch_root: PathBuf,
    pub layers: Layers,
    pub free_space: FreeSpace,
    pub reserve: Reserve,
    /// The name of the disk image in each layer, if the runtime needs one.
    layer_image: Option<&'static str>,
    images: ImageCache,
    writes: FairSemaphore,
    reads: FairSemaphore,
    uploads: Uploads,
    /// The mutex keeps this server to one collection at a time, and the file's lock keeps it from running beside a
    /// backup.
    collector_lock: Mutex<fs::File>,
    /// Wakes the collector's background task.
    has_garbage: Notify,
}

impl Storage {
    /// Opens the store, and clears away whatever an earlier server left half done.
    pub async fn open(data: &DataDir, db: Db, settings: &StoreSettings, runtime: RuntimeKind) -> anyhow::Result<Self> {
        let scratch_root = data.cache().join("scratch");
        let mut layers_in_use = db.layers_in_use().await?;
        layers_in_use.extend(db.last_toolkit().await?.map(|id| layers::toolkit_layer_name(&id)));
        layers_in_use.extend(db.release_ids().await?.iter().map(|id| layers::release_layer_name(id)));
        let layers = crate::blocking({
            let scratch_root = scratch_root.clone();
            let folder = data.layers();
            move || {
                data_dir::renew_folder(&scratch_root)?;
                Layers::open(folder, &layers_in_use, runtime.name())
            }
        })
        .await?;
        db.abandon_own_pending_objects().await?;

        let store = open_store(data, &db, settings).await;
        store::accept_changed_url(data, &db, &store, &settings.url()).await?;
        Ok(Self {
            free_space: FreeSpace::of(vec![scratch_root.clone(), data.layers(), data.sandboxes()]),
            reserve: Reserve::of(data),
            store,
            db,
            scratch_root,
            layers,
            layer_image: runtime.layer_image(),
            images: images::new_cache(settings.cache_bytes),
            writes: FairSemaphore::new(MAX_TRANSFERS, Share::Half),
            reads: FairSemaphore::new(MAX_TRANSFERS, Share::Half),
            uploads: Uploads::new(),
            collector_lock: Mutex::new(data.collector_lock()?),
            has_garbage: Notify::new(),
        })
    }

    /// Makes an empty folder, which is removed when the result is dropped.
    pub fn scratch_folder(&self) -> io::Result<Scratch> {
        let scratch = Scratch::at(self.scratch_root.join(hearth_model::new_id("t")));
        fs::create_dir(&scratch)?;
        Ok(scratch)
    }

    /// Makes a folder for a function's code or a recipe that the org is about to upload.
    pub fn upload_folder(&self, org: &str) -> Result<Scratch> {
        self.folder_for_upload(self.uploads.admit_code(org)?)
    }

    /// Makes a folder for an image that the org is about to upload. It first waits for the org's previous such upload.
    pub async fn source_folder(&self, org: &str) -> Result<Scratch> {
        self.folder_for_upload(self.uploads.admit_source(org).await?)
    }

    fn folder_for_upload(&self, permit: Permit) -> Result<Scratch> {
        Ok(self.scratch_folder()?.holding(permit))
    }
}
