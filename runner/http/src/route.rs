//! Which function a request is for. It is read from the raw target, because actix's router decodes what it matches.

use actix_web::dev::RequestHead;

#[derive(Debug, PartialEq, Eq)]
pub struct Route<'a> {
    pub org: Option<&'a str>,
    pub name: String,
    /// What was taken off the front of the target. Empty for a route by host.
    pub prefix: &'a str,
    /// As the function sees it.
    pub target: String,
    /// It is beneath `/hooks/`, where the target names a webhook.
    pub is_hook: bool,
}

impl<'a> Route<'a> {
    pub fn of(request: &'a RequestHead, domain: &str) -> Option<Self> {
        let target = request.uri.path_and_query().map_or("/", |target| target.as_str());
        match function_by_host(request, domain) {
            Some(name) => Some(Self { org: None, name, prefix: "", target: target.into(), is_hook: false }),
            None => Self::by_path(target),
        }
    }

    fn by_path(whole: &'a str) -> Option<Self> {
        let segment = |text: &'a str| text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
        let (org, target) =
            whole.strip_prefix("/o/").map(segment).map_or((None, whole), |(org, rest)| (Some(org), rest));
        let hook = target.strip_prefix("/hooks/");
        let (name, rest) = segment(hook.or(target.strip_prefix("/fn/"))?);
        let target = if rest.starts_with('/') { rest.into() } else { format!("/{rest}") };
        Some(Self {
            org,
            name: name.into(),
            prefix: &whole[..whole.len() - rest.len()],
            target,
            is_hook: hook.is_some(),
        })
    }
}

/// The host and port that the caller asked for. HTTP/2, and HTTP/1 in its absolute form, have them in the target.
pub fn authority(request: &RequestHead) -> Option<&str> {
    let in_target = request.uri.authority().map(|authority| authority.as_str());
    in_target.or_else(|| request.headers.get("host")?.to_str().ok())
}

/// `domain` is in lower case.
pub fn function_by_host(request: &RequestHead, domain: &str) -> Option<String> {
    let (name, rest) = authority(request)?.split(':').next()?.split_once('.')?;
    let is_function = rest.trim_end_matches('.').eq_ignore_ascii_case(domain) && !name.eq_ignore_ascii_case("api");
    is_function.then(|| name.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(host: &str, target: &str) -> Option<String> {
        let request = actix_web::test::TestRequest::with_uri(target).insert_header(("host", host)).to_http_request();
        let Route { org, name, prefix, target, .. } = Route::of(request.head(), "fn.test")?;
        Some(format!("{}|{name}|{prefix}|{target}", org.unwrap_or_default()))
    }

    #[test]
    fn the_target_after_the_name_is_kept_byte_for_byte() {
        assert_eq!(parts("h", "/fn/a").unwrap(), "|a|/fn/a|/");
        assert_eq!(parts("h", "/fn/a?x=/y").unwrap(), "|a|/fn/a|/?x=/y");
        assert_eq!(parts("h", "/o/acme/fn/a//b%2F/../c?").unwrap(), "acme|a|/o/acme/fn/a|//b%2F/../c?");
        assert_eq!(parts("h", "/fnord"), None);
    }

    #[test]
    fn one_label_before_the_domain_names_a_function() {
        assert_eq!(parts("Engine.FN.test.:8080", "/fn/b?c").unwrap(), "|engine||/fn/b?c");
        assert_eq!(parts("h", "http://app.fn.test/v1").unwrap(), "|engine||/v1");
        for other in ["api.fn.test", "fn.test", "a.b.fn.test", "app.fn.test.example", "[::1]:80"] {
            assert_eq!(parts(other, "/"), None, "{other}");
        }
    }
}
