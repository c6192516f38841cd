//! Removes and rewrites the headers that the gateway must not forward as they are: those that describe only one
//! connection, and those that could redirect a request which carries a credential.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

/// The headers that apply to a single connection, and so end at a proxy.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// Routing headers can make a server act on another host, path or method than the one that a credential has matched.
const ROUTING: [&str; 6] = ["forwarded", "via", "x-host", "x-http-method", "x-real-ip", "x-rewrite-url"];
const ROUTING_PREFIXES: [&str; 4] = ["x-forwarded-", "x-original-", "x-envoy-", "x-override-"];
const ROUTING_SUFFIXES: [&str; 3] = ["-method-override", "-host-override", "-url-override"];

fn is_routing(name: &HeaderName) -> bool {
    // CGI and the interfaces derived from it treat `_` and `-` in a name alike.
    let name = name.as_str().replace('_', "-");
    ROUTING.contains(&name.as_str())
        || ROUTING_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || ROUTING_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Returns whether a credential may set a header. Headers that frame or route a request are ruled out.
pub(crate) fn may_carry_a_credential(name: &HeaderName) -> bool {
    let framing = [header::HOST, header::CONTENT_LENGTH, header::ACCEPT_ENCODING, header::EXPECT];
    !(HOP_BY_HOP.contains(&name.as_str()) || framing.contains(name) || is_routing(name))
}

/// Returns the items of a comma-separated header, from all of its lines.
pub(crate) fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// Returns whether a comma-separated header has an item, in upper or lower case.
pub(crate) fn has_item(headers: &HeaderMap, name: HeaderName, wanted: &str) -> bool {
    items(headers, name).any(|item| item.eq_ignore_ascii_case(wanted.as_bytes()))
}

/// Removes the standard hop-by-hop headers, and those that `Connection` names.
pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named_by_connection: Vec<_> =
        items(headers, header::CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
    // A transfer coding overrides `Content-Length`, so the length may be false and must not be forwarded.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named_by_connection.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub(crate) fn remove_routing(headers: &mut HeaderMap) {
    let routing: Vec<_> = headers.keys().filter(|name| is_routing(name)).cloned().collect();
    for name in routing {
        headers.remove(name);
    }
}

/// Makes a request's headers fit for the upstream server, whichever version of HTTP it speaks. The hop-by-hop headers
/// and `Expect` are removed, except for `TE: trailers` and a WebSocket's upgrade. `Host` is removed too, because the
/// HTTP client sets it from the URI.
pub(crate) fn prepare_request(headers: &mut HeaderMap, is_websocket: bool) {
    let accepts_trailers = has_item(headers, header::TE, "trailers");
    remove_hop_by_hop(headers);
    headers.remove(header::HOST);
    headers.remove(header::EXPECT);

    if accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if is_websocket {
        add_websocket_upgrade(headers);
    }
    join_cookies(headers);
}

/// Joins all `Cookie` lines. HTTP/2 may split the header, but HTTP/1 allows only one line.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

/// Adds the two hop-by-hop headers that ask for a WebSocket, or accept one.
pub(crate) fn add_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}
