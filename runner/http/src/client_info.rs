//! Says where a request came from. For a forwarded request, this describes the connection on which the first host
//! received it, and not the connection between the hosts.

use std::any::Any;
use std::net::IpAddr;

use actix_web::HttpRequest;
use actix_web::dev::{Extensions, RequestHead};
use hearth_engine::calls::{CALLER_HEADER, SandboxCaller};
use serde::{Deserialize, Serialize};

/// The header that carries a [`ClientInfo`] to another host. It is trusted only on the listener for other hosts.
pub const HEADER: &str = "hearth-origin";
const ROOT_UID: u32 = 0;

/// Marks the app data of the listener for other hosts. Every request on that listener has been forwarded.
pub struct ClusterListener;

/// Marks the app data of the listener for `hearth.internal`, to which only the gateway sends requests.
pub struct InternalListener;

/// Marks the data of a connection to a Unix socket, such as the control socket.
struct ControlSocketPeer {
    /// Whether the peer runs as root or as the server's own account.
    is_admitted: bool,
}

/// Checks the account of a new connection's peer, if the connection is to the control socket.
pub fn on_connect(connection: &dyn Any, data: &mut Extensions) {
    if let Some(socket) = connection.downcast_ref::<tokio::net::UnixStream>() {
        let admitted_uids = [ROOT_UID, rustix::process::geteuid().as_raw()];
        let is_admitted = socket.peer_cred().is_ok_and(|peer| admitted_uids.contains(&peer.uid()));
        data.insert(ControlSocketPeer { is_admitted });
    }
}

/// What is known about the caller's connection. Hosts send this to each other as JSON, so the field names are fixed.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ClientInfo {
    /// This is `None` on the control socket.
    pub address: Option<IpAddr>,
    /// Whether the connection uses TLS.
    pub is_secure: bool,
    /// Whether the caller's account may use the control socket. This is `None` on any other listener.
    pub is_admitted: Option<bool>,
    /// How many times the request has been forwarded.
    pub hops: u8,
    /// This is set if a sandbox has sent the request to `hearth.internal`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandbox: Option<Box<SandboxCaller>>,
}

impl ClientInfo {
    pub fn of(request: &HttpRequest) -> Self {
        if request.app_data::<ClusterListener>().is_some() {
            return Self::of_forwarded(request.head());
        }
        let is_admitted = request.conn_data::<ControlSocketPeer>().map(|peer| peer.is_admitted);
        if is_admitted.is_some() && request.app_data::<InternalListener>().is_some() {
            // The gateway runs as the server's own account, but the sandbox must not get that account's rights.
            let header = request.headers().get(CALLER_HEADER).filter(|_| is_admitted == Some(true));
            return match header.and_then(|json| serde_json::from_slice(json.as_bytes()).ok()) {
                Some(sandbox) => Self { sandbox: Some(sandbox), ..Self::default() },
                None => Self { is_admitted: Some(false), ..Self::default() },
            };
        }
        Self {
            address: request.peer_addr().map(|address| address.ip().to_canonical()),
            is_secure: request.app_config().secure(),
            is_admitted,
            hops: 0,
            sandbox: None,
        }
    }

    /// Reads what the forwarding host has said of a request. Call this only on the listener for other hosts.
    pub fn of_forwarded(request: &RequestHead) -> Self {
        let Some(json) = request.headers.get(HEADER) else { return Self::default() };
        serde_json::from_slice(json.as_bytes()).unwrap_or_default()
    }

    /// Returns the value of [`HEADER`] for the next host, which counts one more hop.
    pub fn into_header_value(self) -> String {
        serde_json::json!(Self { hops: self.hops.saturating_add(1), ..self }).to_string()
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    fn forwarded_request() -> TestRequest {
        let operator = ClientInfo { is_admitted: Some(true), ..ClientInfo::default() };
        TestRequest::get().insert_header((HEADER, operator.into_header_value()))
    }

    #[test]
    fn the_header_is_ignored_at_the_front_door() {
        assert_eq!(ClientInfo::of(&forwarded_request().to_http_request()).is_admitted, None);
    }

    #[test]
    fn forwarding_counts_a_hop() {
        assert_eq!(ClientInfo::of(&forwarded_request().app_data(ClusterListener).to_http_request()).hops, 1);
    }
}
