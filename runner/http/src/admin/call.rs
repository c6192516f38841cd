//! Calls a function for the dashboard's form. The response comes back inside JSON, so a browser never renders it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::error::{Code, Result};
use hearth_engine::triggers::encode_body;
use hearth_fair::{FairSemaphore, Share};
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Deserialize;
use serde_json::json;

use crate::api::{FunctionInPath, JsonBody, ReadyEngine};
use crate::app_data::AppData;
use crate::auth;

const MAX_CALLS: usize = 64;
const MAX_SHOWN_BYTES: usize = 64 << 10;
/// How long the body is read, as it may be a stream without an end.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// These could change where the request goes, where it ends, or whether its key arrives.
const REFUSED_HEADERS: [&str; 5] = ["connection", "content-length", "host", "transfer-encoding", "upgrade"];

/// Bounds the calls under way. One org gets at most half.
pub struct CallSlots(FairSemaphore);

impl CallSlots {
    pub fn new() -> Self {
        Self(FairSemaphore::new(MAX_CALLS, Share::Half))
    }
}

/// What the user has entered in the form.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    method: String,
    path: String,
    headers: Vec<(String, String)>,
    body: String,
}

impl Call {
    fn into_request(self, client: &reqwest::Client, function: &str) -> Result<RequestBuilder> {
        let method: Method = self.method.parse().map_err(|_| Code::Invalid.because("that is not an HTTP method"))?;
        let prefix = format!("http://localhost/fn/{function}/");
        let url = Url::parse(&format!("{prefix}{}", self.path.trim_start_matches('/'))).ok();
        let url = url.filter(|url| url.as_str().starts_with(&prefix));
        let url = url.ok_or_else(|| Code::Invalid.because("the path leads out of the function; remove its `..`"))?;

        let mut request = client.request(method, url).body(self.body);
        for (name, value) in self.headers {
            let not_a_header = || Code::Invalid.because(format!("{name:?} is not a header; write `Name: value`"));
            let header: HeaderName = name.parse().map_err(|_| not_a_header())?;
            if REFUSED_HEADERS.contains(&header.as_str()) {
                return Err(Code::Invalid.because(format!("Hearth sets `{name}` itself; leave it out")));
            }
            request = request.header(header, HeaderValue::from_bytes(value.as_bytes()).map_err(|_| not_a_header())?);
        }
        Ok(request)
    }
}

pub async fn call_function(
    engine: ReadyEngine,
    FunctionInPath(function): FunctionInPath,
    data: web::Data<AppData>,
    request: HttpRequest,
    call: JsonBody<Call>,
) -> Result<HttpResponse> {
    engine.functions.get(&function)?;
    // A request on the control socket that had no key would act as the operator.
    let key = auth::offered_key(&request).ok_or_else(auth::key_needed)?;
    let busy = || Code::Overloaded.because("too many calls from the dashboard are under way; try again");
    let _slot = data.call_slots.0.try_acquire(&function.org).ok_or_else(busy)?;
    let outgoing = call.read().await?.into_request(&data.own_client.http, &function.name)?.header("x-api-key", key);

    let began = Instant::now();
    let response = outgoing.send().await.map_err(|error| Code::Unavailable.because(error))?;
    let millis = began.elapsed().as_millis() as u64;
    let status = response.status().as_u16();
    let mut headers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, value) in response.headers() {
        headers.entry(name.to_string()).or_default().push(String::from_utf8_lossy(value.as_bytes()).into_owned());
    }

    let (body, truncated) = read_start(response).await;
    let (body, encoding) = encode_body(&body, truncated);
    let described = json!({
        "status": status, "millis": millis, "headers": headers, "body": body, "encoding": encoding, "truncated": truncated,
    });
    Ok(HttpResponse::Ok().json(described))
}

/// Returns the start of the body, and whether any of the body is missing.
async fn read_start(mut response: Response) -> (Vec<u8>, bool) {
    let mut body = Vec::new();
    let read_to_end = async {
        while body.len() <= MAX_SHOWN_BYTES {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
        false
    };
    let is_whole = tokio::time::timeout(READ_TIMEOUT, read_to_end).await.unwrap_or(false);
    body.truncate(MAX_SHOWN_BYTES);
    (body, !is_whole)
}
