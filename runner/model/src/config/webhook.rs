//! `[[webhook]]`.

use hearth_gateway::check_secret_reference;
use hearth_templates::project::{ConfigError, Text};
use hyper::header::HeaderName;
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use super::name::is_label;
use super::values::Target;

const MAX_CHOICES: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Github,
    Stripe,
    Slack,
    Standard,
    Hmac,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Algorithm {
    Sha1,
    #[default]
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Hex,
    Base64,
}

/// A signature over the body alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlainHmac {
    pub header: String,
    pub algorithm: Algorithm,
    pub encoding: Encoding,
    pub prefix: String,
    pub id_header: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Webhook {
    pub name: String,
    pub scheme: Scheme,
    pub secrets: Vec<String>,
    pub path: String,
    /// JSON pointers and `header:NAME`. The first that is found counts.
    pub session: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hmac: Option<PlainHmac>,
}

/// One text, or a list of them.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Choices(Vec<String>);

impl TryFrom<Value> for Choices {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let list = if value.is_str() { Value::Array(vec![value]) } else { value };
        let list = list.try_into::<Vec<String>>().ok().filter(|list| (1..=MAX_CHOICES).contains(&list.len()));
        list.map(Self).ok_or_else(|| format!("this is a text in quotes, or a list of 1 to {MAX_CHOICES} of them"))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[webhook]] table")]
pub(super) struct WebhookTable {
    name: Option<Spanned<String>>,
    scheme: Spanned<Scheme>,
    secret: Spanned<Choices>,
    path: Option<Target>,
    session: Option<Spanned<Choices>>,
    header: Option<Spanned<String>>,
    algorithm: Option<Spanned<Algorithm>>,
    encoding: Option<Spanned<Encoding>>,
    prefix: Option<Spanned<String>>,
    id_header: Option<Spanned<String>>,
}

fn header_fault(name: &str) -> Option<String> {
    HeaderName::try_from(name).is_err().then(|| format!("{name:?} is not a header's name, such as \"X-Signature\""))
}

fn session_fault(place: &String) -> Option<String> {
    match place.strip_prefix("header:") {
        Some(name) => header_fault(name.trim()),
        None => (!place.starts_with('/'))
            .then(|| format!("{place:?} is not a JSON pointer, such as \"/pull_request/id\", or \"header:NAME\"")),
    }
}

impl WebhookTable {
    pub fn settle(&self, text: &Text) -> Result<Webhook, ConfigError> {
        let scheme = *self.scheme.get_ref();
        let secrets = self.secret.get_ref().0.clone();
        text.check(&self.name, |name| {
            (!is_label(name)).then(|| "a webhook's name is up to 63 lower-case letters, digits and hyphens".into())
        })?;
        // The line is not quoted, as it may hold the secret itself.
        for secret in &secrets {
            if secret.starts_with("whsec_") || check_secret_reference(secret).is_err() {
                let cause = "`secret` is a secret's name, and not its value; store that with `hearth secret set NAME`";
                return Err(text.mistake_unquoted(self.secret.span().start, cause));
            }
        }
        text.check(&self.session, |places| places.0.iter().find_map(session_fault))?;
        text.check(&self.header, |name| header_fault(name))?;
        text.check(&self.id_header, |name| header_fault(name))?;
        text.check(&self.prefix, |prefix| prefix.contains(',').then(|| "a prefix cannot hold a comma".into()))?;

        fn given<T: Clone>(setting: &Option<Spanned<T>>) -> Option<T> {
            setting.as_ref().map(|setting| setting.get_ref().clone())
        }
        let texts = [&self.header, &self.prefix, &self.id_header].map(|setting| setting.as_ref().map(Spanned::span));
        let words = [self.algorithm.as_ref().map(Spanned::span), self.encoding.as_ref().map(Spanned::span)];
        let hmac = match (scheme, given(&self.header), texts.into_iter().chain(words).flatten().next()) {
            (Scheme::Hmac, Some(header), _) => Some(PlainHmac {
                header,
                algorithm: given(&self.algorithm).unwrap_or_default(),
                encoding: given(&self.encoding).unwrap_or_default(),
                prefix: given(&self.prefix).unwrap_or_default(),
                id_header: given(&self.id_header),
            }),
            (Scheme::Hmac, None, _) => {
                return Err(
                    text.mistake(self.scheme.span().start, "this scheme needs `header`, which holds the signature")
                );
            }
            (_, _, Some(span)) => {
                return Err(text.mistake(span.start, "only `scheme = \"hmac\"` takes this; remove it"));
            }
            (_, _, None) => None,
        };
        Ok(Webhook {
            name: given(&self.name).unwrap_or(format!("{scheme:?}").to_lowercase()),
            scheme,
            secrets,
            path: self.path.clone().map_or("/".into(), |path| path.0),
            session: self.session.as_ref().map(|places| places.get_ref().0.clone()).unwrap_or_default(),
            hmac,
        })
    }
}

impl Webhook {
    /// With the sender's query.
    pub fn target(&self, query: &str) -> String {
        let joint = if self.path.contains('?') { "&" } else { "?" };
        [&*self.path, query].join(if query.is_empty() { "" } else { joint })
    }

    /// Whether some server might take a request for `target` to this webhook's path, or beneath it.
    pub fn guards(&self, target: &str) -> bool {
        let [_, own] = readings(&self.path);
        let readings = readings(target);
        readings.iter().any(|path| path.starts_with(&own) && (path.is_empty() || !own.is_empty()))
    }
}

/// A path's segments as the most lenient server reads them: with `..` as it stands, and resolved.
fn readings(target: &str) -> [Vec<String>; 2] {
    let mut path = target.split(['?', '#']).next().unwrap_or_default().to_owned();
    for _ in 0..3 {
        path = percent_encoding::percent_decode_str(&path).decode_utf8_lossy().into_owned();
    }
    let mut literal = Vec::new();
    let mut resolved = Vec::new();
    for segment in path.split(['?', '#', '\0']).next().unwrap_or_default().to_lowercase().split(['/', '\\']) {
        match segment.split(';').next().unwrap_or_default().trim() {
            "" | "." => {}
            segment => {
                literal.push(segment.to_owned());
                if segment == ".." { drop(resolved.pop()) } else { resolved.push(segment.to_owned()) }
            }
        }
    }
    [literal, resolved]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_webhooks_path_gets_past_its_guard() {
        let at = |path: &str| {
            let (name, secrets, session) = Default::default();
            Webhook { name, scheme: Scheme::Github, secrets, path: path.into(), session, hmac: None }
        };
        let spellings = "/in/hook /in/hook/ /in/hook?a /IN/Hook //in/./hook /in/%68ook /in%2Fhook /in/%2568ook /x/../in/hook \
                         /in/hook/.. /in/hook;a /in\\hook /in/hook/more /in/hook%20 /in/hook%00a /in/hook%3Fa";
        for target in spellings.split(' ') {
            assert!(at("/in/hook?b").guards(target), "{target}");
        }
        for target in ["/", "/in", "/in/hooks", "/other?/in/hook"] {
            assert!(!at("/in/hook").guards(target), "{target}");
        }
        assert_eq!(["/?a", "//", "/a/..", "/a"].map(|target| at("/").guards(target)), [true, true, true, false]);
    }
}
