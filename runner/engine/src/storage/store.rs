//! Opens the store that the settings name, and checks that it belongs with this database.

use anyhow::{Context, bail};
use hearth_db::Db;
use hearth_model::config::StoreSettings;
use hearth_store::{Folder, OWNER_KEY, S3, Store};

use crate::data_dir::DataDir;

/// `db` supplies the orgs' keys, so it must be unlocked before an object is read or written.
pub async fn open_store(data: &DataDir, db: &Db, settings: &StoreSettings) -> Store {
    match &settings.bucket {
        Some(bucket) => {
            Store::new(S3::open(&bucket.name, &bucket.prefix, settings.endpoint.as_deref()).await, db.clone())
        }
        None => Store::new(Folder::new(data.store()), db.clone()),
    }
}

/// Marks a bucket's prefix as `owner`'s, and fails if it belongs to anyone other than `owner` or `former_owner`. A
/// store in the data dir needs no mark. Two databases must never share a store, because each would delete the objects
/// that only the other knows of.
pub async fn claim_store(
    data: &DataDir,
    db: &Db,
    settings: &StoreSettings,
    owner: &str,
    former_owner: Option<&str>,
) -> anyhow::Result<()> {
    let Some(bucket) = &settings.bucket else { return Ok(()) };
    let store = open_store(data, db, settings).await;
    let endpoint = settings.endpoint.as_deref().unwrap_or("AWS");
    let cannot_use =
        || format!("cannot use {bucket} at {endpoint}; check `store.url`, `store.endpoint` and the credentials");
    match store.owner().await.with_context(cannot_use)?.as_deref() {
        Some(current) if current == owner => Ok(()),
        Some(current) if Some(current) != former_owner => bail!(
            "{bucket} belongs to {current}, whose records are in another database; set `database` to that one, or choose \
             another `store.url`. Only if that database is gone for good, delete the key {OWNER_KEY} there"
        ),
        _ => store.set_owner(owner).await.with_context(cannot_use),
    }
}

/// If `url` is not the store that this host used last, checks that the objects have been copied there, and records it.
pub(super) async fn accept_changed_url(data: &DataDir, db: &Db, store: &Store, url: &str) -> anyhow::Result<()> {
    let last_url = db.store_url().await?;
    if last_url == url {
        return Ok(());
    }
    // Every server that has ever started has stored a toolkit, so that object stands for all the others.
    if let Some(toolkit) = db.toolkit(None).await? {
        match store.manifest(&toolkit).await {
            Ok(_) => {}
            Err(error @ hearth_store::Error::Io(_)) => return Err(error.into()),
            Err(_) => {
                // The store in the data dir has an empty URL.
                let last_store = if last_url.is_empty() { data.store().display().to_string() } else { last_url };
                bail!(
                    "`store.url` has changed, and the new store does not have this data dir's objects; copy all of \
                     {last_store} there, as `hearth migrate` does, or change it back. For a new host of a cluster, check \
                     `store.endpoint`"
                );
            }
        }
    }
    Ok(db.set_store_url(url).await?)
}
