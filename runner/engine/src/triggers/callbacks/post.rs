//! Makes one attempt to send a callback: builds the POST, signs it, and judges the answer.

use std::time::Duration;

use bytes::Bytes;
use hearth_db::{AttemptResult, CallbackClaim, CallbackOutcome, CallbackSubject, CallbackTarget};
use hearth_gateway::{OutsideUrl, PostError, check_secret_reference};
use hearth_model::clock;
use hearth_model::config::Retry;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, USER_AGENT};

use crate::error::{Code, Error, Result};
use crate::telemetry::logs::NO_SANDBOX;
use crate::triggers::Triggers;
use crate::triggers::outcome::{ResultKind, classify_status};
use crate::triggers::signature::{STANDARD_SECRET_PREFIX, sign_as_standard, standard_webhooks_key};

/// How long an attempt may take in all. It is shorter than an attempt's lease, which therefore needs no renewal.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(20);
const TEMPORARY_FAILURE: ResultKind = ResultKind::TemporaryFailure { retry_after: None };

impl Triggers {
    /// Checks that callbacks can be sent to `target`, so that a mistake is refused before anything is queued.
    ///
    /// A secret may also verify a webhook, for which a signed callback would pass as a delivery. So a caller without a
    /// key of the whole org may name only a secret whose `hosts` include the URL's host. The default secret signs
    /// nothing but callbacks.
    pub async fn check_callback(&self, org: &str, target: &CallbackTarget, has_key_of_whole_org: bool) -> Result<()> {
        let url = OutsideUrl::parse(&target.url).map_err(invalid_callback)?;
        if let Some(name) = &target.secret {
            check_secret_reference(name).map_err(invalid_callback)?;
        }
        if !has_key_of_whole_org && let Some(name) = &target.secret {
            let secret = self.secrets.for_signatures(org, name).await;
            if !secret.is_ok_and(|secret| !secret.hosts.0.is_empty() && url.may_get(&secret)) {
                return Err(Code::Forbidden.because(
                    "this key may name only a secret that was set with `--host` and the callback's host; use another",
                ));
            }
        }
        self.callback_key(org, target, &url).await?;
        let allowed = self.egress.for_callbacks(org).check_allowed(&url).await;
        allowed.map_err(|cause| Code::Forbidden.because(format!("the callback's URL is refused: {cause}")))
    }

    /// Returns the HMAC key that signs the callbacks to `target`.
    async fn callback_key(&self, org: &str, target: &CallbackTarget, url: &OutsideUrl) -> Result<Vec<u8>> {
        let Some(name) = &target.secret else {
            return standard_webhooks_key(&self.secrets.default_callback_secret(org)).map_err(invalid_callback);
        };
        let secret = self.secrets.for_signatures(org, name).await.map_err(invalid_callback)?;
        if !url.may_get(&secret) {
            return Err(invalid_callback(format!("its host is not among the `hosts` of the secret {name:?}")));
        }
        match standard_webhooks_key(&secret.value) {
            // Without the prefix, this could be an API token that only happens to be base64.
            Ok(key) if secret.value.starts_with(STANDARD_SECRET_PREFIX) => Ok(key),
            _ => Err(invalid_callback(format!(
                "the secret {name:?} is not `whsec_` and then base64; make one with `echo whsec_$(openssl rand -base64 32)`"
            ))),
        }
    }

    /// Sends a callback once, and returns what is to be recorded.
    pub(super) async fn attempt_callback(&self, claim: CallbackClaim) -> CallbackOutcome {
        let (kind, error) = match tokio::time::timeout(ATTEMPT_TIMEOUT, self.post(&claim)).await {
            Ok(Ok(judged)) => judged,
            Ok(Err(error)) => (TEMPORARY_FAILURE, error.to_string()),
            Err(_) => {
                (TEMPORARY_FAILURE, format!("the receiver did not answer within {} s", ATTEMPT_TIMEOUT.as_secs()))
            }
        };
        // A function's own `[retry]` says how often its work may be repeated, and not how long a receiver may be down.
        let result = kind.verdict(&Retry::default(), claim.failures);
        if result == AttemptResult::Failed {
            self.log_failed_callback(&claim, &error).await;
        }
        CallbackOutcome { claim, result, error }
    }

    /// Tells a function's owner of a callback that has failed for good. A subscription counts its own failures.
    async fn log_failed_callback(&self, claim: &CallbackClaim, error: &str) {
        if let CallbackSubject::Invocation(id) = &claim.subject
            && let Ok(record) = self.get(claim.lane.org(), id).await
            && let Ok(function) = self.functions.get(&record.function)
        {
            let line = format!("the callback of {id} has failed: {error}; `hearth invocation retry` sends it again");
            function.current_version().log_for_owner(NO_SANDBOX, &line);
        }
    }

    /// Sends the POST. Returns what its answer means, and the message for an answer that is no success.
    async fn post(&self, claim: &CallbackClaim) -> Result<(ResultKind, String)> {
        let Some((target, body)) = self.target_and_body(claim).await? else {
            // There is nothing left to send, and a success clears the row away.
            return Ok((ResultKind::Success, String::new()));
        };
        let url = OutsideUrl::parse(&target.url).map_err(invalid_callback)?;
        let key = self.callback_key(claim.lane.org(), &target, &url).await?;

        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("Hearth/", env!("CARGO_PKG_VERSION"))));
        for (name, value) in sign_as_standard(&key, &claim.id, clock::now() / 1000, &body) {
            headers.insert(name, value.try_into().map_err(invalid_callback)?);
        }

        Ok(match self.egress.for_callbacks(claim.lane.org()).post(&url, headers, body, None).await {
            Ok(response) => classify_status("the receiver", response.status(), response.headers()),
            Err(PostError::Denied(cause)) => (ResultKind::PermanentFailure, cause),
            Err(PostError::NotSent(cause) | PostError::NoResponse(cause)) => (TEMPORARY_FAILURE, cause),
        })
    }

    /// Returns `None` if the callback's subscription has been removed, or its invocation has been removed or retried.
    async fn target_and_body(&self, claim: &CallbackClaim) -> Result<Option<(CallbackTarget, Bytes)>> {
        match &claim.subject {
            CallbackSubject::Event { subscription, body } => {
                let found = self.find_subscription(claim.lane.org(), subscription).await?;
                Ok(found.map(|subscription| (subscription.target, body.clone().into())))
            }
            CallbackSubject::Invocation(id) => {
                let Some(record) = self.find(claim.lane.org(), id).await?.filter(|record| record.ended_at > 0) else {
                    return Ok(None);
                };
                let body = serde_json::json!(self.describe_outcome(&record).await?).to_string();
                Ok(record.callback.map(|target| (target, body.into())))
            }
        }
    }
}

fn invalid_callback(cause: impl std::fmt::Display) -> Error {
    Code::Invalid.because(format!("nothing can be sent to this URL: {cause}"))
}
