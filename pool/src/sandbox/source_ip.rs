//! Finds the caller's address in a request's headers, for the protocols that have a field for it.

use hyper::HeaderMap;

/// Holds the caller's address if the request has come through a trusted proxy.
pub const SOURCE_IP_HEADER: &str = "hearth-source-ip";

/// Returns "" for a request that Hearth has made by itself.
pub(super) fn source_ip(headers: &HeaderMap) -> &str {
    let list = headers.get(SOURCE_IP_HEADER).or_else(|| headers.get("x-forwarded-for"));
    let last_entry = list.and_then(|list| list.as_bytes().rsplit(|&byte| byte == b',').next());
    str::from_utf8(last_entry.unwrap_or_default().trim_ascii()).unwrap_or_default()
}
