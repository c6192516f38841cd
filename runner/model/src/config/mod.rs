//! What users write: `hearth.toml`, recipes, and the server's settings.

mod cluster;
mod egress;
mod function;
mod lambda;
mod name;
mod observability;
mod recipe;
mod sandbox;
mod schedule;
mod schemas;
mod server;
#[cfg(test)]
mod tests;
mod toml_file;
mod triggers;
pub mod values;
mod variables;
mod webhook;

pub use cluster::ClusterSettings;
pub use egress::{GatewaySettings, ListsChange, RulesChange};
pub use function::{DEFAULT_LIMITS, FILE as FUNCTION_FILE, Project, Protocol, Settings};
pub use name::{TemplateRef, check_name, check_session_name, is_label, name_from_folder};
pub use observability::{LogFormat, TraceSettings};
pub use recipe::{Recipe, Source};
pub use sandbox::{AtEnd, SandboxSettings, Term, Timer, Timers};
pub use schedule::Schedule;
pub use server::{
    Bucket, FirecrackerSettings, GvisorSettings, RoutingConfig, RuntimeChoice, RuntimeFlags, RuntimeSettings,
    ServerFlags, ServerSettings, StoreSettings, TlsFiles,
};
pub use toml_file::parse_toml;
pub use webhook::{Algorithm, Encoding, PlainHmac, Scheme, Webhook};
