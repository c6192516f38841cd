//! Works out which function a request is for, from its host name or its path.
//!
//! This reads the raw request target, because actix's router decodes what it matches, and the function must see the
//! target byte for byte.

use actix_web::dev::RequestHead;
use hearth_gateway::FRONT_DOOR_HOST;

/// The function that a request is for, and the target that the function sees.
#[derive(Debug, PartialEq, Eq)]
pub struct Route<'a> {
    /// The org in a path that begins with `/o/ORG`.
    pub org: Option<&'a str>,
    /// The function's name.
    pub name: String,
    /// The part of the path that selected the function. It is empty if the host name did.
    pub prefix: &'a str,
    /// The path and query that follow the prefix. This always begins with a slash if there is a prefix.
    pub target: String,
    /// Whether the path is under `/hooks/`, where the target names a webhook.
    pub is_hook: bool,
}

impl<'a> Route<'a> {
    /// Returns the request's route, or `None` if it names no function. `domain` must be in lower case.
    pub fn of(request: &'a RequestHead, domain: &str) -> Option<Self> {
        let target = raw_target(request);
        match function_by_host(request, domain) {
            Some(name) => Some(Self { org: None, name, prefix: "", target: target.into(), is_hook: false }),
            None => Self::by_path(target),
        }
    }

    /// Parses `[/o/ORG]/fn/NAME...` or `[/o/ORG]/hooks/NAME...`.
    fn by_path(whole: &'a str) -> Option<Self> {
        let mut org = None;
        let mut after_org = whole;
        if let Some(rest) = whole.strip_prefix("/o/") {
            let (name, rest) = split_first_segment(rest);
            org = Some(name);
            after_org = rest;
        }

        let is_hook = after_org.starts_with("/hooks/");
        let from_name = after_org.strip_prefix(if is_hook { "/hooks/" } else { "/fn/" })?;
        let (name, rest) = split_first_segment(from_name);

        let prefix = &whole[..whole.len() - rest.len()];
        let target = if rest.starts_with('/') { rest.into() } else { format!("/{rest}") };
        Some(Self { org, name: name.into(), prefix, target, is_hook })
    }
}

/// Splits the text before its first `/` or `?`.
fn split_first_segment(text: &str) -> (&str, &str) {
    text.split_at(text.find(['/', '?']).unwrap_or(text.len()))
}

/// Returns the request's path and query, as the caller sent them.
pub fn raw_target(request: &RequestHead) -> &str {
    request.uri.path_and_query().map_or("/", |target| target.as_str())
}

/// Returns the host and port that the caller asked for. HTTP/2, and HTTP/1 in its absolute form, have them in the URI.
pub fn authority(request: &RequestHead) -> Option<&str> {
    match request.uri.authority() {
        Some(authority) => Some(authority.as_str()),
        None => request.headers.get("host")?.to_str().ok(),
    }
}

/// Returns `NAME` in lower case if the request is for the host `NAME.DOMAIN`. The name `api` is kept for the API, and
/// the host `hearth.internal` for calls from sandboxes.
pub fn function_by_host(request: &RequestHead, domain: &str) -> Option<String> {
    let host = authority(request)?.split(':').next()?;
    // The gateway always spells this name in the same way.
    if host == FRONT_DOOR_HOST {
        return None;
    }
    let (name, parent) = host.split_once('.')?;
    let is_under_domain = parent.trim_end_matches('.').eq_ignore_ascii_case(domain);
    if !is_under_domain || name.eq_ignore_ascii_case("api") {
        return None;
    }
    Some(name.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the route as `org|name|prefix|target`.
    fn parts(host: &str, target: &str) -> Option<String> {
        let request = actix_web::test::TestRequest::with_uri(target).insert_header(("host", host)).to_http_request();
        let Route { org, name, prefix, target, .. } = Route::of(request.head(), "fn.test")?;
        Some(format!("{}|{name}|{prefix}|{target}", org.unwrap_or_default()))
    }

    #[test]
    fn the_target_after_the_name_is_kept_byte_for_byte() {
        assert_eq!(parts("h", "/o/acme/fn/a//b%2F/../c?").unwrap(), "acme|a|/o/acme/fn/a|//b%2F/../c?");
    }

    #[test]
    fn an_empty_path_after_the_name_becomes_a_slash() {
        assert_eq!(parts("h", "/fn/a").unwrap(), "|a|/fn/a|/");
        assert_eq!(parts("h", "/fn/a?x=/y").unwrap(), "|a|/fn/a|/?x=/y");
    }

    #[test]
    fn fn_must_be_a_whole_segment() {
        assert_eq!(parts("h", "/fnord"), None);
    }

    #[test]
    fn one_label_before_the_domain_names_a_function() {
        assert_eq!(parts("App.FN.test.:8080", "/fn/b?c").unwrap(), "|app||/fn/b?c");
    }

    #[test]
    fn a_host_in_the_uri_overrides_the_host_header() {
        assert_eq!(parts("h", "http://app.fn.test/v1").unwrap(), "|app||/v1");
    }

    #[test]
    fn other_hosts_name_no_function() {
        for other in ["api.fn.test", "fn.test", "a.b.fn.test", "app.fn.test.example", "[::1]:80"] {
            assert_eq!(parts(other, "/"), None, "{other}");
        }
    }
}
