//! Checks the signature of a webhook delivery.
//!
//! Every scheme is an HMAC, and all but Twilio's sign some text followed by the body. So each scheme is one small
//! function, which reads a delivery's headers into a [`Signature`]. [`Signature::verify`] then does the cryptography
//! for all of them.
//!
//! # Adding a scheme
//!
//! A sender that signs only the body needs no new scheme, because the scheme `hmac` covers it. Otherwise:
//!
//! 1. Add a variant to `Scheme` in `runner/model/src/config/webhook.rs`. Its name in lower case is what users write as
//!    `scheme` in `hearth.toml`.
//! 2. Write a function here that reads the sender's headers, and call it from [`Signature::from_headers`]. Copy
//!    [`github`] if only the body is signed, or [`slack`] if a timestamp is signed too.
//! 3. Add the variant to `acknowledge` in `runner/http/src/webhook.rs`, which answers as the sender wants.
//! 4. If the sender tests a new endpoint with a challenge, answer that in `webhooks.rs`. Most senders do not.
//! 5. Add a test to `tests.rs`, if possible with an example from the sender's documentation. Run it with
//!    `cargo test -p hearth-engine --lib signature`.
//! 6. If the sender has a library that signs or verifies, add it to `tests/e2e/webhooks/senders.py`, and add a test
//!    to `replies.rs` beside it.
//! 7. Name the scheme in `docs/webhooks.md` (its opening, and the table under "Schemes"), in
//!    `templates/starters/webhook/hearth.toml`, and in `CHANGELOG.md`.
//!
//! The errors of this module are sent to whoever made the request, so they must never reveal a key or a right
//! signature.

mod twilio;

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hearth_model::config::{Algorithm, Encoding, PlainHmac, Scheme, Webhook};
use hyper::HeaderMap;

use super::event;

pub(super) const STANDARD_SECRET_PREFIX: &str = "whsec_";
/// How far a signed timestamp may be from the server's clock, either way. The senders' own libraries allow this much.
const MAX_CLOCK_SKEW_SECONDS: u64 = 300;
const MAX_LINEAR_CLOCK_SKEW_SECONDS: u64 = 60;
const NO_PREFIX: &str = "";
/// Standard base64, which is read with or without padding.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// What a delivery's headers claim about it. Nothing here can be trusted until [`Signature::verify`] has passed.
pub(super) struct Signature {
    algorithm: hmac::Algorithm,
    signed: Signed,
    /// The decoded HMACs. One match is enough, because a sender that is rotating its secret sends several.
    candidates: Vec<Vec<u8>>,
    timestamp: Timestamp,
    pub delivery_id: DeliveryId,
}

/// What the sender signs.
enum Signed {
    /// This text, followed by the body.
    BeforeBody(String),
    /// This URL, followed by the fields of the body. See [`twilio`].
    TwilioUrl(String),
}

impl Signed {
    const BODY_ALONE: Self = Self::BeforeBody(String::new());
}

/// When the sender signed. The time must itself be signed, or anyone could replay an old delivery under a new time.
#[derive(Debug, PartialEq, Eq)]
enum Timestamp {
    /// The time came in a header, in Unix seconds.
    FromHeader(i64),
    /// The body has the time in `webhookTimestamp`, in Unix milliseconds.
    InLinearsBody,
    Missing,
}

/// Where the sender's id for a delivery is. A second delivery with the same id is a duplicate, and does not run.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum DeliveryId {
    /// The id came in a header, which had this value.
    FromHeader(Vec<u8>),
    /// The id is in the body, at this JSON pointer.
    InBody(&'static str),
    /// The sender gives no id. A repeat is then recognised by its signed bytes, if those include a timestamp.
    Missing,
}

/// GitHub sends `X-Hub-Signature-256: sha256=HEX`, and signs only the body.
fn github(headers: &HeaderMap) -> Result<Signature, String> {
    Ok(Signature {
        algorithm: hmac::HMAC_SHA256,
        signed: Signed::BODY_ALONE,
        candidates: signatures_in(headers, "X-Hub-Signature-256", "sha256=", Encoding::Hex)?,
        timestamp: Timestamp::Missing,
        delivery_id: id_in_header(headers, "X-GitHub-Delivery"),
    })
}

/// Stripe sends `Stripe-Signature: t=TIME,v1=HEX`, and signs `TIME.BODY`.
fn stripe(headers: &HeaderMap) -> Result<Signature, String> {
    let time = list_items(headers, "Stripe-Signature").find_map(|item| item.strip_prefix("t=")).unwrap_or_default();
    Ok(Signature {
        algorithm: hmac::HMAC_SHA256,
        signed: Signed::BeforeBody(format!("{time}.")),
        candidates: signatures_in(headers, "Stripe-Signature", "v1=", Encoding::Hex)?,
        timestamp: Timestamp::FromHeader(parse_timestamp(time)?),
        delivery_id: DeliveryId::InBody("/id"),
    })
}

/// Slack sends `X-Slack-Signature: v0=HEX`, and signs `v0:TIME:BODY`.
fn slack(headers: &HeaderMap) -> Result<Signature, String> {
    let time = required_header(headers, "X-Slack-Request-Timestamp")?;
    Ok(Signature {
        algorithm: hmac::HMAC_SHA256,
        signed: Signed::BeforeBody(format!("v0:{time}:")),
        candidates: signatures_in(headers, "X-Slack-Signature", "v0=", Encoding::Hex)?,
        timestamp: Timestamp::FromHeader(parse_timestamp(time)?),
        delivery_id: DeliveryId::InBody("/event_id"),
    })
}

/// Linear sends `Linear-Signature: HEX`, and signs only the body, which holds the time.
fn linear(headers: &HeaderMap) -> Result<Signature, String> {
    Ok(Signature {
        algorithm: hmac::HMAC_SHA256,
        signed: Signed::BODY_ALONE,
        candidates: signatures_in(headers, "Linear-Signature", NO_PREFIX, Encoding::Hex)?,
        timestamp: Timestamp::InLinearsBody,
        delivery_id: id_in_header(headers, "Linear-Delivery"),
    })
}

/// Shopify sends `X-Shopify-Hmac-Sha256: BASE64`, and signs only the body. Its newer events leave out the `X-`.
///
/// `X-Shopify-Event-Id` is no id of a delivery, because all subscriptions to one event share it.
fn shopify(headers: &HeaderMap) -> Result<Signature, String> {
    let prefix = if headers.contains_key("Shopify-Hmac-Sha256") { "Shopify" } else { "X-Shopify" };
    Ok(Signature {
        algorithm: hmac::HMAC_SHA256,
        signed: Signed::BODY_ALONE,
        candidates: signatures_in(headers, &format!("{prefix}-Hmac-Sha256"), NO_PREFIX, Encoding::Base64)?,
        timestamp: Timestamp::Missing,
        delivery_id: id_in_header(headers, &format!("{prefix}-Webhook-Id")),
    })
}

/// Twilio sends `X-Twilio-Signature: BASE64`, and signs the URL that it calls and the fields of its form.
fn twilio(headers: &HeaderMap, url: String) -> Result<Signature, String> {
    let mut settings = list_items(headers, "X-Twilio-Webhooks-Signature-Settings");
    let is_sha256 = settings.any(|item| item.eq_ignore_ascii_case("algorithm=HMAC_SHA256"));
    Ok(Signature {
        algorithm: if is_sha256 { hmac::HMAC_SHA256 } else { hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY },
        signed: Signed::TwilioUrl(url),
        candidates: signatures_in(headers, "X-Twilio-Signature", NO_PREFIX, Encoding::Base64)?,
        timestamp: Timestamp::Missing,
        delivery_id: id_in_header(headers, "I-Twilio-Idempotency-Token"),
    })
}

/// A Standard Webhooks sender sends `webhook-signature: v1,BASE64 v1,BASE64`, and signs `ID.TIME.BODY`. Svix does the
/// same, in headers that begin with `svix-`.
fn standard_webhooks(headers: &HeaderMap) -> Result<Signature, String> {
    let is_svix = headers.contains_key("svix-signature") && !headers.contains_key("webhook-signature");
    let prefix = if is_svix { "svix" } else { "webhook" };
    let id_header = &format!("{prefix}-id");
    let signature_header = &format!("{prefix}-signature");
    let id = required_header(headers, id_header)?;
    let time = required_header(headers, &format!("{prefix}-timestamp"))?;
    required_header(headers, signature_header)?;

    // Each entry contains a comma, so `signatures_in` cannot split this header. An entry also ends with a comma if a
    // proxy has joined several lines of the header into one.
    let candidates = header_values(headers, signature_header)
        .flat_map(str::split_whitespace)
        .filter_map(|entry| entry.strip_prefix("v1,"))
        .filter_map(|encoded| BASE64.decode(encoded.trim_end_matches(',')).ok())
        .collect();
    Ok(Signature {
        algorithm: hmac::HMAC_SHA256,
        signed: Signed::BeforeBody(format!("{id}.{time}.")),
        candidates,
        timestamp: Timestamp::FromHeader(parse_timestamp(time)?),
        delivery_id: id_in_header(headers, id_header),
    })
}

/// The `hmac` scheme serves any sender that signs only the body. The webhook's settings describe its headers.
fn plain_hmac(headers: &HeaderMap, settings: &PlainHmac) -> Result<Signature, String> {
    Ok(Signature {
        algorithm: match settings.algorithm {
            Algorithm::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            Algorithm::Sha256 => hmac::HMAC_SHA256,
            Algorithm::Sha384 => hmac::HMAC_SHA384,
            Algorithm::Sha512 => hmac::HMAC_SHA512,
        },
        signed: Signed::BODY_ALONE,
        candidates: signatures_in(headers, &settings.header, &settings.prefix, settings.encoding)?,
        timestamp: Timestamp::Missing,
        delivery_id: match &settings.id_header {
            Some(name) => id_in_header(headers, name),
            None => DeliveryId::Missing,
        },
    })
}

impl Signature {
    /// Reads a delivery's headers according to the webhook's scheme. `url` is the URL that the sender called, as
    /// far as Hearth can tell.
    pub fn from_headers(webhook: &Webhook, url: &str, headers: &HeaderMap) -> Result<Self, String> {
        match webhook.scheme {
            Scheme::Github => github(headers),
            Scheme::Stripe => stripe(headers),
            Scheme::Slack => slack(headers),
            Scheme::Linear => linear(headers),
            Scheme::Shopify => shopify(headers),
            Scheme::Twilio => twilio(headers, twilio::signed_url(webhook.signed_url.as_deref(), url)),
            Scheme::Standard => standard_webhooks(headers),
            Scheme::Hmac => plain_hmac(headers, &webhook.hmac.clone().unwrap_or_default()),
        }
    }

    /// Checks that one of `keys` signed the delivery, and that its timestamp, if it has one, is recent.
    pub fn verify(&self, keys: &[Vec<u8>], body: &[u8], now_millis: i64) -> Result<(), String> {
        if self.candidates.is_empty() {
            return Err("the signature is not in this webhook's form; check its scheme".into());
        }
        let is_signed = |text: &str, body| keys.iter().any(|key| self.is_signed_with(key, text, body));
        match &self.signed {
            Signed::BeforeBody(text) if !is_signed(text, body) => Err(
                "the signature does not match; check that the sender has the same secret, and that nothing on the way \
                 changes the body"
                    .into(),
            ),
            Signed::TwilioUrl(url) if !twilio::signed_texts(url, body)?.iter().any(|text| is_signed(text, b"")) => {
                Err(format!(
                    "the signature does not match; check that the sender has the same secret, and set the webhook's `url` if \
                 Twilio calls another URL than {}",
                    twilio::before_query(url)
                ))
            }
            _ => self.check_timestamp(body, now_millis),
        }
    }

    fn is_signed_with(&self, key: &[u8], text: &str, body: &[u8]) -> bool {
        let expected = sign(self.algorithm, key, text, body);
        // An ordinary comparison would reveal, by its duration, how much of a guess is right.
        self.candidates
            .iter()
            .any(|candidate| constant_time::verify_slices_are_equal(candidate, expected.as_ref()).is_ok())
    }

    fn check_timestamp(&self, body: &[u8], now_millis: i64) -> Result<(), String> {
        let (unix_seconds, max_skew) = match self.timestamp {
            Timestamp::FromHeader(unix_seconds) => (unix_seconds, MAX_CLOCK_SKEW_SECONDS),
            Timestamp::InLinearsBody => {
                let millis = event::find(body, "/webhookTimestamp").and_then(|millis| millis.parse::<i64>().ok());
                (millis.ok_or("the body has no `webhookTimestamp`")? / 1000, MAX_LINEAR_CLOCK_SKEW_SECONDS)
            }
            Timestamp::Missing => return Ok(()),
        };
        let skew = unix_seconds.abs_diff(now_millis / 1000);
        if skew > max_skew {
            return Err(format!(
                "the timestamp is {skew} s from the server's time, and {max_skew} s are allowed; check both clocks"
            ));
        }
        Ok(())
    }

    /// Returns a hash of the signed bytes, to stand in for a missing delivery id.
    ///
    /// Returns `None` if no timestamp is signed. Two deliveries with the same body may then be two separate events.
    pub fn replay_key(&self, body: &[u8]) -> Option<Vec<u8>> {
        match &self.signed {
            Signed::BeforeBody(text) if self.timestamp != Timestamp::Missing => {
                Some(blake3::Hasher::new().update(text.as_bytes()).update(body).finalize().as_bytes().to_vec())
            }
            _ => None,
        }
    }
}

/// Returns the HMAC key for a secret, which is stored exactly as the sender shows it.
pub(super) fn signing_key(scheme: Scheme, secret: &str) -> Result<Vec<u8>, &'static str> {
    match scheme {
        Scheme::Standard => standard_webhooks_key(secret),
        _ => Ok(secret.into()),
    }
}

pub(super) fn standard_webhooks_key(secret: &str) -> Result<Vec<u8>, &'static str> {
    if secret.starts_with("whpk_") {
        return Err("asymmetric signatures (`whpk_`) are not supported; have the sender use a `whsec_` secret");
    }
    match BASE64.decode(secret.trim().trim_start_matches(STANDARD_SECRET_PREFIX)) {
        Ok(key) if !key.is_empty() => Ok(key),
        _ => Err("a Standard Webhooks secret is `whsec_` and then base64; set it as the sender shows it"),
    }
}

/// Returns the headers with which a Standard Webhooks sender signs a message.
pub(super) fn sign_as_standard(key: &[u8], id: &str, unix_seconds: i64, body: &[u8]) -> [(&'static str, String); 3] {
    let signature = sign(hmac::HMAC_SHA256, key, &format!("{id}.{unix_seconds}."), body);
    [
        ("webhook-id", id.into()),
        ("webhook-timestamp", unix_seconds.to_string()),
        ("webhook-signature", format!("v1,{}", BASE64.encode(signature))),
    ]
}

/// Returns the HMAC of `text` followed by `body`.
fn sign(algorithm: hmac::Algorithm, key: &[u8], text: &str, body: &[u8]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(&hmac::Key::new(algorithm, key));
    context.update(text.as_bytes());
    context.update(body);
    context.sign()
}

/// Returns the answer to the challenge with which a Standard Webhooks sender verifies an endpoint.
///
/// Anyone can send a challenge. So the answer is signed with a derived key, and cannot pass as a delivery's signature.
pub(super) fn standard_challenge_response(key: &[u8], challenge: &[u8]) -> String {
    let derived_key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), b"wev-v1");
    let answer = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, derived_key.as_ref()), challenge);
    format!("v1,{}", BASE64.encode(answer))
}

/// Returns the value of each line of the header `name`, except for values that are not ASCII.
fn header_values<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

/// Returns the first value of the header `name`.
fn required_header<'a>(headers: &'a HeaderMap, name: &str) -> Result<&'a str, String> {
    header_values(headers, name).next().ok_or_else(|| format!("the header {name} is missing"))
}

/// Returns the comma-separated items in all lines of the header `name`.
fn list_items<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    header_values(headers, name).flat_map(|value| value.split(',')).map(str::trim)
}

/// Decodes the signatures in the header `name`, which must be present.
///
/// Each comma-separated item that starts with `prefix` holds one signature, or several that are separated by spaces.
/// Other items, and signatures that cannot be decoded, are ignored.
fn signatures_in(headers: &HeaderMap, name: &str, prefix: &str, encoding: Encoding) -> Result<Vec<Vec<u8>>, String> {
    required_header(headers, name)?;

    let mut signatures = Vec::new();
    for item in list_items(headers, name) {
        let Some(words) = item.strip_prefix(prefix) else { continue };
        for word in words.split_whitespace() {
            // The prefix may be repeated after a space.
            let encoded = word.strip_prefix(prefix).unwrap_or(word);
            signatures.extend(decode(encoded, encoding));
        }
    }
    Ok(signatures)
}

fn decode(encoded: &str, encoding: Encoding) -> Option<Vec<u8>> {
    match encoding {
        Encoding::Hex => hex::decode(encoded).ok(),
        // Some senders use the URL-safe alphabet.
        Encoding::Base64 => BASE64.decode(encoded.replace('-', "+").replace('_', "/")).ok(),
    }
}

fn parse_timestamp(unix_seconds: &str) -> Result<i64, String> {
    unix_seconds.parse().map_err(|_| "the timestamp is not a whole number of seconds".into())
}

fn id_in_header(headers: &HeaderMap, name: &str) -> DeliveryId {
    match headers.get(name) {
        Some(id) if !id.is_empty() => DeliveryId::FromHeader(id.as_bytes().into()),
        _ => DeliveryId::Missing,
    }
}

#[cfg(test)]
mod tests;
