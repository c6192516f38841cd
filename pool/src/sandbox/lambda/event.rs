//! A request as a function URL's event, in the payload format 2.0.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// As on Lambda, all attempts of one invocation share it.
pub fn request_id(head: &Parts) -> String {
    let given = Some(header(head, "hearth-invocation")).filter(|id| !id.is_empty());
    given.map_or_else(|| format!("{:032x}", rand::random::<u128>()), Into::into)
}

/// The values of one name are joined with commas.
fn joined(pairs: impl Iterator<Item = (String, String)>) -> BTreeMap<String, String> {
    let mut all = BTreeMap::<_, String>::new();
    for (name, value) in pairs {
        all.entry(name).and_modify(|before| *before += &format!(",{value}")).or_insert(value);
    }
    all
}

fn is_text(content_type: &str) -> bool {
    let kind = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    kind.starts_with("text/") || ["json", "xml", "javascript"].iter().any(|ending| kind.ends_with(ending))
}

pub fn of(head: &Parts, body: &[u8], id: &str) -> Value {
    let text = |value: &hyper::header::HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let mut headers = joined(head.headers.iter().map(|(name, value)| (name.to_string(), text(value))));
    headers.retain(|name, _| !["cookie", "connection", "transfer-encoding"].contains(&name.as_str()));
    let cookies = head.headers.get_all("cookie").iter().map(text).collect::<Vec<_>>().join(";");
    let cookies: Vec<_> = cookies.split(';').map(str::trim).filter(|cookie| !cookie.is_empty()).collect();
    if !cookies.is_empty() {
        headers.insert("cookie".into(), cookies.join("; "));
    }
    let query = head.uri.query().unwrap_or_default();
    let host = header(head, "host");
    let now = jiff::Timestamp::now();
    let prefix = host.split(['.', ':']).next();
    let mut event = json!({
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": head.uri.path(),
        "rawQueryString": query,
        "headers": headers,
        "requestContext": {
            "accountId": "anonymous",
            "apiId": prefix,
            "domainName": host,
            "domainPrefix": prefix,
            "http": {
                "method": head.method.as_str(),
                "path": percent_decode_str(head.uri.path()).decode_utf8_lossy(),
                "protocol": "HTTP/1.1",
                "sourceIp": header(head, "x-forwarded-for").rsplit(',').next().map(str::trim),
                "userAgent": header(head, "user-agent"),
            },
            "requestId": id,
            "routeKey": "$default",
            "stage": "$default",
            "time": now.strftime("%d/%b/%Y:%H:%M:%S +0000").to_string(),
            "timeEpoch": now.as_millisecond(),
        },
        "isBase64Encoded": false,
    });
    if !cookies.is_empty() {
        event["cookies"] = json!(cookies);
    }
    if !query.is_empty() {
        event["queryStringParameters"] = json!(joined(form_urlencoded::parse(query.as_bytes()).into_owned()));
    }
    match str::from_utf8(body).ok().filter(|_| is_text(header(head, "content-type"))) {
        _ if body.is_empty() => {}
        Some(text) => event["body"] = text.into(),
        None => (event["body"], event["isBase64Encoded"]) = (BASE64_STANDARD.encode(body).into(), true.into()),
    }
    event
}
