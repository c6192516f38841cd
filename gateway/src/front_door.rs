//! The route to `http://hearth.internal`, at which a sandbox calls the functions of its org.
//!
//! No egress list applies to it, because the front door checks the function's `[permissions]`. The gateway reads each
//! request on this route, and has the tenant mark it with the sandbox's identity.

use tokio::net::UnixStream;

use crate::destination::{Destination, Host, Scheme};
use crate::gateway::SandboxGateway;
use crate::refusal::Refusal;

pub const FRONT_DOOR_HOST: &str = "hearth.internal";

impl Destination {
    pub(crate) fn is_front_door(&self) -> bool {
        matches!(&self.host, Host::Name(name) if name == FRONT_DOOR_HOST)
    }
}

/// Returns whether the destination is a name beneath the front door's, which someone may expect to name a function.
pub(crate) fn is_beneath(destination: &Destination) -> bool {
    matches!(&destination.host, Host::Name(name) if name.strip_suffix(FRONT_DOOR_HOST).is_some_and(|rest| rest.ends_with('.')))
}

/// Checks the port of a destination on the front door's host, and returns the rule to log.
pub(crate) fn admit(destination: &Destination) -> Result<String, Refusal> {
    if destination.port != Scheme::Http.default_port() {
        return Err(wrong_url());
    }
    Ok("the front door checks `[permissions]`".into())
}

pub(crate) fn wrong_url() -> Refusal {
    Refusal::denied(format!("a function is at http://{FRONT_DOOR_HOST}/fn/NAME, with no TLS and no port"))
}

impl SandboxGateway {
    pub(crate) async fn connect_to_front_door(&self) -> Result<UnixStream, Refusal> {
        let connected = UnixStream::connect(&self.shared.settings.front_door_socket).await;
        connected.map_err(|error| Refusal::upstream_failed(format!("cannot connect to the front door: {error}")))
    }
}
