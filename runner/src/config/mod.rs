//! What users write: `hearth.toml` and the server's settings.

mod detect;
mod egress;
mod function;
mod name;
mod sandbox;
mod server;
#[cfg(test)]
mod tests;
mod text;
pub mod values;

pub use egress::{GatewaySettings, ListsChange, RulesChange};
pub use function::{DEFAULT_LIMITS, FILE as FUNCTION_FILE, Protocol, Settings, read_function};
pub use name::{check_name, check_session_name, is_label, name_from_folder};
pub use sandbox::{SandboxSettings, Timer, Timers};
pub use server::{
    Door, FirecrackerSettings, RuntimeChoice, RuntimeFlags, RuntimeSettings, ServerFlags, ServerSettings,
    StoreSettings, TlsFiles,
};
pub use text::{Text, read_text};
