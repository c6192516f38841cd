//! The description in a snapshot's manifest, from which a host can tell whether it is able to restore the snapshot.

use hearth_link::handshake::{HandshakeError, SUPPORTED_GUESTS};
use hearth_pool::Host;
use hearth_runtime::Fingerprint;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The guest in a snapshot, and the host that took the snapshot. This is a stored format.
#[derive(Serialize, Deserialize)]
pub struct About {
    guest_version: u16,
    #[serde(flatten)]
    fingerprint: Fingerprint,
}

impl About {
    /// Describes a snapshot that `host` takes of a sandbox which runs on `toolkit`.
    pub fn new(host: &Host, toolkit: &str, guest_version: u16) -> Self {
        let fingerprint = Fingerprint { build: toolkit.into(), ..host.runtime().fingerprint().clone() };
        Self { guest_version, fingerprint }
    }

    /// Returns the fingerprint of the host that took a snapshot, or `None` if `about` is not a snapshot's.
    pub fn fingerprint(about: &Value) -> Option<Fingerprint> {
        Self::deserialize(about).ok().map(|about| about.fingerprint)
    }

    /// Returns the version of the snapshot's guest if `host` can restore it with `toolkit`, or else why it cannot.
    pub fn check(about: &Value, host: &Host, toolkit: &str) -> Result<u16, String> {
        let Self { guest_version, fingerprint } = Self::deserialize(about).map_err(|error| error.to_string())?;
        if !SUPPORTED_GUESTS.contains(&guest_version) {
            return Err(HandshakeError::Unsupported(guest_version).to_string());
        }
        match fingerprint.mismatch(&Self::new(host, toolkit, guest_version).fingerprint) {
            Some(cause) => Err(cause),
            None => Ok(guest_version),
        }
    }
}
