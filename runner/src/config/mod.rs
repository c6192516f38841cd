//! What users write: `hearth.toml`, recipes, and the server's settings.

mod cluster;
mod detect;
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
mod steps;
#[cfg(test)]
mod tests;
mod text;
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
    Bucket, Door, FirecrackerSettings, GvisorSettings, RuntimeChoice, RuntimeFlags, RuntimeSettings, ServerFlags,
    ServerSettings, StoreSettings, TlsFiles,
};
pub use steps::{BuildFile, FileContent, Step};
pub use text::{Text, read_text};
pub use webhook::{Algorithm, Encoding, PlainHmac, Scheme, Webhook};
