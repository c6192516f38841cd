//! Describes a queued invocation, with its stored request and response, in the form that `/v1` returns and that a
//! callback sends.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_db::{InvocationRecord, InvocationState, Message, NEVER, Trigger};
use hearth_model::clock::rfc3339;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::Triggers;
use crate::error::Result;

/// How much of a response's body a brief description includes.
const BRIEF_BODY_BYTES: i32 = 1024;

/// An asynchronous call, a webhook delivery or a scheduled run.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Invocation")]
pub struct InvocationInfo {
    id: String,
    function: String,
    trigger: &'static str,
    /// The name of the webhook that took the delivery.
    webhook: Option<String>,
    /// The cron expression of the schedule that began the run.
    schedule: Option<String>,
    session: Option<String>,
    /// The function that queued the call from inside a sandbox.
    caller: Option<String>,
    state: InvocationState,
    attempts: i64,
    /// Why the last attempt failed.
    error: Option<String>,
    /// The request. Only the route that returns a single invocation includes it, and only until the invocation
    /// succeeds.
    request: Option<StoredMessage>,
    /// The function's last response.
    response: Option<StoredMessage>,
    created_at: String,
    /// The time that `Hearth-Delay` or `Hearth-At` asked for.
    due_at: Option<String>,
    next_attempt_at: Option<String>,
    /// The id of an earlier invocation of the same session, which has to end before this one can run.
    waits_for: Option<String>,
    ended_at: Option<String>,
    callback: Option<CallbackInfo>,
}

/// The POST that reports an invocation's outcome.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Callback")]
struct CallbackInfo {
    url: String,
    /// This is `waiting` until the invocation has ended, and then `queued`, `running`, `succeeded` or `failed`.
    state: &'static str,
    attempts: i64,
    /// Why the last attempt failed.
    error: Option<String>,
    next_attempt_at: Option<String>,
    ended_at: Option<String>,
}

/// A stored request or response. A request has `method` and `path`, and a response has `status`.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Message")]
struct StoredMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    /// The headers by name. Each value is a string, or a list of strings if the header was repeated.
    headers: Value,
    body: String,
    /// How `body` is written: `utf-8` or `base64`.
    encoding: &'static str,
    /// The size of the whole body.
    bytes: u64,
    /// Whether `body` holds only the start of the body.
    truncated: bool,
}

impl Triggers {
    /// Describes an invocation with only the start of its last response, and without its request.
    pub async fn describe_briefly(&self, record: &InvocationRecord) -> Result<InvocationInfo> {
        self.describe(record, BRIEF_BODY_BYTES).await
    }

    /// Describes an invocation for its callback. That leaves out the callback's own state, so that each attempt sends
    /// the same body.
    pub(super) async fn describe_outcome(&self, record: &InvocationRecord) -> Result<InvocationInfo> {
        Ok(InvocationInfo { callback: None, ..self.describe(record, i32::MAX).await? })
    }

    /// Describes an invocation with all that is stored of its request and its last response.
    pub async fn describe_in_full(&self, record: &InvocationRecord) -> Result<InvocationInfo> {
        let request = self.request(&record.id).await?.as_ref().map(describe_message);
        Ok(InvocationInfo { request, ..self.describe(record, i32::MAX).await? })
    }

    async fn describe(&self, record: &InvocationRecord, max_body_bytes: i32) -> Result<InvocationInfo> {
        let response = self.response(&record.id, max_body_bytes).await?;

        let mut next_attempt_at = None;
        let mut waits_for = None;
        if matches!(record.state, InvocationState::Delayed | InvocationState::Queued) {
            // An invocation has no due time while an earlier one of its session is unfinished.
            if record.due_at == NEVER {
                waits_for = self.first_of_session(&record.function, &record.session).await?;
            } else {
                next_attempt_at = Some(rfc3339(record.due_at));
            }
        }

        Ok(InvocationInfo {
            id: record.id.clone(),
            function: record.function.name.clone(),
            trigger: record.trigger.name(),
            webhook: (record.trigger == Trigger::Webhook).then(|| record.source.clone()),
            schedule: (record.trigger == Trigger::Schedule).then(|| record.source.clone()),
            session: unless_empty(&record.session),
            caller: record.caller.as_ref().map(|caller| caller.function.clone()),
            state: record.state,
            attempts: record.attempts,
            error: unless_empty(&record.error),
            request: None,
            response: response.as_ref().map(describe_message),
            created_at: rfc3339(record.created_at),
            due_at: record.delayed_until.map(rfc3339),
            next_attempt_at,
            waits_for,
            ended_at: (record.ended_at > 0).then(|| rfc3339(record.ended_at)),
            callback: self.describe_callback(record).await?,
        })
    }

    async fn describe_callback(&self, record: &InvocationRecord) -> Result<Option<CallbackInfo>> {
        let Some(target) = &record.callback else { return Ok(None) };
        let url = target.url.clone();
        Ok(Some(match self.db.callback_progress(&record.id).await? {
            Some(progress) => CallbackInfo {
                url,
                state: progress.state.name(),
                attempts: progress.attempts,
                error: unless_empty(&progress.error),
                next_attempt_at: (progress.state == InvocationState::Queued).then(|| rfc3339(progress.due_at)),
                ended_at: (progress.ended_at > 0).then(|| rfc3339(progress.ended_at)),
            },
            None => {
                CallbackInfo { url, state: "waiting", attempts: 0, error: None, next_attempt_at: None, ended_at: None }
            }
        }))
    }
}

fn unless_empty(text: &str) -> Option<String> {
    if text.is_empty() { None } else { Some(text.into()) }
}

fn describe_message(message: &Message) -> StoredMessage {
    let head = &message.head;
    let is_request = head.status.is_none();
    let is_truncated = (message.body.len() as u64) < head.body_bytes;
    let (body, encoding) = encode_body(&message.body, is_truncated);
    StoredMessage {
        status: head.status,
        method: is_request.then(|| head.method.clone()),
        path: is_request.then(|| head.target.clone()),
        headers: describe_headers(message),
        body,
        encoding,
        bytes: head.body_bytes,
        truncated: is_truncated,
    }
}

fn describe_headers(message: &Message) -> Value {
    let headers = message.headers();
    let mut described = json!({});
    for name in headers.keys() {
        let values: Vec<_> =
            headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect();
        described[name.as_str()] = match &values[..] {
            [only] => json!(only),
            several => json!(several),
        };
    }
    described
}

/// Returns the body as text if it is UTF-8, and otherwise in base64, together with the name of that encoding.
pub fn encode_body(body: &[u8], is_truncated: bool) -> (String, &'static str) {
    match str::from_utf8(body) {
        Ok(text) => (text.into(), "utf-8"),
        // The body is text that was truncated in the middle of a character.
        Err(error) if is_truncated && error.error_len().is_none() => {
            (String::from_utf8_lossy(&body[..error.valid_up_to()]).into(), "utf-8")
        }
        Err(_) => (BASE64_STANDARD.encode(body), "base64"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_is_truncated_inside_a_character_stays_text() {
        assert_eq!(encode_body(b"caf\xc3", true), ("caf".into(), "utf-8"));
    }

    #[test]
    fn a_whole_body_that_is_not_utf8_is_given_in_base64() {
        assert_eq!(encode_body(b"caf\xc3", false), ("Y2Fmww==".into(), "base64"));
    }
}
