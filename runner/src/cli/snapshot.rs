//! `hearth snapshot` lists and deletes snapshots. `hearth sandbox snapshot` takes them.

use super::client::{Client, encoded};
use super::output::{Format, columns};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List snapshots, including automatic snapshots
    #[command(visible_alias = "ls")]
    List(Format),
    /// Delete a snapshot, by id or name
    Rm {
        /// The snapshot's id or name
        id: String,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let list = client.get_all("/v1/snapshots?").await?;
                format.show(&list, || {
                    columns(&list, ["id", "kind", "name", "automatic", "sandbox", "stored_bytes", "created_at"])
                })
            }
            Self::Rm { id } => client.delete(&format!("/v1/snapshots/{}", encoded(&id))).await,
        }
    }
}
