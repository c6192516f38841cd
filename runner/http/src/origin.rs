//! Where a request came from: its own connection, or the one on which another host took it.

use std::any::Any;
use std::net::IpAddr;

use actix_web::HttpRequest;
use actix_web::dev::Extensions;
use serde::{Deserialize, Serialize};

/// It is read only on the listener for other hosts.
pub const HEADER: &str = "hearth-origin";

/// In the data of that listener's routes.
pub struct FromHost;

/// The connection is on the control socket.
struct LocalPeer {
    is_admitted: bool,
}

pub fn note_peer(connection: &dyn Any, data: &mut Extensions) {
    if let Some(socket) = connection.downcast_ref::<tokio::net::UnixStream>() {
        let is_admitted =
            socket.peer_cred().is_ok_and(|peer| [0, rustix::process::geteuid().as_raw()].contains(&peer.uid()));
        data.insert(LocalPeer { is_admitted });
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub address: Option<IpAddr>,
    pub is_secure: bool,
    /// On a control socket: whether the caller's account is admitted.
    pub is_admitted: Option<bool>,
    /// How often it has been passed on.
    pub hops: u8,
}

impl Origin {
    pub fn of(request: &HttpRequest) -> Self {
        if request.app_data::<FromHost>().is_some() {
            let told = request.headers().get(HEADER).and_then(|json| serde_json::from_slice(json.as_bytes()).ok());
            return told.unwrap_or_default();
        }
        Self {
            address: request.peer_addr().map(|address| address.ip().to_canonical()),
            is_secure: request.app_config().secure(),
            is_admitted: request.conn_data::<LocalPeer>().map(|peer| peer.is_admitted),
            hops: 0,
        }
    }

    pub fn passed_on(self) -> String {
        serde_json::json!(Self { hops: self.hops.saturating_add(1), ..self }).to_string()
    }
}
