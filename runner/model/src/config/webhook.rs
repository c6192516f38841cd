//! The `[[webhook]]` tables of `hearth.toml`. The engine verifies deliveries according to these settings.

use hearth_gateway::check_secret_reference;
use hearth_templates::project::{ConfigError, Text};
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use super::name::is_label;
use super::session_name::{check_header_name, parse_session_entry};
use super::values::RequestPath;

/// The longest list that `secret` or `session` may be.
const MAX_ALTERNATIVES: usize = 4;
/// How many times a path is percent-decoded. A proxy, a server and a framework may each decode it once.
const DECODING_ROUNDS: usize = 3;

/// How a sender signs its deliveries.
///
/// A variant's name in lower case is the value of `scheme`, the webhook's default name, and the form that the database
/// stores. So a variant can never be renamed.
///
/// The steps for adding a scheme are at the top of `runner/engine/src/triggers/signature/mod.rs`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Github,
    Stripe,
    Slack,
    Linear,
    Shopify,
    Twilio,
    /// The Standard Webhooks specification, and Svix, on which it is based.
    Standard,
    /// An HMAC of the body, in the form that a [`PlainHmac`] describes.
    Hmac,
}

/// Who answers the sender of a verified delivery.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reply {
    /// Hearth queues the delivery, and acknowledges it.
    #[default]
    Accepted,
    /// The function is called at once, and the sender gets its response.
    Function,
}

/// The hash function of an HMAC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Sha1,
    #[default]
    Sha256,
    Sha384,
    Sha512,
}

/// How a signature is written in its header.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Hex,
    Base64,
}

/// The form of a signature that covers the body alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlainHmac {
    /// The header that holds the signature.
    pub header: String,
    pub algorithm: Algorithm,
    pub encoding: Encoding,
    /// The text in front of the signature, such as `sha256=`. It is empty if the signature stands alone.
    pub prefix: String,
    /// The header that holds the delivery's id, by which a repeated delivery is recognized.
    pub id_header: Option<String>,
}

/// One webhook of a function. This is stored as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Webhook {
    pub name: String,
    pub scheme: Scheme,
    /// The names of the signing secrets. A delivery may be signed with any of them.
    pub secrets: Vec<String>,
    /// The function's path that verified deliveries are sent to.
    pub path: String,
    /// How a delivery may name its session, as [`parse_session_entry`] reads it. The first entry that fits counts.
    pub session: Vec<String>,
    #[serde(default)]
    pub reply: Reply,
    /// The URL that the sender signs, if it is not the request's own. This is set only for [`Scheme::Twilio`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed_url: Option<String>,
    /// This is set only for [`Scheme::Hmac`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hmac: Option<PlainHmac>,
}

impl Webhook {
    /// Returns a webhook with the default settings, and no secret.
    pub fn new(scheme: Scheme) -> Self {
        Self {
            name: format!("{scheme:?}").to_lowercase(),
            scheme,
            secrets: Vec::new(),
            path: "/".into(),
            session: Vec::new(),
            reply: Reply::default(),
            signed_url: None,
            hmac: None,
        }
    }

    /// Returns the path to call on the function, with the sender's `query` added.
    pub fn target(&self, query: &str) -> String {
        if query.is_empty() {
            return self.path.clone();
        }
        let separator = if self.path.contains('?') { '&' } else { '?' };
        format!("{}{separator}{query}", self.path)
    }

    /// Returns whether the function's server might route a request for `target` to this webhook's path, or beneath it.
    /// Such a request must not reach the function unverified.
    pub fn guards(&self, target: &str) -> bool {
        let guarded = resolve_parent_segments(&lenient_segments(&self.path));
        // A webhook at `/` guards only `/` itself, or the function could have no other path.
        let is_guarded =
            |path: &[String]| if guarded.is_empty() { path.is_empty() } else { path.starts_with(&guarded) };

        // Some servers resolve `..`, and others route on the path as it stands.
        let segments = lenient_segments(target);
        is_guarded(&segments) || is_guarded(&resolve_parent_segments(&segments))
    }
}

/// Splits a path into segments as the most lenient server would. That server decodes repeatedly, ignores case, takes a
/// backslash for a slash, and drops `;parameters`, spaces, and empty or `.` segments.
fn lenient_segments(target: &str) -> Vec<String> {
    let mut path = before_any(target, &['?', '#']).to_owned();
    for _ in 0..DECODING_ROUNDS {
        path = percent_encoding::percent_decode_str(&path).decode_utf8_lossy().into_owned();
    }

    let path = before_any(&path, &['?', '#', '\0']).to_lowercase();
    let segments = path.split(['/', '\\']).map(|segment| before_any(segment, &[';']).trim());
    segments.filter(|segment| !matches!(*segment, "" | ".")).map(String::from).collect()
}

/// Removes each `..`, together with the segment before it.
fn resolve_parent_segments(segments: &[String]) -> Vec<String> {
    let mut resolved = Vec::new();
    for segment in segments {
        if segment == ".." {
            resolved.pop();
        } else {
            resolved.push(segment.clone());
        }
    }
    resolved
}

fn before_any<'a>(text: &'a str, delimiters: &[char]) -> &'a str {
    text.split(delimiters).next().unwrap_or_default()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[webhook]] table")]
pub(super) struct WebhookTable {
    name: Option<Spanned<String>>,
    scheme: Spanned<Scheme>,
    secret: Spanned<Alternatives>,
    path: Option<RequestPath>,
    session: Option<Spanned<Alternatives>>,
    reply: Option<Reply>,
    url: Option<Spanned<String>>,
    // The remaining keys are only for `scheme = "hmac"`.
    header: Option<Spanned<String>>,
    algorithm: Option<Spanned<Algorithm>>,
    encoding: Option<Spanned<Encoding>>,
    prefix: Option<Spanned<String>>,
    id_header: Option<Spanned<String>>,
}

impl WebhookTable {
    pub fn resolve(&self, text: &Text) -> Result<Webhook, ConfigError> {
        text.check(&self.name, |name| check_webhook_name(name))?;
        self.check_secret_names(text)?;
        text.check(&self.session, |entries| {
            entries.0.iter().try_for_each(|entry| parse_session_entry(entry).map(drop))
        })?;
        text.check(&self.header, |name| check_header_name(name))?;
        text.check(&self.id_header, |name| check_header_name(name))?;
        text.check(&self.prefix, |prefix| check_prefix(prefix))?;

        let scheme = *self.scheme.get_ref();
        text.check(&self.url, |url| check_signed_url(scheme, url))?;
        let hmac = if scheme == Scheme::Hmac {
            Some(self.plain_hmac(text)?)
        } else {
            self.refuse_hmac_keys(text)?;
            None
        };
        Ok(Webhook {
            name: value_of(&self.name).unwrap_or_else(|| Webhook::new(scheme).name),
            scheme,
            secrets: self.secret.get_ref().0.clone(),
            path: self.path.clone().unwrap_or_default().0,
            session: value_of(&self.session).map(|entries| entries.0).unwrap_or_default(),
            reply: self.reply.unwrap_or_default(),
            signed_url: value_of(&self.url),
            hmac,
        })
    }

    fn check_secret_names(&self, text: &Text) -> Result<(), ConfigError> {
        for name in &self.secret.get_ref().0 {
            // The secrets of Stripe and of Standard Webhooks start with `whsec_`.
            if name.starts_with("whsec_") || check_secret_reference(name).is_err() {
                let cause = "`secret` is a secret's name, and not its value; store that with `hearth secret set NAME`";
                // The line is not quoted, because it may hold the secret itself.
                return Err(text.unquoted_error_at(self.secret.span().start, cause));
            }
        }
        Ok(())
    }

    fn plain_hmac(&self, text: &Text) -> Result<PlainHmac, ConfigError> {
        let Some(header) = value_of(&self.header) else {
            return Err(text.error_in(&self.scheme, "this scheme needs `header`, which holds the signature"));
        };
        Ok(PlainHmac {
            header,
            algorithm: value_of(&self.algorithm).unwrap_or_default(),
            encoding: value_of(&self.encoding).unwrap_or_default(),
            prefix: value_of(&self.prefix).unwrap_or_default(),
            id_header: value_of(&self.id_header),
        })
    }

    fn refuse_hmac_keys(&self, text: &Text) -> Result<(), ConfigError> {
        fn refuse<T>(_: &T) -> Result<(), String> {
            Err("only `scheme = \"hmac\"` takes this; remove it".into())
        }
        text.check(&self.header, refuse)?;
        text.check(&self.prefix, refuse)?;
        text.check(&self.id_header, refuse)?;
        text.check(&self.algorithm, refuse)?;
        text.check(&self.encoding, refuse)
    }
}

/// One string, or a short list of strings.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
struct Alternatives(Vec<String>);

impl TryFrom<Value> for Alternatives {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let array = if value.is_str() { Value::Array(vec![value]) } else { value };
        match array.try_into::<Vec<String>>() {
            Ok(list) if (1..=MAX_ALTERNATIVES).contains(&list.len()) => Ok(Self(list)),
            _ => Err(format!("this is a text in quotes, or a list of 1 to {MAX_ALTERNATIVES} of them")),
        }
    }
}

fn value_of<T: Clone>(setting: &Option<Spanned<T>>) -> Option<T> {
    setting.clone().map(Spanned::into_inner)
}

fn check_webhook_name(name: &str) -> Result<(), String> {
    if !is_label(name) {
        return Err("a webhook's name is up to 63 lower-case letters, digits and hyphens".into());
    }
    Ok(())
}

fn check_signed_url(scheme: Scheme, url: &str) -> Result<(), String> {
    if scheme != Scheme::Twilio {
        return Err("only `scheme = \"twilio\"` takes this; remove it".into());
    }
    if !reqwest::Url::parse(url).is_ok_and(|url| ["http", "https"].contains(&url.scheme())) {
        return Err("`url` is the URL that Twilio is set to call, such as \"https://hooks.example.com/sms\"".into());
    }
    Ok(())
}

/// Refuses a prefix with a comma. A header may list several signatures with commas between them, so such a prefix would
/// never match.
fn check_prefix(prefix: &str) -> Result<(), String> {
    if prefix.contains(',') {
        return Err("a prefix cannot hold a comma".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn webhook_at(path: &str) -> Webhook {
        Webhook { path: path.into(), ..Webhook::new(Scheme::Github) }
    }

    #[test]
    fn no_spelling_of_a_webhooks_path_gets_past_its_guard() {
        let spellings = "/in/hook /in/hook/ /in/hook?a /IN/Hook //in/./hook /in/%68ook /in%2Fhook /in/%2568ook /x/../in/hook \
                         /in/hook/.. /in/hook;a /in\\hook /in/hook/more /in/hook%20 /in/hook%00a /in/hook%3Fa";
        for target in spellings.split(' ') {
            assert!(webhook_at("/in/hook?b").guards(target), "{target}");
        }
    }

    #[test]
    fn other_paths_are_not_guarded() {
        for target in ["/", "/in", "/in/hooks", "/other?/in/hook"] {
            assert!(!webhook_at("/in/hook").guards(target), "{target}");
        }
    }

    #[test]
    fn a_webhook_at_the_root_guards_only_the_root() {
        assert_eq!(
            ["/?a", "//", "/a/..", "/a"].map(|target| webhook_at("/").guards(target)),
            [true, true, true, false]
        );
    }

    #[test]
    fn the_senders_query_is_added_to_the_webhooks_own() {
        assert_eq!(webhook_at("/in").target(""), "/in");
        assert_eq!(webhook_at("/in").target("a=1"), "/in?a=1");
        assert_eq!(webhook_at("/in?b=2").target("a=1"), "/in?b=2&a=1");
    }
}
