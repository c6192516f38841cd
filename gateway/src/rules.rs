//! The egress rules that an org, a function or a sandbox can have. `policy` combines the three sets into decisions.

use serde::{Deserialize, Serialize};

use crate::credential::Credential;
use crate::pattern::Patterns;
use crate::secret::SESSION_VARIABLE;

// The `[egress]` table. It has plain comments, because doc comments would become part of the API's description.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Egress")]
#[serde(default, deny_unknown_fields, expecting = "a table with `allow`, `deny` or `no_intercept`")]
pub struct EgressLists {
    // The destinations that may be reached. The default allows all.
    pub allow: Patterns,
    // The destinations that may not be reached, even if they are allowed.
    pub deny: Patterns,
    // The destinations whose TLS the gateway never terminates. They get no credentials.
    pub no_intercept: Patterns,
}

impl Default for EgressLists {
    fn default() -> Self {
        Self { allow: Patterns::any(), deny: Patterns::default(), no_intercept: Patterns::default() }
    }
}

/// The rules of one org, function or sandbox. They are stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    pub egress: EgressLists,
    pub credentials: Vec<Credential>,
}

impl Rules {
    /// Fails if these rules would keep `credential` from being injected. It may be an element of `self.credentials`.
    pub fn check(&self, credential: &Credential) -> Result<(), String> {
        let hosts = credential.hosts();
        let mut others = self.credentials.iter().filter(|&other| !std::ptr::eq(other, credential));
        if others.any(|other| other.conflicts_with(credential)) {
            return Err(format!(
                "two credentials for {hosts} have the same header, path and method; narrow or remove one"
            ));
        }
        // A name with `{session}` is compared as it would be for one session.
        let session = Some(SESSION_VARIABLE);
        let sends_secret_of = |plain: &Credential, minting: &Credential| {
            plain.token_kind().is_none() && plain.secret_names(session).any(|name| minting.mints_with(&name, session))
        };
        if self.credentials.iter().any(|other| sends_secret_of(credential, other) || sends_secret_of(other, credential))
        {
            return Err(
                "one credential gets tokens with a secret that another would send as it is; set a second secret".into(),
            );
        }
        if let Some(pattern) = self.egress.no_intercept.0.iter().find(|pattern| pattern.covers(&hosts)) {
            return Err(format!(
                "`no_intercept` has \"{pattern}\", so the credential for {hosts} could never be injected; remove one of them"
            ));
        }
        Ok(())
    }
}
