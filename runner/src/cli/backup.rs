//! The arguments and the output of `hearth backup` and `hearth restore`. The work is done in [`crate::backup`].

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use hearth_engine::data_dir::DataDir;
use hearth_model::config::ServerSettings;

use super::output::Format;
use crate::backup::{self, Contents};

#[derive(clap::Args)]
pub struct Backup {
    /// The file to create. It holds the master key, so keep it secret
    #[arg(value_parser = parse_file)]
    file: PathBuf,
    /// The server's settings [env: HEARTH_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Restore {
    /// A file that `hearth backup` wrote
    #[arg(value_parser = parse_file)]
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

fn parse_file(name: &str) -> Result<PathBuf, &'static str> {
    if name == "-" { Err("it must be a file, and not a pipe") } else { Ok(name.into()) }
}

fn show(format: Format, contents: &Contents, from: &Path, to: &Path) -> anyhow::Result<()> {
    let objects = contents.objects;
    let size = ByteSize(contents.bytes);
    let from = from.display();
    let to = to.display();
    let text = || format!("Copied the records, the keys and {objects} objects ({size}) from {from} to {to}\n");
    format.show(&serde_json::to_value(contents)?, text)
}

impl Backup {
    /// Writes the backup. If `HEARTH_URL` is set, the user probably means a remote server, so `--data-dir` is required.
    pub async fn run(self, data: DataDir, has_data_dir_flag: bool) -> anyhow::Result<()> {
        anyhow::ensure!(
            has_data_dir_flag || std::env::var_os("HEARTH_URL").is_none_or(|url| url.is_empty()),
            "a backup reads a data dir, and cannot use HEARTH_URL; run it on the server's host, with --data-dir"
        );
        let contents = backup::back_up(&data, &ServerSettings::from_file(self.config)?, &self.file).await?;
        show(self.format, &contents, &data.0, &self.file)
    }
}

impl Restore {
    pub async fn run(self, data: DataDir) -> anyhow::Result<()> {
        show(self.format, &backup::restore(&data, &self.file).await?, &self.file, &data.0)
    }
}
