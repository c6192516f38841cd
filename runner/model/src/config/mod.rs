//! The settings that users write, and the checks on them.
//!
//! There are three kinds of file: a function's `hearth.toml` ([`Project`]), a template's recipe ([`Recipe`]), and the
//! server's settings ([`ServerSettings`]).
//!
//! Most tables have two types. A private `...Table` or `...File` mirrors the TOML, with optional fields. Its `resolve`
//! method checks it, fills in the defaults, and returns the public type that the rest of the server reads. Public types
//! that derive `Serialize` are stored as JSON, so their field names must not change.

mod function;
mod name;
mod permissions;
mod recipe;
mod rules_change;
mod sandbox;
mod schedule;
mod schemas;
mod server;
mod session_name;
mod toml_file;
mod triggers;
pub mod values;
mod webhook;

pub use function::{DEFAULT_LIMITS, FUNCTION_FILE, Project, Protocol, Settings};
pub use name::{TemplateRef, check_name, check_session_name, check_user, is_label, name_from_folder};
pub use permissions::Permissions;
pub use recipe::{BaseImage, Recipe};
pub use rules_change::{ListsChange, RulesChange};
pub use sandbox::{
    AtEnd, CopyOf, Durable, Repository, SandboxSettings, Term, Timer, Timers, Upgrade, default_background_millis,
};
pub use schedule::Schedule;
pub use server::{
    AcmeSettings, Bucket, CertificateSource, ClusterSettings, FirecrackerSettings, GatewaySettings, GvisorSettings,
    LogFormat, RoutingConfig, RuntimeChoice, RuntimeFlags, RuntimeSettings, ServerFlags, ServerSettings, StoreSettings,
    TlsFiles, TraceSettings,
};
pub use session_name::{NamePart, parse_session_entry};
pub use toml_file::parse_toml;
pub use triggers::Retry;
pub use webhook::{Algorithm, Encoding, PlainHmac, Reply, Scheme, Webhook};
