//! Works out the text that Twilio signs: the URL that it called, followed by the fields of its form.

use std::collections::BTreeSet;

use aws_lc_rs::digest;
use reqwest::Url;

/// Twilio's largest events have a few dozen fields. These limits bound the work for a form that nobody has signed.
const MAX_FIELDS: usize = 1000;
const MAX_FORM_BYTES: usize = 256 << 10;

/// Returns the URL that Twilio has signed. `configured` is the webhook's `url`, and `requested` is the URL as Hearth
/// sees it.
///
/// The request's own query always counts, because the function is given that query as verified.
pub fn signed_url(configured: Option<&str>, requested: &str) -> String {
    match (configured, requested.split_once('?')) {
        (Some(configured), Some((_, query))) => format!("{}?{query}", before_query(configured)),
        (Some(configured), None) => configured.into(),
        (None, _) => requested.into(),
    }
}

pub fn before_query(url: &str) -> &str {
    url.split_once('?').map_or(url, |(start, _query)| start)
}

/// Returns the texts of which Twilio may have signed one. It signs a URL sometimes with its port and sometimes without.
pub fn signed_texts(url: &str, body: &[u8]) -> Result<Vec<String>, String> {
    let parsed = Url::parse(url).map_err(|error| format!("the request's URL is not valid: {error}"))?;
    // A body that is not a form is covered by its hash, which Twilio adds to the URL.
    let fields = match parsed.query_pairs().find(|(name, _)| name == "bodySHA256") {
        Some((_, hash)) if hash == hex::encode(digest::digest(&digest::SHA256, body)) => String::new(),
        Some(_) => return Err("the body does not match `bodySHA256`; check that nothing on the way changes it".into()),
        None => sorted_fields(body)?,
    };

    // The rest is taken from the text, because parsing would change how it is escaped.
    let (scheme, after_scheme) = url.split_once("://").unwrap_or_default();
    let rest = after_scheme.find(['/', '?']).map_or("", |start| &after_scheme[start..]);
    let host = parsed.host_str().unwrap_or_default();
    let port = parsed.port_or_known_default().unwrap_or_default();
    Ok(vec![format!("{scheme}://{host}{rest}{fields}"), format!("{scheme}://{host}:{port}{rest}{fields}")])
}

fn sorted_fields(form: &[u8]) -> Result<String, String> {
    if form.len() > MAX_FORM_BYTES {
        return Err(format!("the form is larger than {MAX_FORM_BYTES} bytes"));
    }
    let fields: Vec<_> = form_urlencoded::parse(form).take(MAX_FIELDS + 1).collect();
    if fields.len() > MAX_FIELDS {
        return Err(format!("the form has more than {MAX_FIELDS} fields"));
    }
    Ok(BTreeSet::from_iter(fields).into_iter().flat_map(|(name, value)| [name, value]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_follow_the_url_in_sorted_order() {
        let texts = signed_texts("https://a.test/sms?x=%2f", b"To=%2B1&Body=hi+there").unwrap();
        assert_eq!(texts, ["https://a.test/sms?x=%2fBodyhi thereTo+1", "https://a.test:443/sms?x=%2fBodyhi thereTo+1"]);
    }

    #[test]
    fn a_body_must_match_the_hash_in_the_url() {
        let url = "https://a.test/?bodySHA256=44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a";
        assert_eq!(signed_texts(url, b"{}").unwrap()[0], url);
        assert!(signed_texts(url, b"[]").is_err());
    }

    #[test]
    fn a_query_that_was_not_signed_cannot_hide_behind_the_configured_url() {
        assert_eq!(signed_url(Some("https://a.test/sms?b=1"), "http://h/hooks/f?c=2"), "https://a.test/sms?c=2");
    }

    #[test]
    fn a_form_is_bounded() {
        assert!(signed_texts("https://a.test/", &[b'a'; MAX_FORM_BYTES + 1]).is_err());
        assert!(signed_texts("https://a.test/", &b"a=1&".repeat(MAX_FIELDS)).is_ok());
        assert!(signed_texts("https://a.test/", &b"a=1&".repeat(MAX_FIELDS + 1)).is_err());
    }
}
