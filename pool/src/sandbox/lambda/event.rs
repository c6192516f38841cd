//! This module turns an HTTP request into the event that a Lambda function URL would send, in payload format 2.0.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::sandbox::source_ip::source_ip;

/// Returns the id that the handler sees for this request. As on Lambda, all attempts of one invocation share an id.
pub fn request_id(head: &Parts) -> String {
    match header(head, "hearth-invocation") {
        "" => format!("{:032x}", rand::random::<u128>()),
        invocation => invocation.to_owned(),
    }
}

/// Builds the event for a request.
pub fn from_request(head: &Parts, body: &[u8], request_id: &str) -> Value {
    let cookies = cookies(head);
    let query = head.uri.query().unwrap_or_default();
    let mut event = json!({
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": head.uri.path(),
        "rawQueryString": query,
        "headers": event_headers(head, &cookies),
        "requestContext": request_context(head, request_id),
        "isBase64Encoded": false,
    });

    if !cookies.is_empty() {
        event["cookies"] = json!(cookies);
    }
    if !query.is_empty() {
        let parameters = form_urlencoded::parse(query.as_bytes()).into_owned();
        event["queryStringParameters"] = json!(join_repeated(parameters));
    }
    if !body.is_empty() {
        match str::from_utf8(body) {
            Ok(text) if is_text_type(header(head, "content-type")) => event["body"] = text.into(),
            _ => {
                event["body"] = BASE64_STANDARD.encode(body).into();
                event["isBase64Encoded"] = true.into();
            }
        }
    }
    event
}

fn request_context(head: &Parts, request_id: &str) -> Value {
    let host = header(head, "host");
    let first_label = host.split(['.', ':']).next();
    let now = jiff::Timestamp::now();
    json!({
        "accountId": "anonymous",
        "apiId": first_label,
        "domainName": host,
        "domainPrefix": first_label,
        "http": {
            "method": head.method.as_str(),
            "path": percent_decode_str(head.uri.path()).decode_utf8_lossy(),
            "protocol": "HTTP/1.1",
            "sourceIp": source_ip(&head.headers),
            "userAgent": header(head, "user-agent"),
        },
        "requestId": request_id,
        "routeKey": "$default",
        "stage": "$default",
        "time": now.strftime("%d/%b/%Y:%H:%M:%S +0000").to_string(),
        "timeEpoch": now.as_millisecond(),
    })
}

/// Returns the request's headers, without those about the connection, and with all cookies in one header.
fn event_headers(head: &Parts, cookies: &[String]) -> BTreeMap<String, String> {
    let mut headers = join_repeated(head.headers.iter().map(|(name, value)| (name.to_string(), lossy_text(value))));
    for name in ["cookie", "connection", "transfer-encoding"] {
        headers.remove(name);
    }
    if !cookies.is_empty() {
        headers.insert("cookie".into(), cookies.join("; "));
    }
    headers
}

/// Returns each `name=value` of all `Cookie` headers.
fn cookies(head: &Parts) -> Vec<String> {
    let mut cookies = Vec::new();
    for value in head.headers.get_all("cookie") {
        for cookie in lossy_text(value).split(';').map(str::trim) {
            if !cookie.is_empty() {
                cookies.push(cookie.to_owned());
            }
        }
    }
    cookies
}

/// Collects names and values into a map. The values of a name that is repeated are joined with commas.
fn join_repeated(pairs: impl Iterator<Item = (String, String)>) -> BTreeMap<String, String> {
    let mut joined = BTreeMap::new();
    for (name, value) in pairs {
        match joined.entry(name) {
            Entry::Vacant(entry) => {
                entry.insert(value);
            }
            Entry::Occupied(mut entry) => {
                entry.get_mut().push(',');
                entry.get_mut().push_str(&value);
            }
        }
    }
    joined
}

/// Returns whether a body of this content type goes into the event as text, and not as base64.
fn is_text_type(content_type: &str) -> bool {
    let media_type = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    media_type.starts_with("text/") || ["json", "xml", "javascript"].iter().any(|ending| media_type.ends_with(ending))
}

/// Returns a header's first value, or `""` if the header is missing or is not ASCII.
fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn lossy_text(value: &HeaderValue) -> String {
    String::from_utf8_lossy(value.as_bytes()).into_owned()
}
