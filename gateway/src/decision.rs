//! The entries of a sandbox's egress log. A [`Decision`] records what the gateway did with one connection or request,
//! and its [`Outcome`] is also the error code that a refused sandbox sees.
//!
//! Doc comments on these types and their fields appear in the API's description.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Decision {
    pub destination: String,
    /// The method and the path, where the gateway has read them.
    pub request: Option<String>,
    /// The rule that decided, or the cause of a refusal.
    pub rule: String,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    // The traffic was forwarded without a credential.
    Allowed,
    // The request was forwarded with a credential.
    Injected,
    // A policy or a limit forbids the traffic.
    EgressDenied,
    // The secret of a required credential could not be used.
    CredentialUnavailable,
    // A credential's `limit` has been reached.
    Overloaded,
    // The destination could not be reached, or its response was unusable.
    UpstreamFailed,
}

impl Outcome {
    pub const ALL: [Self; 6] = [
        Self::Allowed,
        Self::Injected,
        Self::EgressDenied,
        Self::CredentialUnavailable,
        Self::Overloaded,
        Self::UpstreamFailed,
    ];

    /// Returns the name that logs, metrics and the `Hearth-Error` header use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Injected => "injected",
            Self::EgressDenied => "egress_denied",
            Self::CredentialUnavailable => "credential_unavailable",
            Self::Overloaded => "overloaded",
            Self::UpstreamFailed => "upstream_failed",
        }
    }
}
