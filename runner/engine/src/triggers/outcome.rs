//! Decides what follows from an attempt: its invocation has succeeded, has failed for good, or is tried again.

use std::time::Duration;

use hearth_db::{AttemptResult, Claim, Message, Outcome};
use hearth_model::clock;
use hearth_model::config::Retry;
use hyper::{HeaderMap, StatusCode};

use crate::error::{Code, Result};
use crate::functions::{Function, Version};
use crate::invoke::Placement;
use crate::telemetry::logs::NO_SANDBOX;

const DELAY_AFTER_OVERLOAD_MILLIS: i64 = 1000;
const DELAY_AFTER_MOVE_MILLIS: i64 = 100;

/// What the result of one attempt means, before the function's retry settings are applied.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum ResultKind {
    Success,
    /// This host could not run the attempt, so it does not count as a failure.
    NotRun {
        delay_millis: i64,
    },
    /// A later attempt may succeed. `retry_after` is the delay that the function asked for.
    TemporaryFailure {
        retry_after: Option<Duration>,
    },
    PermanentFailure,
}

impl ResultKind {
    /// Returns what follows from an attempt with this result, if `earlier_failures` attempts have failed before it.
    pub fn verdict(self, retry: &Retry, earlier_failures: i64) -> AttemptResult {
        let failures = earlier_failures + 1;
        match self {
            Self::Success => AttemptResult::Succeeded,
            Self::NotRun { delay_millis } => AttemptResult::PutBackUntil(clock::now() + delay_millis),
            Self::TemporaryFailure { retry_after } if failures < retry.attempts => {
                AttemptResult::RetryAt(clock::now() + retry.wait(failures, retry_after, rand::random()))
            }
            Self::TemporaryFailure { .. } | Self::PermanentFailure => AttemptResult::Failed,
        }
    }
}

/// Returns the outcome to record for an attempt. Also counts the attempt in the metrics, and logs a failure.
///
/// `placement` says where the attempt ran, if it got as far as a sandbox.
pub(super) fn conclude(
    function: &Function,
    claim: Claim,
    result: Result<Message>,
    placement: Option<Placement>,
) -> Outcome {
    let current = function.current_version();
    let (kind, mut error) = classify(&result);
    let verdict = kind.verdict(&current.record.settings.triggers.retry, claim.failures);

    let (version, sandbox) = match placement {
        Some(placement) => (placement.version, placement.sandbox),
        None => (current.clone(), NO_SANDBOX.into()),
    };
    // A session keeps its code after a deploy, so its owner may wrongly think that the failure has been fixed.
    let used = version.record.number;
    let newest = current.record.number;
    if !error.is_empty() && !claim.session.is_empty() && used != newest {
        error +=
            &format!(" (its session runs version {used}, and not {newest}; see `hearth sandbox upgrade {sandbox}`)");
    }

    let outcome = Outcome { claim, result: verdict, error, response: result.ok() };
    log_failure(&version, &sandbox, &outcome);
    count(function, &outcome);
    outcome
}

/// Returns what an attempt's result means, and its error message, which is empty for a success.
fn classify(result: &Result<Message>) -> (ResultKind, String) {
    let error = match result {
        Ok(response) => return classify_response(response),
        Err(error) => error,
    };
    let kind = if error.code() == Code::Overloaded {
        ResultKind::NotRun { delay_millis: DELAY_AFTER_OVERLOAD_MILLIS }
    } else if error.code() == Code::Forbidden {
        ResultKind::PermanentFailure
    } else if error.is_forward() {
        ResultKind::NotRun { delay_millis: DELAY_AFTER_MOVE_MILLIS }
    } else {
        ResultKind::TemporaryFailure { retry_after: None }
    };
    (kind, error.to_string())
}

fn classify_response(response: &Message) -> (ResultKind, String) {
    let status = response.head.status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or_default();
    classify_status("the function", status, &response.headers())
}

/// Returns what a response means, and its error message, which begins with `who` has answered.
pub(super) fn classify_status(who: &str, status: StatusCode, headers: &HeaderMap) -> (ResultKind, String) {
    match status.as_u16() {
        200..300 => (ResultKind::Success, String::new()),
        429 | 500.. => {
            (ResultKind::TemporaryFailure { retry_after: retry_after(headers) }, format!("{who} answered {status}"))
        }
        _ => (ResultKind::PermanentFailure, format!("{who} answered {status}, which is not tried again")),
    }
}

/// Returns `Retry-After`, if that is a number of seconds.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get("retry-after")?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds))
}

fn log_failure(version: &Version, sandbox: &str, outcome: &Outcome) {
    let Claim { id, attempt, .. } = &outcome.claim;
    let error = &outcome.error;
    match outcome.result {
        AttemptResult::Succeeded | AttemptResult::PutBackUntil(_) => {}
        AttemptResult::RetryAt(_) => {
            version.log_for_owner(sandbox, &format!("{id} will be tried again after attempt {attempt}: {error}"));
        }
        AttemptResult::Failed => {
            version.log_warning(sandbox, &format!("{id} has failed for good at attempt {attempt}: {error}"))
        }
    }
}

fn count(function: &Function, outcome: &Outcome) {
    let label = match outcome.result {
        AttemptResult::Succeeded => "succeeded",
        AttemptResult::PutBackUntil(_) => "put_back",
        AttemptResult::RetryAt(_) => "retried",
        AttemptResult::Failed => "failed",
    };
    function.telemetry.metrics.attempts.with_label_values(&[outcome.claim.trigger.name(), label]).inc();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ForwardTarget;

    const TEMPORARY: ResultKind = ResultKind::TemporaryFailure { retry_after: None };

    fn kind_of_response(status: u16, headers: &HeaderMap) -> ResultKind {
        let mut response = Message::new(headers, Default::default());
        response.head.status = Some(status);
        classify(&Ok(response)).0
    }

    fn kind_of_status(status: u16) -> ResultKind {
        kind_of_response(status, &HeaderMap::new())
    }

    #[test]
    fn any_2xx_is_a_success() {
        assert_eq!(kind_of_status(200), ResultKind::Success);
        assert_eq!(kind_of_status(299), ResultKind::Success);
    }

    #[test]
    fn a_429_or_a_5xx_is_tried_again() {
        for status in [429, 500, 503] {
            assert_eq!(kind_of_status(status), TEMPORARY, "{status}");
        }
    }

    #[test]
    fn any_other_status_is_not_tried_again() {
        for status in [101, 300, 404, 499] {
            assert_eq!(kind_of_status(status), ResultKind::PermanentFailure, "{status}");
        }
    }

    #[test]
    fn a_function_can_ask_for_a_delay_in_seconds() {
        let headers = HeaderMap::from_iter([(hyper::header::RETRY_AFTER, 7.into())]);
        let retry_after = Some(Duration::from_secs(7));
        assert_eq!(kind_of_response(503, &headers), ResultKind::TemporaryFailure { retry_after });
    }

    #[test]
    fn an_attempt_that_this_host_could_not_run_is_not_a_failure() {
        for error in [Code::Overloaded.because("full"), ForwardTarget::HostWithRoom(None).into()] {
            assert!(matches!(classify(&Err(error)).0, ResultKind::NotRun { .. }));
        }
    }

    #[test]
    fn a_timeout_is_tried_again() {
        assert_eq!(classify(&Err(Code::Timeout.because("late"))).0, TEMPORARY);
    }
}
