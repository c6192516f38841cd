//! The arguments and the output of `hearth migrate`. The work is done in [`crate::migration`].

use std::path::PathBuf;

use bytesize::ByteSize;
use hearth_engine::data_dir::DataDir;
use hearth_model::config::{Bucket, ServerSettings, StoreSettings};

use super::output::Format;
use crate::migration::migrate;

#[derive(clap::Args)]
pub struct Migrate {
    /// An empty PostgreSQL database
    #[arg(long, value_name = "URL", env = "HEARTH_TO_DATABASE", hide_env_values = true, value_parser = postgres_url)]
    to_database: String,
    /// s3://BUCKET/PREFIX; credentials come from AWS's usual chain
    #[arg(long, value_name = "URL", value_parser = |url: &str| Bucket::try_from(url.to_owned()))]
    to_store: Bucket,
    /// The endpoint of a store other than AWS
    #[arg(long, value_name = "URL")]
    to_endpoint: Option<reqwest::Url>,
    /// The server's current settings [env: HEARTH_CONFIG]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn postgres_url(text: &str) -> Result<String, &'static str> {
    let is_postgres = text.starts_with("postgres://") || text.starts_with("postgresql://");
    if is_postgres { Ok(text.into()) } else { Err("it must begin with postgres://") }
}

impl Migrate {
    pub async fn run(self, data: DataDir) -> anyhow::Result<()> {
        let settings = ServerSettings::from_file(self.config)?;
        let endpoint = self.to_endpoint.map(|url| url.as_str().trim_end_matches('/').into());
        // A migration unpacks no snapshots, so it needs no cache.
        let store = StoreSettings { bucket: Some(self.to_store), endpoint, cache_bytes: 0 };
        let copied = migrate(data, settings, &self.to_database, &store).await?;
        self.format.show(&serde_json::to_value(&copied)?, || {
            format!(
                "Copied and checked {} rows and {} objects ({}).\nNow set `database`, `store.url` and any `store.endpoint` to these, and start the \
                 server. Other hosts need the same, and its master key.\n",
                copied.rows,
                copied.objects,
                ByteSize(copied.bytes)
            )
        })
    }
}
