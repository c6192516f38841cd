//! Reads what a request of Lambda's Invoke API asks for, apart from its event.

use actix_web::HttpRequest;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::{Code, Result};
use serde_json::{Map, Value};

use super::Delivery;
use crate::api::input::path_param;

/// Lambda's name for a function's current version.
pub const LATEST: &str = "$LATEST";

const INVOCATION_TYPE: &str = "x-amz-invocation-type";
const LOG_TYPE: &str = "x-amz-log-type";
const CLIENT_CONTEXT: &str = "x-amz-client-context";
pub const OPTION_HEADERS: [&str; 3] = [INVOCATION_TYPE, LOG_TYPE, CLIENT_CONTEXT];
/// The headers of the options that Hearth does not have, each with its name in AWS's SDKs.
const UNSUPPORTED_HEADERS: [(&str, &str); 2] =
    [("x-amz-tenant-id", "TenantId"), ("x-amz-durable-execution-name", "DurableExecutionName")];

/// Lambda's own limit, which counts the base64.
const MAX_CLIENT_CONTEXT_BYTES: usize = 3583;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InvocationType {
    /// The caller waits for the result.
    RequestResponse,
    /// The event is queued.
    Event,
    /// The request is only checked.
    DryRun,
}

pub struct Options {
    /// The function's name.
    pub function: String,
    pub invocation_type: InvocationType,
    /// Whether the caller wants the end of the invocation's log.
    pub wants_log: bool,
    /// JSON for the handler's context, as one line of ASCII.
    pub client_context: Option<String>,
}

impl Options {
    pub fn of(request: &HttpRequest, delivery: Delivery) -> Result<Self> {
        let header = |name| request.headers().get(name).map(|value| value.as_bytes());
        if let Some((_, option)) = UNSUPPORTED_HEADERS.iter().find(|(name, _)| header(*name).is_some()) {
            return Err(Code::Invalid.because(format!("Hearth does not support `{option}`; leave it out")));
        }
        let (function, qualifier) = split_function_name(path_param(request, "name"));
        check_qualifier(qualifier.unwrap_or(LATEST))?;
        for (name, value) in form_urlencoded::parse(request.query_string().as_bytes()) {
            if name == "Qualifier" {
                check_qualifier(&value)?;
            }
        }

        let invocation_type = match header(INVOCATION_TYPE) {
            None | Some(b"RequestResponse") => InvocationType::RequestResponse,
            Some(b"DryRun") => InvocationType::DryRun,
            Some(b"Event") if delivery == Delivery::Whole => InvocationType::Event,
            Some(_) => {
                let detail = "`InvocationType` is RequestResponse, DryRun or, unless the result is streamed, Event";
                return Err(Code::Invalid.because(detail));
            }
        };
        let wants_log = match header(LOG_TYPE) {
            None | Some(b"None") => false,
            Some(b"Tail") => true,
            Some(_) => return Err(Code::Invalid.because("`LogType` is None or Tail")),
        };
        let client_context = header(CLIENT_CONTEXT).map(decode_client_context).transpose()?;
        Ok(Self { function: function.into(), invocation_type, wants_log, client_context })
    }
}

/// Splits `[PREFIX:function:]NAME[:QUALIFIER]`. An ARN's region and account say nothing, because the key names the org.
fn split_function_name(text: &str) -> (&str, Option<&str>) {
    let qualified = text.split_once(":function:").map_or(text, |(_, rest)| rest);
    match qualified.split_once(':') {
        Some((name, qualifier)) => (name, Some(qualifier)),
        None => (qualified, None),
    }
}

fn check_qualifier(qualifier: &str) -> Result<()> {
    if qualifier == LATEST {
        return Ok(());
    }
    Err(Code::NotFound
        .because(format!("Hearth runs only a function's current version; leave out the qualifier {qualifier:?}")))
}

/// Returns the JSON in a client context's base64. All but ASCII is escaped, because the runtime gets it in a header.
fn decode_client_context(encoded: &[u8]) -> Result<String> {
    let json = BASE64_STANDARD.decode(encoded).unwrap_or_default();
    let context = match serde_json::from_slice::<Map<String, Value>>(&json) {
        Ok(context) if encoded.len() <= MAX_CLIENT_CONTEXT_BYTES => Value::Object(context),
        _ => {
            let detail =
                format!("`ClientContext` is a JSON object, in up to {MAX_CLIENT_CONTEXT_BYTES} bytes of base64");
            return Err(Code::Invalid.because(detail));
        }
    };
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(printable @ b' '..=b'~') => char::from(printable).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(context.to_string().encode_utf16().map(escape).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_may_be_named_by_an_arn() {
        assert_eq!(split_function_name("arn:aws:lambda:eu-west-1:123456789012:function:f"), ("f", None));
        assert_eq!(split_function_name("123456789012:function:f:live"), ("f", Some("live")));
    }

    #[test]
    fn a_client_context_becomes_one_line_of_ascii() {
        let encoded = BASE64_STANDARD.encode("{\r\n\"a\": \"é😀\\n\"}");
        assert_eq!(decode_client_context(encoded.as_bytes()).unwrap(), r#"{"a":"\u00e9\ud83d\ude00\n"}"#);
    }

    #[test]
    fn a_client_context_must_be_an_object() {
        assert!(decode_client_context(BASE64_STANDARD.encode("[]").as_bytes()).is_err());
    }
}
