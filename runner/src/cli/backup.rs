//! `hearth backup` and `hearth restore`.

use std::path::PathBuf;

use hearth_pool::format_size;

use super::output::Format;
use crate::backup::{self, Contents};
use crate::config::ServerSettings;
use crate::data_dir::DataDir;

#[derive(clap::Args)]
pub struct Backup {
    /// A new file. It holds the master key, so guard it
    file: PathBuf,
    /// The server's settings [env: HEARTH_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Restore {
    /// What `hearth backup` wrote
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

fn show(format: Format, done: &str, contents: &Contents, place: &std::path::Path) -> anyhow::Result<()> {
    let (objects, size) = (contents.objects, format_size(contents.bytes));
    let text = || format!("{done} the records, the keys and {objects} objects ({size}) to {}\n", place.display());
    format.show(&serde_json::to_value(contents)?, text)
}

impl Backup {
    pub async fn run(self, data: DataDir) -> anyhow::Result<()> {
        let contents = backup::back_up(&data, &ServerSettings::from_file(self.config)?, &self.file).await?;
        show(self.format, "Wrote", &contents, &self.file)
    }
}

impl Restore {
    pub async fn run(self, data: DataDir) -> anyhow::Result<()> {
        show(self.format, "Restored", &backup::restore(&data, &self.file).await?, &data.0)
    }
}
