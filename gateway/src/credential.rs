//! A rule that puts a secret into a header.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::{Destination, Pattern, Patterns, headers, path};

/// Of one function or sandbox.
pub const MAX_CREDENTIALS: usize = 64;
pub const AWS_PREFIX: &str = "aws-sm:";
const SECRET: &str = "{secret}";
const SESSION: &str = "{session}";
const MAX_NAME: usize = 512;

/// It has no `Debug`, so that no log can show it.
pub struct Secret {
    pub value: String,
    /// If there are any, it goes nowhere else.
    pub hosts: Patterns,
    /// Whether it is replaced where a response has it. That would garble one if the value is an ordinary word.
    pub is_hidden: bool,
}

pub fn check_secret_name(name: &str) -> Result<(), String> {
    let is_fit = (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control) && name.trim() == name;
    match name {
        _ if name.starts_with(AWS_PREFIX) => Err(format!("a name that begins with `{AWS_PREFIX}` is a secret in AWS")),
        _ if name.contains(SESSION) => Err(format!("put a session's own name in place of `{SESSION}`")),
        _ if is_fit && !name.trim_matches('.').is_empty() => Ok(()),
        _ => Err(format!(
            "a secret's name is 1 to {MAX_NAME} bytes, not only dots, with no control character and no space at either end"
        )),
    }
}

/// A secret's name, or `aws-sm:` and a name or an ARN.
pub fn check_secret_reference(reference: &str) -> Result<(), String> {
    if reference.contains(['{', '}']) {
        return Err(format!("the only variable in a secret's name is `{SESSION}`, and only a credential takes it"));
    }
    check_secret_name(reference.strip_prefix(AWS_PREFIX).unwrap_or(reference))
}

/// As it is written, and stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Credential", description = "A rule that puts a secret into a header")]
#[serde(deny_unknown_fields, expecting = "a credential, with `host` and `secret`")]
struct Fields {
    host: Pattern,
    port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path_prefix: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    methods: Option<Vec<String>>,
    header: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    basic_user: Option<String>,
    secret: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    env: Option<String>,
    required: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(inline)]
#[serde(try_from = "Fields", into = "Fields")]
pub struct Credential {
    fields: Fields,
    pub(crate) header: HeaderName,
}

impl From<Credential> for Fields {
    fn from(credential: Credential) -> Self {
        credential.fields
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| otherwise.into())
}

impl TryFrom<Fields> for Credential {
    type Error = String;

    fn try_from(mut fields: Fields) -> Result<Self, String> {
        require(fields.host.names_hosts(), "a credential's `host` is one host or `*.domain`, and not `*` or a range")?;
        require(
            fields.host.port.zip(fields.port).is_none(),
            "a credential has its port in `host` or in `port`, not both",
        )?;
        let port = *fields.port.insert(fields.host.port.take().or(fields.port).unwrap_or(443));
        require(port != 0 && port != 80, "a credential is injected only over TLS; its `port` is usually 443")?;
        if let Some(prefix) = &mut fields.path_prefix {
            let is_path = prefix.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*".contains(&byte));
            *prefix = path::normalise(prefix).filter(|_| is_path).ok_or(
                "`path_prefix` is a URL-encoded path, such as \"/v1/\", with no query or `*`; it covers all beneath it",
            )?;
        }
        if let Some(methods) = &mut fields.methods {
            methods.iter_mut().for_each(|method| method.make_ascii_uppercase());
            let is_method = |method: &String| method != "*" && method.parse::<Method>().is_ok();
            let are_fit = (1..=32).contains(&methods.len()) && methods.iter().all(is_method);
            require(are_fit, "`methods` is a list such as [\"GET\", \"POST\"]; leave it out for all methods")?;
        }
        let header = fields.header.get_or_insert("Authorization".into()).parse::<HeaderName>().ok();
        let header = header.filter(headers::may_carry_a_credential).ok_or(
            "`header` is a header's name, such as \"Authorization\", and not one that frames or routes the request",
        )?;
        require(fields.value.is_none() || fields.basic_user.is_none(), "give `value` or `basic_user`, and not both")?;
        let is_text = |text: &String| text.len() <= 1024 && !text.contains(char::is_control);
        let is_value =
            |value: &String| is_text(value) && value.contains(SECRET) && !value.contains("${") && !value.contains("{{");
        require(
            fields.value.iter().all(is_value),
            "`value` is one line with `{secret}` in it, such as \"Bearer {secret}\", and no `$` or other brace at that",
        )?;
        let is_user = |user: &String| is_text(user) && !user.contains(':');
        require(fields.basic_user.iter().all(is_user), "`basic_user` is a user's name, with no colon")?;
        check_secret_reference(&fields.secret.replace(SESSION, "s"))?;
        let is_variable = |name: &String| {
            is_text(name)
                && !name.is_empty()
                && !name.contains('=')
                && name != "PORT"
                && !name.to_uppercase().ends_with("_PROXY")
        };
        require(
            fields.env.iter().all(is_variable),
            "`env` is the name of a variable for the placeholder alone, such as \"EXAMPLE_API_KEY\"",
        )?;
        fields.required.get_or_insert(true);
        Ok(Self { fields, header })
    }
}

impl Credential {
    pub fn hosts(&self) -> Pattern {
        let mut hosts = self.fields.host.clone();
        hosts.port = self.fields.port;
        hosts
    }

    pub(crate) fn serves(&self, destination: &Destination) -> bool {
        self.fields.port == Some(destination.port) && self.fields.host.matches(destination)
    }

    /// How closely it fits a request, if at all. `path` is normalised.
    pub(crate) fn fit(&self, method: &Method, path: Option<&str>) -> Option<usize> {
        let mut methods = self.fields.methods.iter();
        methods.all(|listed| listed.iter().any(|listed| listed == method.as_str())).then_some(())?;
        match &self.fields.path_prefix {
            Some(prefix) => path::is_within(path?, prefix).then(|| prefix.trim_end_matches('/').len() + 1),
            None => Some(0),
        }
    }

    pub(crate) fn is_required(&self) -> bool {
        self.fields.required != Some(false)
    }

    /// `None` if it has `{session}`, and there is none.
    pub fn secret_name(&self, session: Option<&str>) -> Option<String> {
        let pattern = &self.fields.secret;
        if !pattern.contains(SESSION) {
            return Some(pattern.clone());
        }
        // A session's name must not choose where the secret is kept, or which part of it is meant.
        let is_in_aws = pattern.starts_with(AWS_PREFIX);
        let session = session.filter(|session| !is_in_aws || !session.contains([':', '#']))?;
        Some(pattern.replace(SESSION, session)).filter(|name| name.starts_with(AWS_PREFIX) == is_in_aws)
    }

    /// It depends on the rule alone, so it outlasts a rotation.
    pub(crate) fn placeholder(&self) -> String {
        format!("hearth-placeholder-{}", &blake3::hash(self.fields.secret.as_bytes()).to_hex()[..16])
    }

    /// The variable that holds the placeholder, with its value.
    pub fn variable(&self) -> Option<(String, String)> {
        Some((self.fields.env.clone()?, self.placeholder()))
    }

    /// The secret as it stands in the header, where that is not as it is.
    fn encode(&self, secret: &str) -> Option<String> {
        self.fields.basic_user.as_ref().map(|user| BASE64_STANDARD.encode(format!("{user}:{secret}")))
    }

    /// The forms in which an echo of the header has it: as it is, in a JSON string, and as Basic authentication.
    pub(crate) fn spellings(&self, secret: &str) -> impl Iterator<Item = String> + use<> {
        let escaped = secret.replace('\\', r"\\").replace('"', "\\\"");
        let plain = [secret.to_owned(), escaped.replace('/', r"\/"), escaped].into_iter();
        let encoded = self.encode(secret).map(|encoded| encoded.trim_end_matches('=').to_owned());
        plain.chain(encoded.map(|encoded| [encoded.replace('/', r"\/"), encoded]).into_iter().flatten())
    }

    /// Whether one request could get the same header from both, with neither the closer fit.
    pub(crate) fn ties_with(&self, other: &Self) -> bool {
        let prefix =
            |rule: &Self| rule.fields.path_prefix.as_ref().map(|prefix| prefix.trim_end_matches('/').to_owned());
        let methods = self.fields.methods.as_ref().zip(other.fields.methods.as_ref());
        (self.hosts(), &self.header, prefix(self)) == (other.hosts(), &other.header, prefix(other))
            && methods.is_none_or(|(own, others)| own.iter().any(|method| others.contains(method)))
    }

    /// `None` if no header can hold the secret.
    pub(crate) fn header_value(&self, secret: &str) -> Option<HeaderValue> {
        let text = match self.encode(secret) {
            Some(encoded) => format!("Basic {encoded}"),
            None => self.fields.value.as_deref().unwrap_or(SECRET).replace(SECRET, secret),
        };
        let mut value = HeaderValue::try_from(text).ok()?;
        // HTTP/2 then leaves it out of its compression, whose effect a sandbox could probe.
        value.set_sensitive(true);
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sessions_name_chooses_only_among_the_secrets_that_the_rule_means() {
        let name = |pattern: &str, session| {
            serde_json::from_value::<Credential>(json!({"host": "a.test", "secret": pattern}))
                .unwrap()
                .secret_name(session)
        };
        assert_eq!(name("drive-{session}", Some("a:b")).unwrap(), "drive-a:b");
        assert_eq!(name("aws-sm:users/{session}#token", Some("ann")).unwrap(), "aws-sm:users/ann#token");
        assert_eq!(name("drive-{session}", None), None);
        assert_eq!(name("{session}", Some("aws-sm:root")), None);
        assert_eq!(name("aws-sm:{session}", Some("arn:aws:other")), None);
    }
}
