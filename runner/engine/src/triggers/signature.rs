//! How each kind of sender signs a delivery.

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hearth_model::config::{Algorithm, Encoding, PlainHmac, Scheme, Webhook};
use hyper::HeaderMap;

/// Either way. It is what the senders' own libraries allow.
const TOLERANCE_SECONDS: u64 = 300;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// What a delivery's headers say of it.
pub struct Signed {
    /// These bytes are signed, and then the body.
    preamble: Vec<u8>,
    algorithm: hmac::Algorithm,
    /// One right one is enough.
    signatures: Vec<Vec<u8>>,
    seconds: Option<i64>,
    /// The sender's id, where that is in a header.
    pub id: Option<Vec<u8>>,
}

/// The HMAC key in a secret's value.
pub fn key(scheme: Scheme, secret: &str) -> Result<Vec<u8>, &'static str> {
    match scheme {
        Scheme::Standard if secret.starts_with("whpk_") => {
            Err("asymmetric signatures (`whpk_`) are not built; have the sender use a `whsec_` secret")
        }
        Scheme::Standard => {
            let key = BASE64.decode(secret.trim().trim_start_matches("whsec_")).ok().filter(|key| !key.is_empty());
            key.ok_or("a Standard Webhooks secret is `whsec_` and then base64; set it as the sender shows it")
        }
        _ => Ok(secret.into()),
    }
}

/// For Standard Webhooks' endpoint verification. Its key is derived, so no answer is a delivery's signature.
pub fn challenge_response(key: &[u8], challenge: &[u8]) -> String {
    let sign = |key: &[u8], message| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message);
    format!("v1,{}", BASE64.encode(sign(sign(key, b"wev-v1").as_ref(), challenge)))
}

impl Signed {
    /// Errors may be shown to anyone.
    pub fn read(webhook: &Webhook, headers: &HeaderMap) -> Result<Self, String> {
        let lines = |name: &str| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
        let items = |name| lines(name).flat_map(|line| line.split(',')).map(str::trim);
        let first = |name: &str| lines(name).next().ok_or_else(|| format!("the header {name} is missing"));
        let plain = |form: &PlainHmac, preamble: String| {
            first(&form.header)?;
            let texts = lines(&form.header).flat_map(|line| line.split(',')).map(str::trim);
            let decode = |text: &str| match form.encoding {
                Encoding::Hex => hex::decode(text).ok(),
                Encoding::Base64 => BASE64.decode(text.replace('-', "+").replace('_', "/")).ok(),
            };
            let texts = texts.filter_map(|text| text.strip_prefix(&form.prefix)).flat_map(str::split_whitespace);
            Result::<_, String>::Ok(Self {
                preamble: preamble.into(),
                algorithm: match form.algorithm {
                    Algorithm::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
                    Algorithm::Sha256 => hmac::HMAC_SHA256,
                    Algorithm::Sha384 => hmac::HMAC_SHA384,
                    Algorithm::Sha512 => hmac::HMAC_SHA512,
                },
                signatures: texts.filter_map(|text| decode(text.strip_prefix(&form.prefix).unwrap_or(text))).collect(),
                seconds: None,
                id: form.id_header.as_ref().and_then(|name| headers.get(name)).map(|id| id.as_bytes().into()),
            })
        };
        let form = |header: &str, prefix: &str, id_header: Option<&str>| PlainHmac {
            header: header.into(),
            prefix: prefix.into(),
            id_header: id_header.map(Into::into),
            ..PlainHmac::default()
        };
        let at = |time: &str, signed: Self| match time.parse() {
            Ok(seconds) => Ok(Self { seconds: Some(seconds), ..signed }),
            Err(_) => Err("the timestamp is not a whole number of seconds".to_owned()),
        };
        match webhook.scheme {
            Scheme::Hmac => plain(&webhook.hmac.clone().unwrap_or_default(), String::new()),
            Scheme::Github => plain(&form("X-Hub-Signature-256", "sha256=", Some("X-GitHub-Delivery")), String::new()),
            Scheme::Stripe => {
                let time = items("Stripe-Signature").find_map(|item| item.strip_prefix("t=")).unwrap_or_default();
                at(time, plain(&form("Stripe-Signature", "v1=", None), format!("{time}."))?)
            }
            Scheme::Slack => {
                let time = first("X-Slack-Request-Timestamp")?;
                at(time, plain(&form("X-Slack-Signature", "v0=", None), format!("v0:{time}:"))?)
            }
            Scheme::Standard => {
                let id = first("webhook-id")?;
                let time = first("webhook-timestamp")?;
                let signed = plain(&form("webhook-signature", "", Some("webhook-id")), format!("{id}.{time}."))?;
                let texts = lines("webhook-signature").flat_map(str::split_whitespace);
                let signatures =
                    texts.filter_map(|text| BASE64.decode(text.strip_prefix("v1,")?.trim_end_matches(',')).ok());
                at(time, Self { signatures: signatures.collect(), ..signed })
            }
        }
    }

    /// `now` is in milliseconds.
    pub fn verify(&self, keys: &[Vec<u8>], body: &[u8], now: i64) -> Result<(), String> {
        let is_signed_by = |key: &Vec<u8>| {
            let mut context = hmac::Context::with_key(&hmac::Key::new(self.algorithm, key));
            context.update(&self.preamble);
            context.update(body);
            let right = context.sign();
            self.signatures.iter().any(|given| constant_time::verify_slices_are_equal(given, right.as_ref()).is_ok())
        };
        match self.seconds.map(|seconds| seconds.abs_diff(now / 1000)) {
            _ if self.signatures.is_empty() => Err("the signature is not in this webhook's form; check its scheme".into()),
            _ if !keys.iter().any(is_signed_by) => {
                Err("the signature does not match; check that the sender has the same secret, and that nothing on the way changes the body".into())
            }
            Some(off) if off > TOLERANCE_SECONDS => {
                Err(format!("the timestamp is {off} s from the server's time, and {TOLERANCE_SECONDS} s are allowed; check both clocks"))
            }
            _ => Ok(()),
        }
    }

    /// For a delivery that has no id: with a timestamp, the same signed bytes can only be a replay.
    pub fn replay_key(&self, body: &[u8]) -> Option<Vec<u8>> {
        self.seconds.map(|_| blake3::Hasher::new().update(&self.preamble).update(body).finalize().as_bytes().into())
    }
}

#[cfg(test)]
#[test]
fn a_timestamp_may_be_300_seconds_off_either_way() {
    let signatures = vec![hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"key"), b"body").as_ref().into()];
    let signed =
        Signed { preamble: Vec::new(), algorithm: hmac::HMAC_SHA256, signatures, seconds: Some(1000), id: None };
    let is_taken = |seconds: i64| signed.verify(&[b"key".into()], b"body", seconds * 1000).is_ok();
    assert_eq!([699, 700, 1300, 1301].map(is_taken), [false, true, true, false]);
}
