//! A [`Credential`] is a rule that puts a secret into a header of the requests that it matches. The sandbox never sees
//! the secret. It sees only a placeholder, in its environment and wherever a response echoes the secret.

mod fields;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use self::fields::{Fields, SECRET_VARIABLE};
use crate::destination::Destination;
use crate::path;
use crate::pattern::Pattern;
use crate::secret::{AWS_PREFIX, SESSION_VARIABLE};

/// The most credentials that one function or sandbox may have.
pub const MAX_CREDENTIALS: usize = 64;
const PLACEHOLDER_HASH_DIGITS: usize = 16;

// A credential whose fields have been checked. A doc comment here would become part of the API's description.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(inline)]
#[serde(try_from = "Fields", into = "Fields")]
pub struct Credential {
    fields: Fields,
    pub(crate) header: HeaderName,
}

/// How closely a credential matches a request. A greater value is a closer match.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Specificity {
    AnyPath,
    PathPrefix { length: usize },
}

impl From<Credential> for Fields {
    fn from(credential: Credential) -> Self {
        credential.fields
    }
}

impl TryFrom<Fields> for Credential {
    type Error = String;

    fn try_from(mut fields: Fields) -> Result<Self, String> {
        let header = fields.normalise()?;
        Ok(Self { fields, header })
    }
}

impl Credential {
    /// Returns the hosts and the port that this credential is for.
    pub fn hosts(&self) -> Pattern {
        let mut hosts = self.fields.host.clone();
        hosts.port = self.fields.port;
        hosts
    }

    pub(crate) fn matches_destination(&self, destination: &Destination) -> bool {
        self.fields.port == Some(destination.port) && self.fields.host.matches(destination)
    }

    /// Returns how closely this credential matches a request, or `None` if it does not match. A path that could not be
    /// normalised matches no prefix.
    pub(crate) fn matches_request(&self, method: &Method, normalised_path: Option<&str>) -> Option<Specificity> {
        if let Some(methods) = &self.fields.methods
            && !methods.iter().any(|listed| listed == method.as_str())
        {
            return None;
        }
        let Some(prefix) = self.path_prefix() else { return Some(Specificity::AnyPath) };
        if path::is_within(normalised_path?, prefix) {
            Some(Specificity::PathPrefix { length: prefix.len() })
        } else {
            None
        }
    }

    /// Returns whether both credentials could set the same header of one request, with neither the closer match.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let share_a_method = match (&self.fields.methods, &other.fields.methods) {
            (Some(own), Some(others)) => own.iter().any(|method| others.contains(method)),
            _ => true,
        };
        share_a_method
            && self.hosts() == other.hosts()
            && self.header == other.header
            && self.path_prefix() == other.path_prefix()
    }

    /// Returns the path prefix without trailing slashes, which make no difference to what it matches.
    fn path_prefix(&self) -> Option<&str> {
        self.fields.path_prefix.as_deref().map(|prefix| prefix.trim_end_matches('/'))
    }

    pub(crate) fn is_required(&self) -> bool {
        self.fields.required != Some(false)
    }

    /// Returns the secret's name, with `session` in place of `{session}`. Returns `None` if the name needs a session
    /// and there is none, or if the session's name is unsafe there.
    pub fn secret_name(&self, session: Option<&str>) -> Option<String> {
        let template = &self.fields.secret;
        if !template.contains(SESSION_VARIABLE) {
            return Some(template.clone());
        }
        let session = session?;
        let name = template.replace(SESSION_VARIABLE, session);

        // A session's name must not choose where the secret is kept, or which part of it is meant. In a reference to
        // AWS, `:` could form an ARN and `#` selects a field.
        let is_in_aws = template.starts_with(AWS_PREFIX);
        let changes_store = name.starts_with(AWS_PREFIX) != is_in_aws;
        let has_aws_syntax = is_in_aws && session.contains([':', '#']);
        if changes_store || has_aws_syntax { None } else { Some(name) }
    }

    /// Returns the text that the sandbox sees instead of the secret. It depends only on the secret's name, so it stays
    /// the same when the secret is rotated.
    pub(crate) fn placeholder(&self) -> String {
        let hash = blake3::hash(self.fields.secret.as_bytes()).to_hex();
        format!("hearth-placeholder-{}", &hash[..PLACEHOLDER_HASH_DIGITS])
    }

    /// Returns the name and the value of the environment variable that holds the placeholder, if there is one.
    pub fn variable(&self) -> Option<(String, String)> {
        Some((self.fields.env.clone()?, self.placeholder()))
    }

    /// Returns the header's value with `secret` in it, or `None` if no header can hold that secret.
    pub(crate) fn header_value(&self, secret: &str) -> Option<HeaderValue> {
        let text = match self.basic_token(secret) {
            Some(token) => format!("Basic {token}"),
            None => self.fields.value.as_deref().unwrap_or(SECRET_VARIABLE).replace(SECRET_VARIABLE, secret),
        };
        let mut value = HeaderValue::try_from(text).ok()?;
        // HTTP/2 does not index a sensitive header, so a sandbox cannot guess the secret from how well headers
        // compress.
        value.set_sensitive(true);
        Some(value)
    }

    /// Returns the forms that `secret` takes when a response echoes the header: unchanged, escaped in a JSON string,
    /// and encoded for Basic authentication. The forms come in the same order for every secret.
    pub(crate) fn echoed_forms(&self, secret: &str) -> impl Iterator<Item = String> + use<> {
        // Some JSON encoders also escape `/`.
        let escape_slashes = |text: &str| text.replace('/', r"\/");

        let in_json = secret.replace('\\', r"\\").replace('"', "\\\"");
        let plain_forms = [secret.to_owned(), escape_slashes(&in_json), in_json];
        let mut basic_forms = Vec::new();
        if let Some(token) = self.basic_token(secret) {
            let unpadded = token.trim_end_matches('=');
            basic_forms = vec![escape_slashes(unpadded), unpadded.to_owned()];
        }
        plain_forms.into_iter().chain(basic_forms)
    }

    /// Returns `user:secret` in Base64, if this credential uses Basic authentication.
    fn basic_token(&self, secret: &str) -> Option<String> {
        let user = self.fields.basic_user.as_ref()?;
        Some(BASE64_STANDARD.encode(format!("{user}:{secret}")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn secret_name(template: &str, session: Option<&str>) -> Option<String> {
        let credential: Credential = serde_json::from_value(json!({"host": "a.test", "secret": template})).unwrap();
        credential.secret_name(session)
    }

    #[test]
    fn a_sessions_name_replaces_the_variable() {
        assert_eq!(secret_name("drive-{session}", Some("a:b")).unwrap(), "drive-a:b");
        assert_eq!(secret_name("aws-sm:users/{session}#token", Some("ann")).unwrap(), "aws-sm:users/ann#token");
    }

    #[test]
    fn a_name_with_the_variable_needs_a_session() {
        assert_eq!(secret_name("drive-{session}", None), None);
    }

    #[test]
    fn a_sessions_name_cannot_choose_where_the_secret_is_kept() {
        assert_eq!(secret_name("{session}", Some("aws-sm:root")), None);
        assert_eq!(secret_name("aws-sm:{session}", Some("arn:aws:other")), None);
    }
}
