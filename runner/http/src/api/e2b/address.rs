//! Works out which sandbox, and which port of it, a request to the data plane is for.

use actix_web::dev::RequestHead;

use crate::api::input::text_header;
use crate::route;

/// The port of E2B's envd. A request for this port is for the sandbox's commands and files. Nothing listens on it.
pub const ENVD_PORT: u16 = 49983;
/// How many characters follow `sb-` in a sandbox's id.
const ID_DIGITS: usize = 16;

/// One port of one sandbox.
pub struct SandboxAddress {
    pub sandbox_id: String,
    pub port: u16,
}

impl SandboxAddress {
    /// Returns the address that a request names, or `None` if the request is not for the data plane.
    pub fn of(request: &RequestHead, domain: &str) -> Option<Self> {
        Self::from_host(request, domain).or_else(|| Self::from_headers(request))
    }

    /// Reads a host name of the form `PORT-ID.DOMAIN`.
    fn from_host(request: &RequestHead, domain: &str) -> Option<Self> {
        let label = route::function_by_host(request, domain)?;
        let (port, sandbox_id) = label.split_once('-')?;
        if sandbox_id.strip_prefix("sb-")?.len() != ID_DIGITS {
            return None;
        }
        Some(Self { sandbox_id: sandbox_id.into(), port: port.parse().ok()? })
    }

    /// Reads the headers with which the SDKs name a sandbox when all sandboxes share one URL.
    fn from_headers(request: &RequestHead) -> Option<Self> {
        let sandbox_id = text_header(request, "e2b-sandbox-id")?.into();
        let port = match text_header(request, "e2b-sandbox-port") {
            Some(port) => port.parse().ok()?,
            None => ENVD_PORT,
        };
        Some(Self { sandbox_id, port })
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    fn port_named_by(header: (&str, &str)) -> Option<u16> {
        let request = TestRequest::default().insert_header(header).to_http_request();
        SandboxAddress::of(request.head(), "fn.test").map(|address| address.port)
    }

    #[test]
    fn a_host_names_a_sandbox_only_with_a_port_and_a_whole_id() {
        assert_eq!(port_named_by(("host", "80-sb-0123456789abcdef.fn.test")), Some(80));
        assert_eq!(port_named_by(("host", "80-sb-shop.fn.test")), None);
    }

    #[test]
    fn a_header_without_a_port_means_envd() {
        assert_eq!(port_named_by(("e2b-sandbox-id", "sb-1")), Some(ENVD_PORT));
    }
}
