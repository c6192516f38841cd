//! Writes a single host's records, store and keys into one tar file, and restores a data dir from such a file.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hearth_db::Db;
use hearth_engine::data_dir::{self, DataDir, NODE_ID};
use hearth_engine::secrets::KeyFile;
use hearth_engine::storage::open_store;
use hearth_model::config::ServerSettings;
use hearth_store::{Folder, Store};
use serde::Serialize;

/// The name of the first entry, whose content is the format's version.
const FIRST_ENTRY: &str = "hearth-backup";
/// The name of the last entry, which shows that the file is complete.
const LAST_ENTRY: &str = "end";
const FORMAT: &str = "1\n";

/// How much of the store a backup holds.
#[derive(Serialize)]
pub struct Contents {
    pub objects: usize,
    pub bytes: u64,
}

fn append(tar: &mut tar::Builder<impl Write>, name: &str, length: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(length);
    header.set_mode(0o600);
    tar.append_data(&mut header, name, content)
}

fn folder_of(path: &Path) -> anyhow::Result<PathBuf> {
    Ok(std::path::absolute(path)?.parent().context("that is the root folder")?.into())
}

/// Reads and verifies every live object, and passes the key and bytes of each blob to `take`. Closes `db`.
async fn export_objects(
    db: &Db,
    store: &Store,
    take: impl Fn(&str, &[u8]) -> io::Result<()>,
) -> anyhow::Result<Contents> {
    let objects = db.live_objects().await?;
    let mut packs = HashSet::new();
    let mut bytes = 0;
    for object in &objects {
        bytes += store.export(object, &mut packs, async |key, blob| Ok(take(key, &blob)?)).await?;
    }
    db.close().await;
    Ok(Contents { objects: objects.len(), bytes })
}

/// Copies the data dir's database, as of one instant, into a new file.
async fn copy_records(data: &DataDir, to: &Path) -> anyhow::Result<()> {
    let db = Db::peek(&hearth_db::sqlite_url(&data.database())).await?;
    let to = to.to_str().context("the file's folder is not UTF-8")?;
    db.write_to(to).await.context("cannot copy the records")?;
    db.close().await;
    Ok(())
}

/// Writes a backup to `file`, which appears only once it is complete. The server may be running.
pub async fn back_up(data: &DataDir, settings: &ServerSettings, file: &Path) -> anyhow::Result<Contents> {
    ensure!(data_dir::is_data_dir(&data.0), "{} is not a data dir; name it with --data-dir", data.0.display());
    ensure!(
        settings.database.is_none() && data.database().exists(),
        "this server's records are in PostgreSQL; back up that, the store and the master key, as docs/upgrading.md says"
    );
    ensure!(!file.exists(), "{} exists; remove it, or choose another name", file.display());

    let cannot_write = || format!("cannot write {}", file.display());
    let folder = folder_of(file)?;
    let staged = tempfile::NamedTempFile::new_in(&folder).with_context(cannot_write)?;
    let scratch = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(&folder);
    let scratch = scratch.with_context(cannot_write)?;

    // The lock keeps the server's garbage collector from deleting objects that the copied records refer to.
    let lock = data.collector_lock()?;
    lock.lock()?;
    let records = scratch.path().join("hearth.db");
    copy_records(data, &records).await?;

    let mut tar = tar::Builder::new(BufWriter::new(staged.as_file()));
    append(&mut tar, FIRST_ENTRY, FORMAT.len() as u64, FORMAT.as_bytes())?;
    let key_file = KeyFile::of(data, settings.master_key_file.as_deref());
    let copy = Db::peek(&hearth_db::sqlite_url(&records)).await?;
    key_file.unlock_for_reading(&copy).await?;
    let files = [
        (NODE_ID, data.0.join(NODE_ID)),
        ("api-key", data.api_key()),
        ("runtime.json", data.runtime()),
        ("master-key", key_file.path),
        ("hearth.db", records),
    ];
    for (name, path) in files {
        let opened =
            File::open(&path).with_context(|| format!("cannot read {}; give the server's --config", path.display()))?;
        append(&mut tar, name, opened.metadata()?.len(), opened).with_context(cannot_write)?;
    }

    let store = open_store(data, &copy, &settings.store).await;
    let tar = RefCell::new(tar);
    let take = |key: &str, blob: &[u8]| append(&mut tar.borrow_mut(), &format!("store/{key}"), blob.len() as u64, blob);
    let contents = export_objects(&copy, &store, take).await.context(
        "no backup was written. If an object is damaged, delete what needs it: `hearth doctor` names a snapshot's sandbox",
    )?;

    let mut tar = tar.into_inner();
    append(&mut tar, LAST_ENTRY, 0, io::empty()).and_then(|()| tar.into_inner()?.flush()).with_context(cannot_write)?;
    staged.as_file().sync_all()?;
    staged.persist_noclobber(file).with_context(cannot_write)?;
    // Syncing the folder makes the file's new name survive a crash.
    File::open(folder)?.sync_all()?;
    Ok(contents)
}

/// Unpacks a backup into a folder. Fails if the backup is incomplete, or has an entry that could lead out of the
/// folder.
fn unpack(file: &Path, into: &Path) -> anyhow::Result<()> {
    let mut tar = tar::Archive::new(BufReader::new(File::open(file)?));
    let mut entries = tar.entries()?;
    let mut format = String::new();
    match entries.next().and_then(Result::ok).filter(|first| first.path_bytes() == FIRST_ENTRY.as_bytes()) {
        Some(first) => first.take(16).read_to_string(&mut format)?,
        None => bail!("it is not a file that `hearth backup` wrote; if it is compressed, unpack that first"),
    };
    ensure!(format == FORMAT, "it has format {}, which is newer than this build; use a newer Hearth", format.trim());

    for entry in entries {
        let mut entry = entry.context("it is damaged, or cut short")?;
        let name = entry.path()?.into_owned();
        if name == Path::new(LAST_ENTRY) {
            return Ok(());
        }

        let is_safe =
            entry.header().entry_type().is_file() && name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_safe, "it holds {name:?}, which no backup does");
        let path = into.join(name);
        data_dir::make_private_folder(path.parent().unwrap_or(into))?;
        io::copy(&mut entry, &mut File::create_new(path)?).context("it is cut short, or the disk is full")?;
    }
    bail!("it is cut short")
}

/// Restores a backup into a data dir that is missing or empty. The data dir stays empty unless the whole backup is
/// intact.
pub async fn restore(data: &DataDir, file: &Path) -> anyhow::Result<Contents> {
    // The restored files include keys, so only this account may read them.
    rustix::process::umask(0o077.into());
    let is_content = |entry: io::Result<fs::DirEntry>| entry.is_ok_and(|entry| entry.file_name() != "lost+found");
    let is_empty = fs::read_dir(&data.0).map_or(true, |mut entries| !entries.any(is_content));
    ensure!(is_empty, "{} is not empty; move it away, or name another with --data-dir", data.0.display());
    data_dir::make_private_folder(&data.0).with_context(|| format!("cannot make {}", data.0.display()))?;

    // The backup is unpacked and verified in a temporary folder, and moved into place afterwards.
    let scratch = tempfile::TempDir::new_in(&data.0)?;
    let staged = DataDir(scratch.path().into());
    let check = async {
        unpack(file, &staged.0)?;
        let db = Db::peek(&hearth_db::sqlite_url(&staged.database())).await?;
        db.check_integrity().await?;
        KeyFile::of(&staged, None).unlock_for_reading(&db).await?;
        // Exporting verifies each object, so this checks the store and discards the bytes.
        export_objects(&db, &Store::new(Folder::new(staged.store()), db.clone()), |_, _| Ok(())).await
    };
    let contents = check.await.with_context(|| format!("cannot restore {}", file.display()))?;

    let folder = File::open(&data.0)?;
    rustix::fs::syncfs(&folder)?;

    // The store moves first and `node-id` last. Without that file, no server mistakes a partial restore for a data dir.
    let mut names = fs::read_dir(&staged.0)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| (name != "store", name == NODE_ID));
    for name in names {
        fs::rename(staged.0.join(&name), data.0.join(&name))?;
    }
    folder.sync_all()?;
    Ok(contents)
}
