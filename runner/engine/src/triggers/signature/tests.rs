//! Tests each scheme with a fixed example, and then the rules that all schemes share.
//!
//! The examples were signed outside this crate, as in `printf %s 'SIGNED TEXT' | openssl dgst -sha256 -hmac secret`.

use hyper::header::HeaderName;

use super::*;

const SECRET: &str = "secret";
const URL: &str = "https://example.com/hooks/app";
const BODY: &[u8] = b"body";
/// The Unix time at which the examples were signed.
const SIGNED_AT: i64 = 1000;

/// This signs `body`.
const GITHUB_SIGNATURE: (&str, &str) =
    ("X-Hub-Signature-256", "sha256=dc46983557fea127b43af721467eb9b3fde2338fe3e14f51952aa8478c13d355");
/// This signs `1000.body`.
const STRIPE_SIGNATURE: (&str, &str) =
    ("Stripe-Signature", "t=1000,v1=b758bf26aabb35e5311bc10fd17ab6ad0881e9717e7d5fa7e233f3cea6868b45");
/// This signs `v0:1000:body`.
const SLACK_SIGNATURE: (&str, &str) =
    ("X-Slack-Signature", "v0=6c96d11f3bef2160b1b50c7d16242485c5f2da466b62a9905056a075b997f97a");
/// This signs `msg_1.1000.body`.
const STANDARD_SIGNATURE: &str = "v1,IhcMYDxhEJEwQlOmwB5ksW4ttolvyAiu4TMPxTFQhLo=";

fn header_map(headers: &[(&str, &str)]) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect()
}

fn read(scheme: Scheme, headers: &[(&str, &str)]) -> Result<Signature, String> {
    Signature::from_headers(&Webhook::new(scheme), URL, &header_map(headers))
}

fn verify(signature: &Signature) -> Result<(), String> {
    signature.verify(&[SECRET.into()], BODY, SIGNED_AT * 1000)
}

/// Returns why a delivery with these headers is refused.
fn refusal(scheme: Scheme, headers: &[(&str, &str)]) -> String {
    read(scheme, headers).and_then(|signature| verify(&signature)).unwrap_err()
}

fn read_standard(signatures: &str) -> Signature {
    let headers = [("webhook-id", "msg_1"), ("webhook-timestamp", "1000"), ("webhook-signature", signatures)];
    read(Scheme::Standard, &headers).unwrap()
}

fn read_plain_hmac(settings: PlainHmac, signatures: &str) -> Signature {
    let settings = PlainHmac { header: "X-Signature".into(), ..settings };
    plain_hmac(&header_map(&[("X-Signature", signatures), ("X-Id", "7")]), &settings).unwrap()
}

#[test]
fn github_signs_the_body() {
    let signature = read(Scheme::Github, &[GITHUB_SIGNATURE, ("X-GitHub-Delivery", "7")]).unwrap();
    assert_eq!(verify(&signature), Ok(()));
    assert_eq!(signature.delivery_id, DeliveryId::FromHeader("7".into()));
}

#[test]
fn shopifys_newer_headers_have_no_prefix() {
    let headers =
        [("Shopify-Hmac-Sha256", "3EaYNVf+oSe0OvchRn65s/3iM4/j4U9RlSqoR4wT01U="), ("Shopify-Webhook-Id", "7")];
    let signature = read(Scheme::Shopify, &headers).unwrap();
    assert_eq!(verify(&signature), Ok(()));
    assert_eq!(signature.delivery_id, DeliveryId::FromHeader("7".into()));
}

#[test]
fn linears_body_must_have_a_timestamp() {
    let signature = GITHUB_SIGNATURE.1.trim_start_matches("sha256=");
    assert!(refusal(Scheme::Linear, &[("Linear-Signature", signature)]).contains("webhookTimestamp"));
}

#[test]
fn twilio_names_its_algorithm_if_that_is_not_sha1() {
    let expected = sign(hmac::HMAC_SHA256, SECRET.as_bytes(), URL, BODY);
    let signature = ("X-Twilio-Signature", &*BASE64.encode(expected));
    let settings = ("X-Twilio-Webhooks-Signature-Settings", "key=k, algorithm=HMAC_SHA256");
    assert_eq!(verify(&read(Scheme::Twilio, &[signature, settings]).unwrap()), Ok(()));
    assert!(refusal(Scheme::Twilio, &[signature]).contains("does not match"));
}

#[test]
fn stripe_signs_the_time_and_the_body() {
    let signature = read(Scheme::Stripe, &[STRIPE_SIGNATURE]).unwrap();
    assert_eq!(verify(&signature), Ok(()));
    assert_eq!(signature.timestamp, Timestamp::FromHeader(SIGNED_AT));
    assert_eq!(signature.delivery_id, DeliveryId::InBody("/id"));
}

#[test]
fn slack_signs_the_time_and_the_body() {
    let signature = read(Scheme::Slack, &[SLACK_SIGNATURE, ("X-Slack-Request-Timestamp", "1000")]).unwrap();
    assert_eq!(verify(&signature), Ok(()));
    assert_eq!(signature.timestamp, Timestamp::FromHeader(SIGNED_AT));
    assert_eq!(signature.delivery_id, DeliveryId::InBody("/event_id"));
}

#[test]
fn standard_webhooks_signs_the_id_the_time_and_the_body() {
    let signature = read_standard(STANDARD_SIGNATURE);
    assert_eq!(verify(&signature), Ok(()));
    assert_eq!(signature.timestamp, Timestamp::FromHeader(SIGNED_AT));
    assert_eq!(signature.delivery_id, DeliveryId::FromHeader("msg_1".into()));
}

#[test]
fn standard_webhooks_accepts_a_signature_among_others() {
    assert_eq!(verify(&read_standard(&format!("v1a,AAAA {STANDARD_SIGNATURE}, v1,AAAA"))), Ok(()));
}

#[test]
fn a_standard_webhooks_secret_is_base64_after_its_prefix() {
    assert_eq!(signing_key(Scheme::Standard, "whsec_c2VjcmV0"), Ok(SECRET.into()));
}

#[test]
fn a_standard_webhooks_secret_of_another_form_is_refused() {
    for secret in ["whpk_c2VjcmV0", "whsec_", "not base64"] {
        assert!(signing_key(Scheme::Standard, secret).is_err(), "{secret}");
    }
}

#[test]
fn a_stripe_secret_is_used_with_its_prefix() {
    assert_eq!(signing_key(Scheme::Stripe, "whsec_c2VjcmV0"), Ok("whsec_c2VjcmV0".into()));
}

#[test]
fn the_answer_to_a_challenge_cannot_sign_a_delivery() {
    let answer = standard_challenge_response(SECRET.as_bytes(), b"msg_1.1000.body");
    assert!(verify(&read_standard(&answer)).unwrap_err().contains("does not match"));
}

#[test]
fn plain_hmac_follows_its_settings() {
    let settings = PlainHmac {
        algorithm: Algorithm::Sha1,
        prefix: "sha1=".into(),
        id_header: Some("X-Id".into()),
        ..PlainHmac::default()
    };
    let signature = read_plain_hmac(settings, "sha1=a18991ff7e4513a1c2d2ee51e3a8e99ca891d9cd");
    assert_eq!(verify(&signature), Ok(()));
    assert_eq!(signature.delivery_id, DeliveryId::FromHeader("7".into()));
}

#[test]
fn base64_may_be_url_safe_and_unpadded() {
    assert_eq!(decode("+/8=", Encoding::Base64), Some(vec![0xfb, 0xff]));
    assert_eq!(decode("-_8", Encoding::Base64), Some(vec![0xfb, 0xff]));
}

#[test]
fn one_right_signature_among_several_is_enough() {
    let (name, right) = GITHUB_SIGNATURE;
    for value in [format!("sha256=00, {right}"), format!("sha256=00 {right}")] {
        assert_eq!(verify(&read(Scheme::Github, &[(name, &value)]).unwrap()), Ok(()), "{value}");
    }
}

#[test]
fn one_right_key_among_several_is_enough() {
    let signature = read(Scheme::Github, &[GITHUB_SIGNATURE]).unwrap();
    assert_eq!(signature.verify(&["other".into(), SECRET.into()], BODY, 0), Ok(()));
}

#[test]
fn another_key_is_refused() {
    let signature = read(Scheme::Github, &[GITHUB_SIGNATURE]).unwrap();
    assert!(signature.verify(&["other".into()], BODY, 0).unwrap_err().contains("does not match"));
}

#[test]
fn a_changed_body_is_refused() {
    let signature = read(Scheme::Github, &[GITHUB_SIGNATURE]).unwrap();
    assert!(signature.verify(&[SECRET.into()], b"changed", 0).unwrap_err().contains("does not match"));
}

#[test]
fn a_changed_timestamp_is_refused() {
    let headers = [SLACK_SIGNATURE, ("X-Slack-Request-Timestamp", "1001")];
    assert!(refusal(Scheme::Slack, &headers).contains("does not match"));
}

#[test]
fn a_missing_header_is_named() {
    assert_eq!(refusal(Scheme::Stripe, &[]), "the header Stripe-Signature is missing");
}

#[test]
fn a_signature_without_its_prefix_is_refused_as_malformed() {
    assert!(refusal(Scheme::Github, &[("X-Hub-Signature-256", "00")]).contains("not in this webhook's form"));
}

#[test]
fn a_timestamp_must_be_a_whole_number() {
    assert!(refusal(Scheme::Stripe, &[("Stripe-Signature", "t=1.5,v1=00")]).contains("not a whole number"));
}

#[test]
fn a_timestamp_may_be_300_seconds_off_either_way() {
    let signature = read(Scheme::Stripe, &[STRIPE_SIGNATURE]).unwrap();
    let is_accepted = |skew: i64| signature.verify(&[SECRET.into()], BODY, (SIGNED_AT + skew) * 1000).is_ok();
    assert_eq!([-301, -300, 300, 301].map(is_accepted), [false, true, true, false]);
}

#[test]
fn an_empty_delivery_id_counts_as_missing() {
    let signature = read(Scheme::Github, &[GITHUB_SIGNATURE, ("X-GitHub-Delivery", "")]).unwrap();
    assert_eq!(signature.delivery_id, DeliveryId::Missing);
}

#[test]
fn only_a_delivery_with_a_timestamp_has_a_replay_key() {
    assert!(read(Scheme::Stripe, &[STRIPE_SIGNATURE]).unwrap().replay_key(BODY).is_some());
    assert!(read(Scheme::Github, &[GITHUB_SIGNATURE]).unwrap().replay_key(BODY).is_none());
}
