//! Decides which of a caller's headers a sandbox sees, and adds the `X-Forwarded-*` headers of a reverse proxy.

use std::net::{IpAddr, SocketAddr};

use actix_web::HttpRequest;
use actix_web::http::header as actix_header;
use hearth_engine::calls::DEPTH_HEADER;
use hearth_engine::telemetry::traces;
use hearth_model::config::RoutingConfig;
use hearth_pool::SOURCE_IP_HEADER;
use hyper::header::{HeaderMap, HeaderValue};
use tracing::Span;

use crate::client_info::ClientInfo;
use crate::{auth, headers, route};

/// Room for the headers that Hearth adds, so that the map does not have to grow.
const ADDED_HEADERS: usize = 10;

/// What the headers for a sandbox are made from.
#[derive(Clone, Copy)]
pub struct HeaderSource<'a> {
    pub request: &'a HttpRequest,
    pub routing: &'a RoutingConfig,
    /// The part of the caller's path that the sandbox does not see.
    pub prefix: &'a str,
    /// The span whose trace context the sandbox is given.
    pub span: &'a Span,
}

impl HeaderSource<'_> {
    /// Returns the headers that are the same in every attempt. They include no Hearth key, and none of the
    /// caller's own `Hearth-*` headers.
    pub fn sandbox_headers(&self) -> HeaderMap {
        let client = ClientInfo::of(self.request);
        let host = route::authority(self.request.head()).filter(|host| !host.is_empty()).unwrap_or("localhost");

        let mut outgoing = HeaderMap::with_capacity(self.request.headers().len() + ADDED_HEADERS);
        headers::set(&mut outgoing, "host", host);
        self.copy_caller_headers(&client, &mut outgoing);
        headers::join_cookies(self.request, &mut outgoing);
        traces::inject(self.span, &mut outgoing);
        self.set_x_forwarded(&client, host, &mut outgoing);
        if let Some(caller) = &client.sandbox {
            headers::set(&mut outgoing, "hearth-caller", &caller.function);
            if let Some(session) = &caller.session {
                headers::set(&mut outgoing, "hearth-caller-session", session);
            }
            outgoing.insert(DEPTH_HEADER, caller.chain.depth.into());
        }
        outgoing
    }

    fn copy_caller_headers(&self, client: &ClientInfo, outgoing: &mut HeaderMap) {
        let incoming = self.request.headers();
        let connection: Vec<&[u8]> =
            incoming.get_all(actix_header::CONNECTION).map(actix_header::HeaderValue::as_bytes).collect();
        let is_trusted_proxy = client.address.is_some_and(|address| self.is_trusted(address));

        for (name, value) in incoming {
            let name = name.as_str();
            let value = value.as_bytes();
            // actix has already answered `Expect`, and `Host` is set separately.
            let is_for_this_hop = headers::HOP_BY_HOP.contains(&name)
                || ["expect", "host"].contains(&name)
                || headers::lists_contain(connection.iter().copied(), name);
            let is_dropped = is_for_this_hop
                || is_reserved(name)
                || (!is_trusted_proxy && is_set_by_proxies(name))
                || auth::key_in(name, value).is_some();
            if !is_dropped {
                headers::copy_to_request(outgoing, name, value);
            }
        }
    }

    fn is_trusted(&self, address: IpAddr) -> bool {
        self.routing.trusted_proxies.iter().any(|range| range.contains(&address))
    }

    /// Sets the `X-Forwarded-*` headers. Any that `outgoing` already has came from a trusted proxy, and are built upon.
    fn set_x_forwarded(&self, client: &ClientInfo, host: &str, outgoing: &mut HeaderMap) {
        let address = match client.address {
            Some(address) => address.to_string(),
            // A caller on the control socket has no address, and is on this host.
            None => "127.0.0.1".into(),
        };
        let mut chain = headers::values(outgoing, "x-forwarded-for");
        let source_ip = find_source_ip(&chain, |address| self.is_trusted(address));
        chain.push(address.as_bytes());
        let chain = chain.join(&b", "[..]);
        headers::set(outgoing, "x-forwarded-for", chain);
        if let Some(source_ip) = source_ip {
            headers::set(outgoing, SOURCE_IP_HEADER, source_ip.to_string());
        }

        let outer_prefix = outgoing.get("x-forwarded-prefix").map(HeaderValue::as_bytes).unwrap_or_default();
        let prefix = [outer_prefix, self.prefix.as_bytes()].concat();
        if !prefix.is_empty() {
            headers::set(outgoing, "x-forwarded-prefix", prefix);
        }

        if !outgoing.contains_key("x-forwarded-host") {
            headers::set(outgoing, "x-forwarded-host", host);
        }
        if !outgoing.contains_key("x-forwarded-proto") {
            headers::set(outgoing, "x-forwarded-proto", if client.is_secure { "https" } else { "http" });
        }
    }
}

/// Returns the caller's address from the `X-Forwarded-For` headers of a trusted proxy. That is the last entry which is
/// not a trusted proxy itself, because the caller may have written the entries before it.
fn find_source_ip(forwarded_for: &[&[u8]], is_trusted: impl Fn(IpAddr) -> bool) -> Option<IpAddr> {
    let entries = forwarded_for.iter().flat_map(|list| list.split(|&byte| byte == b','));
    let mut source_ip = None;
    for address in entries.rev().map_while(parse_address) {
        source_ip = Some(address);
        if !is_trusted(address) {
            break;
        }
    }
    source_ip
}

/// Some proxies write a port after the address.
fn parse_address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?.trim();
    let address = text.parse().or_else(|_| text.parse().map(|with_port: SocketAddr| with_port.ip()));
    Some(address.ok()?.to_canonical())
}

/// Returns whether only Hearth may set this header. Underscores count too, because servers that follow CGI read
/// `Hearth_Trigger` as `Hearth-Trigger`.
pub fn is_reserved(name: &str) -> bool {
    name.starts_with("hearth-") || name.starts_with("hearth_")
}

/// Returns whether this is `Forwarded` or `X-Forwarded-*`, spelled with hyphens or underscores.
fn is_set_by_proxies(name: &str) -> bool {
    // Checking the first letter spares most headers the allocation.
    name == "forwarded" || (name.starts_with('x') && name.replace('_', "-").starts_with("x-forwarded-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only loopback addresses are trusted here.
    fn source_ip(forwarded_for: &str) -> Option<String> {
        find_source_ip(&[forwarded_for.as_bytes()], |address| address.is_loopback()).map(|address| address.to_string())
    }

    #[test]
    fn the_caller_is_the_last_entry_that_is_no_trusted_proxy() {
        assert_eq!(source_ip("192.0.2.1, 192.0.2.2, 127.0.0.5").unwrap(), "192.0.2.2");
    }

    #[test]
    fn a_caller_inside_the_trusted_range_is_the_first_entry() {
        assert_eq!(source_ip("127.0.0.4, 127.0.0.5").unwrap(), "127.0.0.4");
    }

    #[test]
    fn an_entry_may_have_a_port() {
        assert_eq!(source_ip("[2001:db8::1]:4711").unwrap(), "2001:db8::1");
    }

    #[test]
    fn nothing_before_an_entry_that_is_no_address_is_believed() {
        assert_eq!(source_ip("192.0.2.1, unknown"), None);
    }

    #[test]
    fn an_underscore_does_not_hide_a_reserved_header() {
        assert!(is_reserved("hearth_trigger"));
        assert!(!is_reserved("hearthstone"));
    }

    #[test]
    fn an_underscore_does_not_hide_a_proxy_header() {
        assert!(is_set_by_proxies("x_forwarded-for"));
        assert!(!is_set_by_proxies("x-request-id"));
    }
}
