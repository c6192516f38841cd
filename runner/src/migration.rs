//! Copies a single host's records and store into PostgreSQL and S3. Its own stay as they are.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use hearth_db::Db;
use hearth_engine::data_dir::{
    DataDir, {self},
};
use hearth_engine::keys::Keys;
use hearth_engine::orgs::Orgs;
use hearth_engine::secrets::Secrets;
use hearth_engine::setup::progress;
use hearth_engine::storage::{claim_store, open_store};
use hearth_model::config::{ServerSettings, StoreSettings};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Copied {
    pub rows: u64,
    pub objects: usize,
    pub bytes: u64,
}

/// The records go last, in one transaction, so after a failure it can simply be run again.
pub async fn migrate(
    mut data: DataDir,
    from: ServerSettings,
    database: &str,
    store: &StoreSettings,
) -> anyhow::Result<Copied> {
    rustix::process::umask(0o077.into());
    ensure!(data_dir::is_data_dir(&data.0), "{} is not a data dir; name it with --data-dir", data.0.display());
    let claim = data.claim().context("stop the server first")?;
    // The settings may have been changed to the new ones already.
    let own_database = from.database.as_deref().filter(|&url| url != database || !data.database().exists());
    let source_url = own_database.map_or(hearth_db::sqlite_url(&data.database()), Into::into);
    ensure!(own_database.is_some() || data.database().exists(), "this data dir has no SQLite; set its `database`");
    let source = Db::open(&source_url, &claim.node).await.context("the records to be copied")?;
    let target = Db::connect(database, &claim.node).await.context("--to-database")?;
    let has_records = match &target.node_ids().await?[..] {
        [] => false,
        [only] if *only == claim.node && source_url == database => true,
        nodes if nodes.contains(&claim.node) => bail!(
            "this data dir's records are in that database already; start the server with it, or name an empty one"
        ),
        _ => bail!("that database is another server's, and records cannot be merged; name an empty one"),
    };

    let owner = target.cluster_id().await?;
    let mut copied = Copied::default();
    let known = source.store_url().await?;
    if known != store.url() {
        claim_store(&data, store, &owner, None).await.context("no record was copied")?;
        let own = StoreSettings { bucket: from.store.bucket.filter(|_| !known.is_empty()), ..from.store };
        ensure!(own.url() == known, "this host's snapshots are in {known}; set `store.url` to that");
        let own = open_store(&data, &own).await;
        let other = open_store(&data, store).await;
        let mut packs = HashSet::new();
        let objects = source.live_objects().await?;
        progress(&format!("copying {} objects to {}", objects.len(), store.url()));
        for object in &objects {
            let outcome = own.export(object, &mut packs, async |key, bytes| other.import(key, bytes).await).await;
            copied.bytes += outcome.with_context(|| format!("cannot copy {}, so no record was copied", object.id))?;
        }
        copied.objects = objects.len();
    }
    let orgs = Orgs::open(source.clone()).await?;
    let key_file = from.master_key_file.as_deref();
    let secrets = Secrets::open(source.clone(), orgs, key_file, &data.master_key()).await?;
    if !has_records {
        progress("copying the records");
        copied.rows = target.copy_from(&source).await?;
    }
    claim_store(&data, store, &owner, Some(&claim.node)).await?;
    target.set_store_url(&store.url()).await?;
    Keys::open(target.clone(), &data.api_key(), Some(secrets)).await?;
    source.close().await;
    target.close().await;
    Ok(copied)
}
