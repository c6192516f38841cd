//! The `[permissions]` table of `hearth.toml`, which says what a function's sandboxes may call at `hearth.internal`.

use hearth_templates::project::{ConfigError, Text};
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::name::check_name;

/// The entry of `invoke` that stands for the function itself.
const SELF: &str = "self";
const MAX_FUNCTIONS: usize = 64;

/// What a function's sandboxes may call. This is stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Permissions {
    /// The names of functions of the same org, or `self`.
    pub invoke: Vec<String>,
    /// Whether a sandbox may name any session. Otherwise a session may name only its own, and other sandboxes none.
    pub sessions: bool,
}

impl Permissions {
    /// Returns whether the function `caller`, which has these permissions, may call the function `target`.
    pub fn may_invoke(&self, caller: &str, target: &str) -> bool {
        self.invoke.iter().any(|name| if name == SELF { target == caller } else { target == name })
    }

    /// Returns the names of the other functions that may be called.
    pub fn other_functions(&self) -> impl Iterator<Item = &String> {
        self.invoke.iter().filter(|name| *name != SELF)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [permissions] table")]
pub(super) struct PermissionsTable {
    invoke: Vec<Spanned<String>>,
    sessions: bool,
}

impl PermissionsTable {
    pub fn resolve(&self, text: &Text) -> Result<Permissions, ConfigError> {
        if let Some(name) = self.invoke.get(MAX_FUNCTIONS) {
            return Err(text.error_in(name, format!("`invoke` lists up to {MAX_FUNCTIONS} functions")));
        }
        let mut invoke = Vec::new();
        for name in &self.invoke {
            check_name(name.get_ref()).map_err(|cause| {
                text.error_in(name, format!("`invoke` lists functions by name, or \"self\"; {cause}"))
            })?;
            invoke.push(name.get_ref().clone());
        }
        Ok(Permissions { invoke, sessions: self.sessions })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn self_stands_for_the_caller_alone() {
        let permissions = Permissions { invoke: vec!["self".into(), "tool".into()], sessions: false };
        let may_call = |target| permissions.may_invoke("bot", target);
        assert_eq!(["bot", "tool", "self", "other"].map(may_call), [true, true, false, false]);
    }
}
