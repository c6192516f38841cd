//! Which headers pass between a caller and a function. actix and hyper use different versions of the `http` crate, so
//! each one is copied across.

use actix_web::body::{BodySize, MessageBody};
use actix_web::http::{ConnectionType, Version, header as outer};
use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::sandboxes::SandboxHandle;
use hyper::header::{
    HeaderMap, {self as inner},
};

use super::forward::Forward;
use super::origin::Origin;
use super::{auth, route, websocket};

/// These describe one connection, or the framing of a body on it.
const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

fn lists<'a>(values: impl IntoIterator<Item = &'a [u8]>, token: &str) -> bool {
    let mut items = values.into_iter().flat_map(|value| value.split(|&byte| byte == b','));
    items.any(|item| {
        item.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii().eq_ignore_ascii_case(token.as_bytes())
    })
}

/// Whether a request's header is a list that holds `token`.
pub fn request_lists(request: &HttpRequest, name: &str, token: &str) -> bool {
    lists(request.headers().get_all(name).map(outer::HeaderValue::as_bytes), token)
}

/// Servers that follow CGI read `Hearth_Trigger` as `Hearth-Trigger`.
fn is_hearths(name: &str) -> bool {
    name.starts_with("hearth-") || name.starts_with("hearth_")
}

/// What a proxy says of the way that a request came, in any spelling.
fn tells_the_way(name: &str) -> bool {
    name == "forwarded" || name.starts_with("x") && name.replace('_', "-").starts_with("x-forwarded-")
}

pub fn for_function(forward: &Forward<'_>) -> HeaderMap {
    let mut headers = of_request(forward);
    let own = [("hearth-invocation", forward.invocation), ("hearth-trigger", "http"), ("hearth-attempt", "1")];
    for (name, value) in own.into_iter().chain(forward.session.map(|name| ("hearth-session", name))) {
        set(&mut headers, name, value);
    }
    headers
}

/// Those that are the same in every attempt.
pub fn of_request(forward: &Forward<'_>) -> HeaderMap {
    let Forward { request, door, prefix, .. } = *forward;
    let mut headers = HeaderMap::with_capacity(request.headers().len() + 10);
    let connection: Vec<&[u8]> =
        request.headers().get_all(outer::CONNECTION).map(outer::HeaderValue::as_bytes).collect();
    let Origin { address: peer, is_secure, .. } = Origin::of(request);
    let is_trusted = peer.is_some_and(|peer| door.trusted_proxies.iter().any(|range| range.contains(&peer)));
    let host = route::authority(request.head()).filter(|host| !host.is_empty()).unwrap_or("localhost");
    set(&mut headers, "host", host);
    for (name, value) in request.headers() {
        let name = name.as_str();
        let value = value.as_bytes();
        // actix has answered `Expect` already.
        let stays_here =
            HOP_BY_HOP.contains(&name) || ["expect", "host"].contains(&name) || lists(connection.iter().copied(), name);
        if !stays_here
            && !is_hearths(name)
            && (is_trusted || !tells_the_way(name))
            && auth::key_in(name, value).is_none()
            && let (Ok(name), Ok(value)) = (inner::HeaderName::try_from(name), inner::HeaderValue::try_from(value))
        {
            headers.append(name, value);
        }
    }
    join_cookies(request, &mut headers);
    hearth_engine::telemetry::traces::inject(forward.span, &mut headers);
    let peer = peer.map_or("127.0.0.1".into(), |peer| peer.to_string());
    let chain = [values(&headers, "x-forwarded-for"), vec![peer.as_bytes()]].concat().join(&b", "[..]);
    set(&mut headers, "x-forwarded-for", chain);
    let prefix =
        [headers.get("x-forwarded-prefix").map_or(&b""[..], inner::HeaderValue::as_bytes), prefix.as_bytes()].concat();
    if !prefix.is_empty() {
        set(&mut headers, "x-forwarded-prefix", prefix);
    }
    let scheme = if is_secure { "https" } else { "http" };
    for (name, value) in [("x-forwarded-host", host), ("x-forwarded-proto", scheme)] {
        if !headers.contains_key(name) {
            set(&mut headers, name, value);
        }
    }
    headers
}

/// HTTP/2 may split that header, and HTTP/1.1 may not.
fn join_cookies(request: &HttpRequest, headers: &mut HeaderMap) {
    if request.version() == Version::HTTP_2 && headers.contains_key(inner::COOKIE) {
        let cookies = values(headers, "cookie").join(&b"; "[..]);
        set(headers, "cookie", cookies);
    }
}

/// All but those of the connection, for another host to judge as if it had been called itself.
pub fn for_host(request: &HttpRequest) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(request.headers().len() + 4);
    for (name, value) in request.headers() {
        let name = name.as_str();
        if !HOP_BY_HOP.contains(&name)
            && name != "expect"
            && !request_lists(request, "connection", name)
            && let (Ok(name), Ok(value)) = (inner::HeaderName::try_from(name), value.as_bytes().try_into())
        {
            headers.append(name, value);
        }
    }
    set(&mut headers, "host", route::authority(request.head()).unwrap_or_default());
    set(&mut headers, super::origin::HEADER, Origin::of(request).passed_on());
    join_cookies(request, &mut headers);
    headers
}

fn values<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a [u8]> {
    headers.get_all(name).iter().map(inner::HeaderValue::as_bytes).collect()
}

fn set(headers: &mut HeaderMap, name: &'static str, value: impl AsRef<[u8]>) {
    if let Ok(value) = inner::HeaderValue::from_bytes(value.as_ref()) {
        headers.insert(name, value);
    }
}

pub fn for_caller<B>(response: &hyper::Response<B>, to: &mut outer::HeaderMap) {
    copy_back(response, to, |name| !is_hearths(name));
}

pub fn copy_back<B>(response: &hyper::Response<B>, to: &mut outer::HeaderMap, is_wanted: impl Fn(&str) -> bool) {
    let connection = values(response.headers(), "connection");
    for (name, value) in response.headers() {
        let name = name.as_str();
        let is_end_to_end = !HOP_BY_HOP.contains(&name) && !lists(connection.iter().copied(), name);
        // A 304 has no body, so its length frames nothing.
        let is_kept = matches!((response.status().as_u16(), name), (101, "upgrade") | (304, "content-length"));
        if (is_end_to_end || is_kept) && is_wanted(name) {
            append(to, name, value.as_bytes());
        }
    }
}

/// Says how the response's body ends, where actix would get that wrong.
pub fn frame_for(request: &HttpRequest, response: &mut HttpResponse) {
    let cannot_chunk = websocket::is_asked(request) || request.version() == Version::HTTP_10;
    let is_unframed = cannot_chunk && response.body().size() == BodySize::Stream;
    response.head_mut().no_chunking(is_unframed);
    if is_unframed || request.head().upgrade() {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
}

pub fn tell_recovery(kept: &SandboxHandle, is_invocation: bool, response: &mut HttpResponse) {
    kept.take_recovered(is_invocation)
        .into_iter()
        .for_each(|snapshot| append(response.headers_mut(), "hearth-recovered", snapshot));
    response.head_mut().set_camel_case_headers(true);
}

pub fn append(headers: &mut outer::HeaderMap, name: &str, value: impl AsRef<[u8]>) {
    if let (Ok(name), Ok(value)) = (outer::HeaderName::try_from(name), outer::HeaderValue::from_bytes(value.as_ref())) {
        headers.append(name, value);
    }
}
