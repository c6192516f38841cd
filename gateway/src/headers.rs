//! The headers that end at the gateway.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};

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

/// With one of these, a server may act on another host, path or method than the one that a rule has matched.
const ROUTING: [&str; 6] = ["forwarded", "via", "x-host", "x-http-method", "x-real-ip", "x-rewrite-url"];
const ROUTING_PREFIXES: [&str; 4] = ["x-forwarded-", "x-original-", "x-envoy-", "x-override-"];
const ROUTING_SUFFIXES: [&str; 3] = ["-method-override", "-host-override", "-url-override"];

fn is_routing(name: &HeaderName) -> bool {
    // CGI and its heirs cannot tell the two apart.
    let name = name.as_str().replace('_', "-");
    ROUTING.contains(&&*name)
        || ROUTING_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || ROUTING_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

pub(crate) fn may_carry_a_credential(name: &HeaderName) -> bool {
    let framing = [header::HOST, header::CONTENT_LENGTH, header::ACCEPT_ENCODING, header::EXPECT];
    !(HOP_BY_HOP.contains(&name.as_str()) || framing.contains(name) || is_routing(name))
}

/// The items of all lines of a header that is a list.
pub(crate) fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

pub(crate) fn lists(headers: &HeaderMap, name: HeaderName, word: &str) -> bool {
    items(headers, name).any(|item| item.eq_ignore_ascii_case(word.as_bytes()))
}

pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<_> =
        items(headers, header::CONNECTION).filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
    // A length beside a transfer coding has not framed the body.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub(crate) fn remove_routing(headers: &mut HeaderMap) {
    for name in headers.keys().filter(|name| is_routing(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Leaves what the next hop needs, whichever version of HTTP it speaks. `Host` is made again from the target.
pub(crate) fn prepare_request(headers: &mut HeaderMap, is_websocket: bool) {
    let takes_trailers = lists(headers, header::TE, "trailers");
    remove_hop_by_hop(headers);
    headers.remove(header::HOST);
    headers.remove(header::EXPECT);
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if is_websocket {
        ask_for_websocket(headers);
    }
    let cookies: Vec<_> = headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

pub(crate) fn ask_for_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}
