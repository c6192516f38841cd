//! Takes a webhook's delivery: checks it, recognises it, finds its session and queues it.

use std::sync::Arc;

use bytes::Bytes;
use hearth_db::{Message, NewInvocation, Trigger};
use hearth_model::clock;
use hearth_model::config::{Scheme, Webhook, check_session_name};
use hyper::HeaderMap;

use super::signature::{self, Signed};
use super::{Triggers, event};
use crate::error::{Code, Error, Result};
use crate::functions::Version;

/// A larger body is hashed and searched off the threads that serve.
const QUICK_BYTES: usize = 256 << 10;

pub struct Delivery {
    pub version: Arc<Version>,
    pub webhook: Webhook,
    /// As they came.
    pub headers: HeaderMap,
}

pub enum Delivered {
    Invocation(String),
    /// Slack's, to be sent back as the body.
    Challenge(String),
    /// Standard Webhooks', for the header `webhook-challenge-response`.
    ChallengeResponse(String),
}

enum Content {
    Challenge(String),
    Event { id: Option<Vec<u8>>, session: Option<String> },
}

impl Delivery {
    fn count(&self, outcome: &str) {
        self.version.telemetry.metrics.deliveries.with_label_values(&[outcome]).inc();
    }

    /// The function's owner is told, as the sender's side may be out of their sight.
    fn tell(&self, cause: &str) {
        if self.version.telemetry.may_warn() {
            self.version.tell_owner("-", &format!("the webhook {} refused a delivery: {cause}", self.webhook.name));
        }
    }

    fn refuse(&self, cause: String) -> Error {
        self.tell(&cause);
        Code::Unauthorized.because(cause)
    }

    fn inspect(&self, signed: Signed, keys: &[Vec<u8>], body: &[u8]) -> Result<Content> {
        signed.verify(keys, body, clock::now()).map_err(|cause| self.refuse(cause))?;
        let find = |pointer: &str| event::find(body, pointer);
        let id = match self.webhook.scheme {
            Scheme::Slack if find("/type").is_some_and(|kind| kind == "url_verification") => {
                return Ok(Content::Challenge(find("/challenge").unwrap_or_default()));
            }
            Scheme::Slack => find("/event_id").map(Into::into),
            Scheme::Stripe => find("/id").map(Into::into),
            _ => signed.id.clone().filter(|id| !id.is_empty()),
        };
        let session = self.webhook.session.iter().find_map(|place| match place.strip_prefix("header:") {
            Some(name) => {
                let value = self.headers.get(name.trim()).filter(|value| !value.is_empty())?;
                Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
            }
            None => find(place),
        });
        if session.is_none() && !self.webhook.session.is_empty() {
            let name = &self.webhook.name;
            let places = self.webhook.session.join(" or ");
            self.version.tell_owner(
                "-",
                &format!("a delivery to the webhook {name} has no name at {places}, so it goes to the pool"),
            );
        }
        let as_name = |text: String| match check_session_name(&text) {
            Ok(()) => text,
            Err(_) => format!("digest-{}", &blake3::hash(text.as_bytes()).to_hex()[..32]),
        };
        Ok(Content::Event { id: id.or_else(|| signed.replay_key(body)), session: session.map(as_name) })
    }
}

impl Triggers {
    /// `request` gives what the function is to get. It is awaited only if the delivery may be a real one.
    /// `count_request` charges the org's rate, and is called only once the signature has been found right.
    pub async fn deliver(
        self: &Arc<Self>,
        delivery: Delivery,
        request: impl Future<Output = Result<Message>>,
        count_request: impl FnOnce() -> Result<()>,
    ) -> Result<Delivered> {
        let delivery = Arc::new(delivery);
        let outcome = self.take(&delivery, request, count_request).await;
        if let Err(error) = &outcome {
            delivery.count("refused");
            if matches!(error.code(), Code::TooLarge | Code::Overloaded) {
                delivery.tell(&error.to_string());
            }
        }
        outcome
    }

    async fn take(
        self: &Arc<Self>,
        delivery: &Arc<Delivery>,
        request: impl Future<Output = Result<Message>>,
        count_request: impl FnOnce() -> Result<()>,
    ) -> Result<Delivered> {
        let Delivery { version, webhook, headers } = &**delivery;
        if let Some(challenge) = headers.get("webhook-challenge").filter(|_| webhook.scheme == Scheme::Standard) {
            let keys = self.keys(delivery).await?;
            return Ok(Delivered::ChallengeResponse(signature::challenge_response(&keys[0], challenge.as_bytes())));
        }
        let signed = Signed::read(webhook, headers).map_err(|cause| delivery.refuse(cause))?;
        let keys = self.keys(delivery).await?;
        let request = request.await?;
        let (inspected, body): (_, Bytes) = (delivery.clone(), request.body.clone());
        let inspect = move || inspected.inspect(signed, &keys, &body);
        let content = if request.body.len() > QUICK_BYTES { crate::blocking(inspect).await } else { inspect() }?;
        count_request()?;
        let (id, session) = match content {
            Content::Challenge(challenge) => return Ok(Delivered::Challenge(challenge)),
            Content::Event { id, session } => (id, session),
        };
        let function = &version.record.function;
        let mut new = NewInvocation::new(Trigger::Webhook, &webhook.name, request, self.room);
        new.session = session.unwrap_or_default();
        if let Some(id) = id {
            new = new.with_dedupe_key(function, &webhook.name, &id);
        }
        let (id, is_queued) = self.enqueue(function, new).await?;
        delivery.count(if is_queued { "queued" } else { "duplicate" });
        Ok(Delivered::Invocation(id))
    }

    /// At least one. During a rotation, the others may be missing.
    async fn keys(&self, delivery: &Delivery) -> Result<Vec<Vec<u8>>> {
        let org = &delivery.version.record.function.org;
        let mut keys = Vec::new();
        let mut last_cause = String::new();
        for name in &delivery.webhook.secrets {
            match self.key(org, delivery.webhook.scheme, name).await {
                Ok(key) => keys.push(key),
                Err(cause) => last_cause = cause,
            }
        }
        if keys.is_empty() {
            delivery.tell(&last_cause);
            return Err(Code::Unavailable.because("the webhook has no usable secret; the function's log says why"));
        }
        Ok(keys)
    }

    async fn key(&self, org: &str, scheme: Scheme, name: &str) -> std::result::Result<Vec<u8>, String> {
        let secret = self.secrets.for_signatures(org, name).await?;
        signature::key(scheme, &secret.value).map_err(|cause| format!("the secret {name:?} cannot be used: {cause}"))
    }

    /// For a deploy or a rollback to tell.
    pub async fn warnings(&self, version: &Version) -> Vec<String> {
        let record = &version.record;
        let mut causes = Vec::new();
        if record.settings.triggers.webhooks.iter().any(|webhook| !webhook.session.is_empty()) {
            let versions =
                self.sandboxes.records(&record.function.org).await.into_iter().flatten().filter_map(|it| it.function());
            let behind =
                versions.filter(|(function, number)| *function == record.function && *number != record.number).count();
            causes.extend((behind > 0).then(|| {
                format!("sessions keep their code, and {behind} run another version; `hearth sandbox upgrade {}/SESSION` moves one", record.function.name)
            }));
        }
        for webhook in &version.record.settings.triggers.webhooks {
            for name in &webhook.secrets {
                let cause = self.key(&version.record.function.org, webhook.scheme, name).await.err();
                causes.extend(cause.map(|cause| format!("the webhook {}: {cause}", webhook.name)));
            }
        }
        causes
    }
}
