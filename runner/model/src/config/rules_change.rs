//! Changes that the API makes to the egress rules of an existing sandbox.

use std::collections::BTreeMap;

use hearth_gateway::{Credential, MAX_CREDENTIALS, Patterns};
use serde::Deserialize;

use super::sandbox::SandboxSettings;

// The new lists of hosts in a request's body. A doc comment here would appear in the API's description.
#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `allow`, `deny` or `no_intercept`")]
pub struct ListsChange {
    pub allow: Option<Patterns>,
    pub deny: Option<Patterns>,
    pub no_intercept: Option<Patterns>,
}

/// A change to a sandbox's rules. Each part that is given replaces the old one whole.
#[derive(Default)]
pub struct RulesChange {
    pub lists: ListsChange,
    pub credentials: Option<Vec<Credential>>,
    pub own_secrets: Option<BTreeMap<String, String>>,
}

impl RulesChange {
    /// Changes `settings`, and then checks the result. After an error, the caller must discard `settings`.
    pub fn apply(self, settings: &mut SandboxSettings) -> Result<(), String> {
        let rules = &mut settings.rules;
        replace_if_given(&mut rules.egress.allow, self.lists.allow);
        replace_if_given(&mut rules.egress.deny, self.lists.deny);
        replace_if_given(&mut rules.egress.no_intercept, self.lists.no_intercept);
        replace_if_given(&mut rules.credentials, self.credentials);
        replace_if_given(&mut settings.own_secrets, self.own_secrets);

        if rules.credentials.len() > MAX_CREDENTIALS {
            return Err(format!("there may be up to {MAX_CREDENTIALS} credentials"));
        }
        for credential in &rules.credentials {
            rules.check(credential)?;
        }
        Ok(())
    }
}

fn replace_if_given<T>(current: &mut T, new: Option<T>) {
    if let Some(new) = new {
        *current = new;
    }
}
