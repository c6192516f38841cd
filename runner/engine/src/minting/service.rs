//! Sends a request to a token service, and reads its answer.
//!
//! The request goes through the gateway under the org's policy, so it reaches nothing that the org's sandboxes cannot.
//! It follows no redirect.

use std::time::Duration;

use hearth_gateway::{OutsideUrl, PostError};
use hyper::header::{HeaderValue, USER_AGENT};
use hyper::{HeaderMap, StatusCode};
use serde_json::{Map, Value};

use super::Fetch;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The answer to a refresh may hold the only copy of the grant, so it is awaited for longer. By this time, a look-up, a
/// connection or a handshake has failed by itself, so the request has been sent.
pub(super) const REFRESH_TIMEOUT: Duration = Duration::from_secs(50);
const MAX_ANSWER_BYTES: usize = 64 << 10;
const MAX_REASON_CHARS: usize = 300;
/// The fields in which OAuth's providers and GitHub say why they refuse.
const REASON_FIELDS: [&str; 3] = ["error", "error_description", "message"];
/// A provider's reason may quote the request. A word that has this many consecutive bytes of a secret is left out.
const QUOTED_BYTES: usize = 8;

/// Why a token service has issued nothing.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct Failure {
    pub kind: FailureKind,
    pub cause: String,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// The grant has ended or has been revoked.
    InvalidGrant,
    /// The provider has not accepted the client's secret, or has not found it in the request.
    InvalidClient,
    /// The provider has refused the request for another reason.
    Refused,
    /// The service may have issued tokens, in an answer that did not arrive.
    AnswerLost,
    Other,
}

impl From<String> for Failure {
    fn from(cause: String) -> Self {
        Self { kind: FailureKind::Other, cause }
    }
}

/// What a token service has answered.
pub(super) struct Answer {
    pub status: StatusCode,
    fields: Map<String, Value>,
}

impl Answer {
    /// Reads a JSON object, or a form, which some providers send whatever the request accepts.
    fn parse(status: StatusCode, body: &[u8]) -> Self {
        let as_form = |_| form_urlencoded::parse(body).map(|(name, value)| (name.into(), value.into())).collect();
        Self { status, fields: serde_json::from_slice(body).unwrap_or_else(as_form) }
    }

    /// Returns a field that holds some text.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.fields.get(name)?.as_str().filter(|text| !text.is_empty())
    }

    /// Returns a field that holds a number, which some providers send as text.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.fields.get(name)?.as_f64().or_else(|| self.text(name)?.parse().ok())
    }

    /// Describes a refusal, without any part of `secrets`.
    pub fn describe_refusal(&self, secrets: &[&str]) -> String {
        let reasons: Vec<_> = REASON_FIELDS.iter().filter_map(|name| self.text(name)).collect();
        let reason: String = reasons.join(": ").chars().take(MAX_REASON_CHARS).collect();
        let hide = |word| if secrets.iter().any(|secret| quotes(word, secret)) { "[hidden]" } else { word };
        let words: Vec<_> =
            reason.split(|character: char| character.is_control() || character == ' ').map(hide).collect();
        let reason = if reasons.is_empty() { "it gave no token and no reason".into() } else { words.join(" ") };
        format!("the token service answered {}: {reason}", self.status.as_u16())
    }
}

fn quotes(word: &str, secret: &str) -> bool {
    let length = secret.len().clamp(1, QUOTED_BYTES);
    word.as_bytes().windows(length).any(|part| secret.as_bytes().windows(length).any(|own| own == part))
}

impl Fetch {
    pub(super) async fn post(&self, url: &str, mut headers: HeaderMap, body: Vec<u8>) -> Result<Answer, Failure> {
        let url = OutsideUrl::parse(url)?;
        // GitHub refuses a request without this header.
        headers.insert(USER_AGENT, HeaderValue::from_static("hearth"));
        let sending = self.gateway.clone().post(&url, headers, body.into(), Some(MAX_ANSWER_BYTES));
        let timeout = if self.key.refresh_token_name.is_some() { REFRESH_TIMEOUT } else { REQUEST_TIMEOUT };
        let lost = |cause| Failure { kind: FailureKind::AnswerLost, cause };
        match tokio::time::timeout(timeout, sending).await {
            Ok(Ok(response)) => Ok(Answer::parse(response.status(), response.body())),
            Ok(Err(PostError::NoResponse(cause))) => Err(lost(format!("the token service's answer was lost: {cause}"))),
            Ok(Err(error)) => Err(format!("the token service could not be reached: {error}").into()),
            Err(_) => Err(lost(format!("the token service did not answer within {} s", timeout.as_secs()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_may_be_json_or_a_form_and_have_its_numbers_as_text() {
        for body in [r#"{"a": "b c", "n": 5}"#, r#"{"a": "b c", "n": "5"}"#, "a=b+c&n=5"] {
            let answer = Answer::parse(StatusCode::OK, body.as_bytes());
            assert_eq!((answer.text("a"), answer.number("n")), (Some("b c"), Some(5.0)), "{body}");
        }
    }

    #[test]
    fn a_reason_loses_the_words_that_quote_a_secret() {
        let body = br#"{"error": "invalid_grant", "error_description": "token 1%2F%2F0gAbCdEfGh... is\r\nused"}"#;
        let reason = Answer::parse(StatusCode::BAD_REQUEST, body).describe_refusal(&["1//0gAbCdEfGhIjKl"]);
        assert_eq!(reason, "the token service answered 400: invalid_grant: token [hidden] is  used");
    }
}
