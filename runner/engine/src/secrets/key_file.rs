//! The file that holds the master key: where it is, whether it is the database's, and how it is rotated.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hearth_db::{Db, SERVER_KEY_OWNER, SealedValue};

use super::master_key::{IfMissing, MasterKey};
use crate::data_dir::{self, DataDir};
use crate::failpoint;

/// Where a server's master key is.
pub struct KeyFile {
    pub path: PathBuf,
    /// Whether the operator has named the file. Hearth never creates such a file.
    is_configured: bool,
}

impl KeyFile {
    /// `configured` is the setting `master_key_file`.
    pub fn of(data: &DataDir, configured: Option<&Path>) -> Self {
        Self { path: configured.map_or(data.master_key(), Into::into), is_configured: configured.is_some() }
    }

    /// Returns the file that holds the new key during a rotation.
    fn staged_path(&self) -> PathBuf {
        self.path.with_added_extension("new")
    }

    /// Reads the key, and unlocks `db` with it. Fails if the database is under another key. The default file is created
    /// if it is missing and nothing is under a master key yet.
    pub(super) async fn open(&self, db: &Db) -> anyhow::Result<MasterKey> {
        let may_create = !self.is_configured && !db.has_encrypted_values().await?;
        let key = MasterKey::open(&self.path, if may_create { IfMissing::Create } else { IfMissing::Fail })?;
        if key.fits(db).await? == Some(false) {
            let path = self.path.display();
            if self.staged_key_in_use(db).await?.is_some() {
                bail!("the rotation of {path} was interrupted; run `hearth rotate-master-key` again to finish it");
            }
            bail!(
                "{path} is not the master key of this database, so nothing that is stored could be read; restore that \
                 key, or name it in `master_key_file`. All hosts of a cluster need the same key"
            );
        }

        db.unlock(key.wrapping_key());
        // With every key in memory, the store can be read while the database is down.
        db.data_key(SERVER_KEY_OWNER).await?;
        for org in db.orgs().await? {
            db.data_key(&org).await?;
        }
        Ok(key)
    }

    /// Unlocks a database of any release, without changing it. Fails unless its server has used this key.
    pub async fn unlock_for_reading(&self, db: &Db) -> anyhow::Result<()> {
        let key = MasterKey::open(&self.path, IfMissing::Fail)?;
        let is_known = db.master_keys_of_authorities().await?.contains(&key.id());
        ensure!(is_known, "{} is not this server's master key; give the server's --config", self.path.display());
        db.unlock(key.wrapping_key());
        Ok(())
    }

    /// Moves the database to a new random key, which then replaces this file. After a crash, another call finishes that.
    /// Returns the file in which the old key is kept.
    pub async fn rotate_in_place(&self, db: &Db) -> anyhow::Result<PathBuf> {
        let staged = self.staged_path();
        let kept = self.keep_copy()?;
        if self.staged_key_in_use(db).await?.is_none() {
            let old = self.open(db).await?;
            // The new key is on the disk before anything depends on it.
            let new = MasterKey::open(&staged, IfMissing::Create)?;
            failpoint::reach("rotation-staged").await?;
            rotate(db, &old, &new).await?;
            failpoint::reach("rotation-committed").await?;
        }
        fs::rename(&staged, &self.path).with_context(|| format!("move {} into place", staged.display()))?;
        File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()?;
        Ok(kept)
    }

    /// Keeps the key that is about to be replaced, because earlier copies of the database need it.
    fn keep_copy(&self) -> anyhow::Result<PathBuf> {
        let key = MasterKey::open(&self.path, IfMissing::Fail)?;
        let copy = self.path.with_added_extension(format!("old-{}", &key.id()[..8]));
        let cannot_keep = || format!("cannot keep the old key in {}; give a new key's file with --to", copy.display());
        let bytes = fs::read(&self.path)?;
        let (digits, ..) = encoding_rs::UTF_8.decode(&bytes);
        data_dir::write_line(&copy, digits.trim()).with_context(cannot_keep)?;
        Ok(copy)
    }

    /// Moves the database to the key in `new_file`, and changes no file.
    pub async fn rotate_to(&self, db: &Db, new_file: &Path) -> anyhow::Result<()> {
        ensure!(new_file.exists(), "there is no file {}; write a key there first", new_file.display());
        let new = MasterKey::open(new_file, IfMissing::Fail)?;
        // An earlier call may have been interrupted after its commit.
        if new.fits(db).await? == Some(true) {
            return Ok(());
        }
        rotate(db, &self.open(db).await?, &new).await
    }

    /// Returns the key that a rotation has staged, if the database is under that key by now.
    async fn staged_key_in_use(&self, db: &Db) -> anyhow::Result<Option<MasterKey>> {
        let Ok(staged) = MasterKey::open(&self.staged_path(), IfMissing::Fail) else { return Ok(None) };
        Ok((staged.fits(db).await? == Some(true)).then_some(staged))
    }
}

async fn rotate(db: &Db, old: &MasterKey, new: &MasterKey) -> anyhow::Result<()> {
    let reseal = |sealed: &str, place: SealedValue| match old.unseal(sealed, place) {
        Some(text) => new.seal(&text, place),
        // The value was unreadable before, and stays as it is.
        None => Ok(sealed.into()),
    };
    db.rotate_master_key(&new.wrapping_key(), &reseal).await
}
