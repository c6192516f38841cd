//! Checks a request's signature in AWS's Signature Version 4, by signing the request again.

use std::time::{Duration, SystemTime};

use actix_web::HttpRequest;
use aws_credential_types::Credentials;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use hearth_engine::error::{Code, Error, Result};
use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::options::OPTION_HEADERS;
use crate::route;

/// How far a signature's time may be from the server's. This bounds how long a copy of a request can be sent again.
const MAX_CLOCK_DIFFERENCE: Duration = Duration::from_secs(300);

/// What a request says about its signature. None of it has been checked yet.
pub struct Signature<'a> {
    pub key_id: &'a str,
    region: &'a str,
    /// The names of the headers that the signature covers, with a `;` between two.
    signed_headers: &'a str,
    hex_digits: &'a str,
    time: SystemTime,
}

/// Returns the error for an unknown key and for a wrong signature alike.
pub fn wrong_credentials() -> Error {
    Code::Unauthorized.because("the signature is not that of a valid key; `hearth env aws` prints a key's credentials")
}

impl<'a> Signature<'a> {
    pub fn of(request: &'a HttpRequest) -> Result<Self> {
        Self::parse(request).ok_or_else(|| {
            Code::Unauthorized.because(
                "this needs a signature of AWS's version 4 in `Authorization`; `hearth env aws` prints the credentials",
            )
        })
    }

    /// Reads `X-Amz-Date`, and an `Authorization` of this form:
    /// `AWS4-HMAC-SHA256 Credential=ID/DATE/REGION/lambda/aws4_request, SignedHeaders=A;B, Signature=HEX`.
    fn parse(request: &'a HttpRequest) -> Option<Self> {
        let header = |name| request.headers().get(name)?.to_str().ok();
        let fields = header("authorization")?.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field = |prefix| fields.split(',').find_map(|field| field.trim().strip_prefix(prefix));

        let credential: Vec<&str> = field("Credential=")?.split('/').collect();
        let [key_id, _date, region, "lambda", "aws4_request"] = credential[..] else { return None };
        let time = DateTime::strptime("%Y%m%dT%H%M%SZ", header("x-amz-date")?).ok()?;
        let since_epoch = Duration::try_from(Offset::UTC.to_timestamp(time).ok()?.as_duration()).ok()?;
        Some(Self {
            key_id,
            region,
            signed_headers: field("SignedHeaders=")?,
            hex_digits: field("Signature=")?,
            time: SystemTime::UNIX_EPOCH + since_epoch,
        })
    }

    /// Fails unless the signature claims to have been made at about `now`.
    pub fn check_time(&self, now: SystemTime) -> Result<()> {
        let difference = now.duration_since(self.time).unwrap_or_else(|early| early.duration());
        if difference > MAX_CLOCK_DIFFERENCE {
            let detail = "the signature's time is more than 5 minutes from the server's; check the clocks of both";
            return Err(Code::Unauthorized.because(detail));
        }
        Ok(())
    }

    /// Fails unless the holder of `secret` has signed this very request.
    pub fn check(&self, request: &HttpRequest, body: &[u8], secret: &str) -> Result<()> {
        // Otherwise, whoever has seen a request could send it again with other options.
        let is_unsigned = |name: &&str| request.headers().contains_key(*name) && !self.covers(name);
        if let Some(name) = OPTION_HEADERS.into_iter().find(is_unsigned) {
            return Err(Code::Unauthorized.because(format!("the signature must cover the header `{name}`")));
        }

        let expected = self.compute(request, body, secret).ok_or_else(wrong_credentials)?;
        verify_slices_are_equal(expected.as_bytes(), self.hex_digits.as_bytes()).map_err(|_| wrong_credentials())
    }

    fn covers(&self, header_name: &str) -> bool {
        self.signed_headers.split(';').any(|name| name == header_name)
    }

    /// Returns the signature that the request should have, or `None` if no such request can be signed.
    fn compute(&self, request: &HttpRequest, body: &[u8], secret: &str) -> Option<String> {
        // HTTP/2 has the host in the URI, and not in a header.
        let mut headers = vec![("host", route::authority(request.head())?)];
        for (name, value) in request.headers() {
            if name != "host" && self.covers(name.as_str()) {
                headers.push((name.as_str(), value.to_str().ok()?));
            }
        }
        let target = route::raw_target(request.head());
        let signable =
            SignableRequest::new(request.method().as_str(), target, headers.into_iter(), SignableBody::Bytes(body));

        let mut settings = SigningSettings::default();
        settings.excluded_headers = None;
        let identity = Credentials::new(self.key_id, secret, None, None, "hearth").into();
        let parameters = SigningParams::builder().identity(&identity).region(self.region).name("lambda");
        let parameters = parameters.time(self.time).settings(settings).build().ok()?;
        Some(sign(signable.ok()?, &parameters.into()).ok()?.signature().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    /// botocore made this signature for the body `{}`, with the secret "secret".
    const AUTHORIZATION: &str = "AWS4-HMAC-SHA256 Credential=key-1/20260101/eu-west-1/lambda/aws4_request, \
        SignedHeaders=host;x-amz-date, Signature=df1af48fa97041520de31835df30c7fcf0a8d78a31d186d876cb3baf6618c413";
    const TARGET: &str = "/2015-03-31/functions/0%3Afunction%3Af/invocations?Qualifier=%24LATEST";

    fn signed() -> TestRequest {
        let request = TestRequest::post().uri(TARGET).insert_header(("host", "hearth.test:7700"));
        request.insert_header(("x-amz-date", "20260101T000000Z")).insert_header(("authorization", AUTHORIZATION))
    }

    fn is_accepted(request: TestRequest, body: &str, secret: &str) -> bool {
        let request = request.to_http_request();
        Signature::of(&request).unwrap().check(&request, body.as_bytes(), secret).is_ok()
    }

    #[test]
    fn only_the_right_secret_is_accepted() {
        assert!(is_accepted(signed(), "{}", "secret"));
        assert!(!is_accepted(signed(), "{}", "other"));
    }

    #[test]
    fn a_signature_does_not_fit_another_body() {
        assert!(!is_accepted(signed(), "[]", "secret"));
    }

    #[test]
    fn a_signature_does_not_fit_another_function() {
        assert!(!is_accepted(signed().uri(&TARGET.replace("%3Af/", "%3Ag/")), "{}", "secret"));
    }

    #[test]
    fn an_option_cannot_be_added_to_a_signed_request() {
        assert!(!is_accepted(signed().insert_header(("x-amz-log-type", "Tail")), "{}", "secret"));
    }

    #[test]
    fn a_signature_lasts_five_minutes() {
        let request = signed().to_http_request();
        let signature = Signature::of(&request).unwrap();
        assert!(signature.check_time(signature.time + Duration::from_secs(300)).is_ok());
        assert!(signature.check_time(signature.time + Duration::from_secs(301)).is_err());
    }
}
