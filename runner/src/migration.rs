//! Copies a single host's records into PostgreSQL and its store into S3, so that the host can join a cluster. The
//! originals stay as they are.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use hearth_db::Db;
use hearth_engine::data_dir::{self, DataDir};
use hearth_engine::keys::Keys;
use hearth_engine::orgs::Orgs;
use hearth_engine::secrets::{KeyFile, Secrets};
use hearth_engine::setup::progress;
use hearth_engine::storage::{claim_store, open_store};
use hearth_model::config::{ServerSettings, StoreSettings};
use hearth_store::Store;
use serde::Serialize;

/// How much a migration copied.
#[derive(Default, Serialize)]
pub struct Copied {
    pub rows: u64,
    pub objects: usize,
    pub bytes: u64,
}

/// Copies the data dir to `database` and `store`. The records are copied last and in one transaction, so after a
/// failure the migration can simply be run again.
pub async fn migrate(
    mut data: DataDir,
    from: ServerSettings,
    database: &str,
    store: &StoreSettings,
) -> anyhow::Result<Copied> {
    // Whatever the migration writes into the data dir is for this account alone.
    rustix::process::umask(0o077.into());
    ensure!(data_dir::is_data_dir(&data.0), "{} is not a data dir; name it with --data-dir", data.0.display());
    let claim = data.claim().context("stop the server first")?;

    // The settings may already name the new database. The records to copy are then those in the data dir's SQLite.
    let own_database = from.database.as_deref().filter(|&url| url != database || !data.database().exists());
    let source_url = own_database.map_or(hearth_db::sqlite_url(&data.database()), Into::into);
    ensure!(own_database.is_some() || data.database().exists(), "this data dir has no SQLite; set its `database`");
    let source = Db::open(&source_url, &claim.node).await.context("the records to be copied")?;
    let key_file = KeyFile::of(&data, from.master_key_file.as_deref());
    let secrets = Secrets::open(source.clone(), Orgs::open(source.clone()).await?, &key_file).await?;
    let target = Db::connect(database, &claim.node).await.context("--to-database")?;
    // The target has the records already if this host was using that database, and only its store has to move.
    let has_records = match &target.node_ids().await?[..] {
        [] => false,
        [only] if *only == claim.node && source_url == database => true,
        nodes if nodes.contains(&claim.node) => bail!(
            "this data dir's records are in that database already; start the server with it, or name an empty one"
        ),
        _ => bail!("that database is another server's, and records cannot be merged; name an empty one"),
    };

    let cluster_id = target.cluster_id().await?;
    let mut copied = Copied::default();
    let current_store_url = source.store_url().await?;
    if current_store_url != store.url() {
        claim_store(&data, &source, store, &cluster_id, None).await.context("no record was copied")?;
        // The settings may already name the new bucket too. An empty URL means that the store is in the data dir.
        let bucket = if current_store_url.is_empty() { None } else { from.store.bucket };
        let own = StoreSettings { bucket, ..from.store };
        ensure!(
            own.url() == current_store_url,
            "this host's snapshots are in {current_store_url}; set `store.url` to that"
        );
        let source_store = open_store(&data, &source, &own).await;
        let target_store = open_store(&data, &source, store).await;
        copied = copy_objects(&source, &source_store, &target_store, &store.url()).await?;
    }

    if !has_records {
        progress("copying the records");
        copied.rows = target.copy_from(&source).await?;
    }

    // If this host was already using the bucket by itself, the bucket passes from the host to the cluster.
    claim_store(&data, &source, store, &cluster_id, Some(&claim.node)).await?;
    target.set_store_url(&store.url()).await?;
    // Opening the keys with the secrets shares this host's operator key with the cluster.
    Keys::open(target.clone(), &data.api_key(), Some(secrets)).await?;
    source.close().await;
    target.close().await;
    Ok(copied)
}

/// Copies every live object of `db` from one store to another.
async fn copy_objects(db: &Db, from: &Store, to: &Store, to_url: &str) -> anyhow::Result<Copied> {
    let objects = db.live_objects().await?;
    progress(&format!("copying {} objects to {to_url}", objects.len()));

    let mut copied_packs = HashSet::new();
    let mut bytes = 0;
    for object in &objects {
        let outcome = from.export(object, &mut copied_packs, async |key, blob| to.import(key, blob).await).await;
        bytes += outcome.with_context(|| format!("cannot copy {}, so no record was copied", object.id))?;
    }
    Ok(Copied { rows: 0, objects: objects.len(), bytes })
}
