//! Receives a webhook delivery, verifies it, and queues it as an invocation.
//!
//! A delivery goes through these steps. The cheap checks come first, because anyone can send a request.
//!
//! 1. The signature is read from the headers, and the webhook's secrets are loaded.
//! 2. The body is read, and the signature is verified.
//! 3. The delivery's id and the name of its session are looked up in its headers or body.
//! 4. The delivery is counted against the org's request rate.
//! 5. The delivery is queued, unless its id shows that it is a duplicate. With `reply = "function"`, it is handed back
//!    instead, for the front door to call the function with.
//!
//! Two senders test a new endpoint with a challenge, which is answered here and not queued: Standard Webhooks before
//! step 1, and Slack in place of step 5. All else that differs between senders is in `signature`, whose first
//! comment lists the steps to add a scheme.

use std::sync::Arc;

use bytes::Bytes;
use hearth_db::{Message, NewInvocation, Trigger};
use hearth_model::clock;
use hearth_model::config::{NamePart, Reply, Repository, Scheme, Webhook, check_session_name, parse_session_entry};
use hyper::HeaderMap;
use hyper::header::CONTENT_LENGTH;

use super::signature::{self, DeliveryId, Signature};
use super::{Triggers, event};
use crate::error::{Code, Error, Result};
use crate::functions::Version;
use crate::telemetry::logs::NO_SANDBOX;

/// A larger body is hashed and searched on a blocking thread, so that it does not hold up other requests.
const MAX_INLINE_BODY_BYTES: usize = 256 << 10;
/// A larger body could not be forwarded to the host that has its session, once it has been read for its signature.
const MAX_ANSWERED_BODY_BYTES: usize = 1 << 20;
const MAX_SLACK_PROBE_BYTES: usize = 1024;

/// A request to one of a function's webhooks, whose body has not been read yet.
pub struct Delivery {
    /// The function's current version.
    pub version: Arc<Version>,
    pub webhook: Webhook,
    /// The URL that the sender called, as far as the front door can tell.
    pub url: String,
    /// The headers exactly as the sender sent them.
    pub headers: HeaderMap,
}

/// What has become of an accepted delivery.
pub enum Delivered {
    /// The id of the queued invocation. For a duplicate, this is the id that the first delivery got.
    Invocation(String),
    /// The function is to be called with this body now, and its response is for the sender.
    ForFunction { body: Bytes, session: Option<String>, repository: Option<Repository> },
    /// Slack has only checked that it can reach the URL of a command.
    SlackProbe,
    /// Slack's challenge, which is to be sent back in the body.
    Challenge(String),
    /// The answer to a Standard Webhooks challenge, for the header `webhook-challenge-response`.
    ChallengeResponse(String),
}

/// What a verified delivery turned out to be.
enum Content {
    SlackChallenge(String),
    SlackProbe,
    Event(Event),
}

/// What the queue needs to know about an event.
struct Event {
    /// Deliveries to one webhook that have the same key are duplicates.
    dedupe_key: Option<Vec<u8>>,
    session: Option<String>,
    repository: Option<Repository>,
}

impl Triggers {
    /// Verifies a delivery and queues it.
    ///
    /// `read_request` reads the body, and returns the request that the function is to get. It is awaited only if the
    /// headers hold a signature. `count_request` charges the org's request rate. It is called only after the signature
    /// has been verified, so that a stranger cannot use up that rate.
    pub async fn deliver(
        self: &Arc<Self>,
        delivery: Delivery,
        read_request: impl Future<Output = Result<Message>>,
        count_request: impl FnOnce() -> Result<()>,
    ) -> Result<Delivered> {
        let delivery = Arc::new(delivery);
        let result = self.verify_and_enqueue(&delivery, read_request, count_request).await;
        if let Err(error) = &result {
            delivery.count("refused");
            // A bad signature or secret has been logged already, where it was found.
            if matches!(error.code(), Code::TooLarge | Code::Overloaded) {
                delivery.log_refusal(&error.to_string());
            }
        }
        result
    }

    async fn verify_and_enqueue(
        self: &Arc<Self>,
        delivery: &Arc<Delivery>,
        read_request: impl Future<Output = Result<Message>>,
        count_request: impl FnOnce() -> Result<()>,
    ) -> Result<Delivered> {
        if delivery.webhook.scheme == Scheme::Standard
            && let Some(challenge) = delivery.headers.get("webhook-challenge")
        {
            let keys = self.signing_keys(delivery).await?;
            let answer = signature::standard_challenge_response(&keys[0], challenge.as_bytes());
            return Ok(Delivered::ChallengeResponse(answer));
        }

        let signature = match Signature::from_headers(&delivery.webhook, &delivery.url, &delivery.headers) {
            Ok(signature) => signature,
            Err(cause) => {
                // Slack need not sign its probe.
                if delivery.may_be_slack_probe() && is_slack_probe(&read_request.await?.body) {
                    return Ok(Delivered::SlackProbe);
                }
                return Err(delivery.refuse_signature(cause));
            }
        };
        let keys = self.signing_keys(delivery).await?;
        let request = read_request.await?;
        let content = delivery.clone().verify_and_inspect(signature, keys, request.body.clone()).await?;
        count_request()?;

        match content {
            Content::SlackChallenge(challenge) => Ok(Delivered::Challenge(challenge)),
            Content::SlackProbe => Ok(Delivered::SlackProbe),
            Content::Event(Event { session, repository, .. }) if delivery.webhook.reply == Reply::Function => {
                if request.body.len() > MAX_ANSWERED_BODY_BYTES {
                    return Err(Code::TooLarge.because("with `reply = \"function\"`, a delivery has up to 1MiB"));
                }
                Ok(Delivered::ForFunction { body: request.body, session, repository })
            }
            Content::Event(event) => self.enqueue_event(delivery, event, request).await,
        }
    }

    async fn enqueue_event(
        self: &Arc<Self>,
        delivery: &Delivery,
        event: Event,
        mut request: Message,
    ) -> Result<Delivered> {
        let function = &delivery.version.record.function;
        let webhook_name = &delivery.webhook.name;
        request.head.repository = event.repository;
        let mut invocation = NewInvocation::new(Trigger::Webhook, webhook_name, request, self.backlog_limit);
        // An empty name means that the invocation runs in the pool.
        invocation.session = event.session.unwrap_or_default();
        if let Some(dedupe_key) = event.dedupe_key {
            invocation = invocation.with_dedupe_key(function, webhook_name, &dedupe_key);
        }

        let (id, is_new) = self.enqueue(function, invocation).await?;
        delivery.count(if is_new { "queued" } else { "duplicate" });
        Ok(Delivered::Invocation(id))
    }

    /// Returns the key of each of the webhook's secrets that is usable, and fails if there is none. A secret may be
    /// missing in the middle of a rotation.
    async fn signing_keys(&self, delivery: &Delivery) -> Result<Vec<Vec<u8>>> {
        let org = &delivery.version.record.function.org;
        let mut keys = Vec::new();
        let mut last_cause = String::new();
        for name in &delivery.webhook.secrets {
            match self.signing_key(org, delivery.webhook.scheme, name).await {
                Ok(key) => keys.push(key),
                Err(cause) => last_cause = cause,
            }
        }
        if keys.is_empty() {
            delivery.log_refusal(&last_cause);
            return Err(Code::Unavailable.because("the webhook has no usable secret; the function's log says why"));
        }
        Ok(keys)
    }

    async fn signing_key(&self, org: &str, scheme: Scheme, name: &str) -> std::result::Result<Vec<u8>, String> {
        let secret = self.secrets.for_signatures(org, name).await?;
        signature::signing_key(scheme, &secret.value)
            .map_err(|cause| format!("the secret {name:?} cannot be used: {cause}"))
    }

    /// Returns the warnings about a version's webhooks that a deploy or a rollback shows to the user.
    pub(crate) async fn webhook_warnings(&self, version: &Version) -> Vec<String> {
        let function = &version.record.function;
        let webhooks = &version.record.settings.triggers.webhooks;
        let mut warnings = Vec::new();

        if webhooks.iter().any(|webhook| !webhook.session.is_empty()) {
            let outdated = self.count_sessions_on_other_versions(version).await;
            if outdated > 0 {
                warnings.push(format!(
                    "sessions keep their code, and {outdated} run another version; \
                     `hearth sandbox upgrade {}/SESSION` moves one",
                    function.name
                ));
            }
        }

        for webhook in webhooks {
            for name in &webhook.secrets {
                if let Err(cause) = self.signing_key(&function.org, webhook.scheme, name).await {
                    warnings.push(format!("the webhook {}: {cause}", webhook.name));
                }
            }
        }
        warnings
    }

    async fn count_sessions_on_other_versions(&self, version: &Version) -> usize {
        let record = &version.record;
        let sandboxes = self.sandboxes.records(&record.function.org).await.unwrap_or_default();
        sandboxes
            .into_iter()
            .filter_map(|sandbox| sandbox.function())
            .filter(|(function, number)| *function == record.function && *number != record.number)
            .count()
    }
}

impl Delivery {
    /// Verifies the signature, and only then looks into the body.
    async fn verify_and_inspect(
        self: Arc<Self>,
        signature: Signature,
        keys: Vec<Vec<u8>>,
        body: Bytes,
    ) -> Result<Content> {
        let is_large = body.len() > MAX_INLINE_BODY_BYTES;
        let work = move || {
            signature.verify(&keys, &body, clock::now()).map_err(|cause| self.refuse_signature(cause))?;
            Ok(self.inspect(&signature, &body))
        };
        if is_large { crate::blocking(work).await } else { work() }
    }

    /// Finds out what a verified delivery is. An event that lacks its session's name is noted in the function's log.
    fn inspect(&self, signature: &Signature, body: &[u8]) -> Content {
        if self.webhook.scheme == Scheme::Slack
            && let Some(challenge) = slack_challenge(body)
        {
            return Content::SlackChallenge(challenge);
        }
        if self.may_be_slack_probe() && is_slack_probe(body) {
            return Content::SlackProbe;
        }

        let places = &self.webhook.session;
        let session = find_session(places, &self.headers, body);
        if session.is_none() && !places.is_empty() {
            let name = &self.webhook.name;
            let places = places.join(" or ");
            self.log(&format!("a delivery to the webhook {name} has no name at {places}, so it goes to the pool"));
        }
        let has_repository = self.webhook.scheme == Scheme::Github && session.is_some();
        let repository = if has_repository { github_repository(body) } else { None };
        Content::Event(Event { dedupe_key: dedupe_key(signature, body), session, repository })
    }

    fn may_be_slack_probe(&self) -> bool {
        let length = self.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        self.webhook.scheme == Scheme::Slack && length.is_some_and(|length| length <= MAX_SLACK_PROBE_BYTES)
    }

    /// Logs why the signature was refused, and returns the error for the sender.
    fn refuse_signature(&self, cause: String) -> Error {
        self.log_refusal(&cause);
        Code::Unauthorized.because(cause)
    }

    /// Logs a refusal for the function's owner, who may have no way to see the sender's side. Nothing is logged while
    /// the function causes too many warnings.
    fn log_refusal(&self, cause: &str) {
        if self.version.telemetry.may_warn() {
            self.log(&format!("the webhook {} refused a delivery: {cause}", self.webhook.name));
        }
    }

    fn log(&self, line: &str) {
        self.version.log_for_owner(NO_SANDBOX, line);
    }

    fn count(&self, outcome: &str) {
        self.version.telemetry.metrics.deliveries.with_label_values(&[outcome]).inc();
    }
}

/// Returns the challenge, if the body is Slack's `url_verification` request.
fn slack_challenge(body: &[u8]) -> Option<String> {
    if event::find(body, "/type")? != "url_verification" {
        return None;
    }
    Some(event::find(body, "/challenge").unwrap_or_default())
}

/// Returns the repository that an event from GitHub is about. The signature covers the body, and no header.
fn github_repository(body: &[u8]) -> Option<Repository> {
    let number_at = |pointer| event::find(body, pointer)?.parse().ok();
    Some(Repository { id: number_at("/repository/id")?, installation: number_at("/installation/id") })
}

fn is_slack_probe(body: &[u8]) -> bool {
    event::find(body, "/ssl_check").is_some_and(|value| value == "1")
}

/// Returns what identifies a delivery: the sender's id if there is one, or else the signed bytes.
fn dedupe_key(signature: &Signature, body: &[u8]) -> Option<Vec<u8>> {
    let id = match &signature.delivery_id {
        DeliveryId::FromHeader(id) => Some(id.clone()),
        DeliveryId::InBody(pointer) => event::find(body, pointer).map(String::into_bytes),
        DeliveryId::Missing => None,
    };
    id.or_else(|| signature.replay_key(body))
}

/// Returns the name of an event's session, from the first of `places` whose fields all have a value. A text that is
/// not a valid session name is replaced by its hash.
fn find_session(places: &[String], headers: &HeaderMap, body: &[u8]) -> Option<String> {
    let value = places.iter().find_map(|place| value_at(place, headers, body))?;
    match check_session_name(&value) {
        Ok(()) => Some(value),
        Err(_) => Some(format!("digest-{}", &blake3::hash(value.as_bytes()).to_hex()[..32])),
    }
}

/// Fills in one entry of a webhook's `session`. Returns `None` if any of its fields is missing or empty.
fn value_at(place: &str, headers: &HeaderMap, body: &[u8]) -> Option<String> {
    let fill_in = |part| match part {
        NamePart::Text(text) => Some(text.to_owned()),
        NamePart::Pointer(pointer) => event::find(body, pointer),
        NamePart::Header(name) => {
            let value = headers.get(name).filter(|value| !value.is_empty())?;
            Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
        }
    };
    parse_session_entry(place).ok()?.into_iter().map(fill_in).collect()
}

#[cfg(test)]
mod tests {
    use hyper::header::HeaderValue;

    use super::*;

    fn header(name: &'static str, value: &'static str) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(name, HeaderValue::from_static(value));
        headers
    }

    fn stripe_dedupe_key(signature_header: &'static str, body: &str) -> Vec<u8> {
        let headers = header("stripe-signature", signature_header);
        let signature =
            Signature::from_headers(&Webhook::new(Scheme::Stripe), "https://example.com/", &headers).unwrap();
        dedupe_key(&signature, body.as_bytes()).unwrap()
    }

    #[test]
    fn the_senders_id_identifies_a_delivery() {
        assert_eq!(stripe_dedupe_key("t=1", r#"{"id": "evt_1"}"#), b"evt_1");
    }

    #[test]
    fn a_delivery_without_an_id_is_identified_by_its_signed_bytes() {
        assert_eq!(stripe_dedupe_key("t=1", "{}"), stripe_dedupe_key("t=1", "{}"));
        assert_ne!(stripe_dedupe_key("t=1", "{}"), stripe_dedupe_key("t=2", "{}"));
        assert_ne!(stripe_dedupe_key("t=1", "{}"), stripe_dedupe_key("t=1", "[]"));
    }

    #[test]
    fn the_first_place_with_a_value_names_the_session() {
        let places = ["/absent".into(), "header:X-Thread".into(), "/id".into()];
        let body = br#"{"id": 7}"#;
        assert_eq!(find_session(&places, &header("x-thread", "a"), body).unwrap(), "a");
        assert_eq!(find_session(&places, &header("x-thread", ""), body).unwrap(), "7");
    }

    #[test]
    fn a_joined_name_counts_only_if_all_its_fields_are_there() {
        let places = ["{/repo}-{/absent}".into(), "pr-{/repo}-{/issue/number}".into()];
        let body = br#"{"repo": 12, "issue": {"number": 7}}"#;
        assert_eq!(find_session(&places, &HeaderMap::new(), body).unwrap(), "pr-12-7");
    }

    #[test]
    fn a_value_that_is_no_session_name_is_hashed() {
        let body = format!("id={}", "x".repeat(10_000));
        let session = find_session(&["/id".into()], &HeaderMap::new(), body.as_bytes()).unwrap();
        assert!(session.starts_with("digest-"));
        assert!(check_session_name(&session).is_ok());
    }

    #[test]
    fn only_a_url_verification_is_a_slack_challenge() {
        assert_eq!(slack_challenge(br#"{"type": "url_verification", "challenge": "c"}"#).unwrap(), "c");
        assert_eq!(slack_challenge(br#"{"type": "event_callback", "challenge": "c"}"#), None);
    }
}
