//! What a snapshot's manifest says of the host that took it.

use hearth_link::handshake::{HandshakeError, SUPPORTED_GUESTS};
use hearth_pool::Host;
use hearth_runtime::Fingerprint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize, Deserialize)]
pub struct About {
    guest_version: u16,
    #[serde(flatten)]
    fingerprint: Fingerprint,
}

impl About {
    pub fn new(host: &Host, toolkit: &str, guest_version: u16) -> Self {
        Self {
            guest_version,
            fingerprint: Fingerprint { build: toolkit.into(), ..host.runtime().fingerprint().clone() },
        }
    }

    pub fn fingerprint(about: &Value) -> Option<Fingerprint> {
        Self::deserialize(about).ok().map(|about| about.fingerprint)
    }

    /// Fails, with the cause, if this host cannot restore such a snapshot with that toolkit. Otherwise gives its guest's version.
    pub fn check(about: &Value, host: &Host, toolkit: &str) -> Result<u16, String> {
        let Self { guest_version, fingerprint } = Self::deserialize(about).map_err(|error| error.to_string())?;
        if !SUPPORTED_GUESTS.contains(&guest_version) {
            return Err(HandshakeError::Unsupported(guest_version).to_string());
        }
        fingerprint.mismatch(&Self::new(host, toolkit, guest_version).fingerprint).map_or(Ok(guest_version), Err)
    }
}
