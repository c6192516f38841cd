//! The command-line flags that override the server's settings.
//!
//! Doc comments in this file become the text of `--help`.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Debug, Default, clap::Args)]
pub struct ServerFlags {
    #[command(flatten)]
    pub runtime: RuntimeFlags,
    /// Where functions and /v1 are served [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Where the dashboard and /metrics are served [default: 127.0.0.1:8081]
    #[arg(long, value_name = "ADDR")]
    pub admin_listen: Option<String>,
}

// These flags are also taken by commands that need a runtime but do not serve.
#[derive(Debug, Default, clap::Args)]
pub struct RuntimeFlags {
    /// A TOML file of server settings [env: HEARTH_CONFIG]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// What isolates sandboxes [default: auto]
    #[arg(long, value_enum)]
    pub runtime: Option<RuntimeChoice>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RuntimeChoice {
    Auto,
    Gvisor,
    Firecracker,
}
