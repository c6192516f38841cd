//! `hearth rotate-master-key` moves a stopped server's database to a new master key.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use hearth_db::{Db, sqlite_url};
use hearth_engine::data_dir::DataDir;
use hearth_engine::secrets::KeyFile;
use hearth_model::config::ServerSettings;

use super::output::print;

#[derive(clap::Args)]
pub struct Rotate {
    /// Use the key in this file, and change no file [default: replace the key's file with a new random key]
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
    /// The server's settings [env: HEARTH_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Rotate {
    pub async fn run(self, mut data: DataDir) -> anyhow::Result<()> {
        let settings = ServerSettings::from_file(self.config)?;
        let has_records = settings.database.is_some() || data.database().exists();
        ensure!(has_records, "{} has no database; give the server's --data-dir and --config", data.0.display());
        let claim = data.claim().ok().context("cannot lock the data dir; stop the server, and run this as its user")?;
        let db = Db::connect(&settings.database.unwrap_or_else(|| sqlite_url(&data.database())), &claim.node).await?;

        let key_file = KeyFile::of(&data, settings.master_key_file.as_deref());
        let (new_file, old_file) = match self.to {
            Some(new_file) => {
                key_file.rotate_to(&db, &new_file).await?;
                (new_file, key_file.path)
            }
            None => (key_file.path.clone(), key_file.rotate_in_place(&db).await?),
        };
        db.close().await;

        print(format!("The master key is now {}. Back it up, and start every host with it.\n", new_file.display()))?;
        if old_file != new_file {
            print(format!("Earlier copies of the database need the old key, which is in {}.\n", old_file.display()))?;
        }
        Ok(())
    }
}
