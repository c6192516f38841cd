//! A [`Credential`] is a rule that puts a secret into a header of the requests that it matches. The sandbox never sees
//! the secret. It sees only a placeholder, in its environment and wherever a response echoes the secret.
//!
//! A credential with a [`TokenKind`] puts a short-lived token there instead, which the server gets with the secret.

mod fields;
mod limit;
mod token_kind;
mod token_service;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::fields::{Fields, SECRET_VARIABLE};
pub use self::limit::Limit;
pub use self::token_kind::{Aws, GithubApp, OAuth2, TokenKind};
use self::token_service::TokenService;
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
    pub(crate) token_service: Option<TokenService>,
    limit: Option<Limit>,
    rule_id: blake3::Hash,
    token_settings_id: blake3::Hash,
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
        let token_service = fields.normalise_token_kind()?;
        let header = fields.normalise()?;
        let limit = fields.limit.as_deref().map(Limit::parse).transpose()?;

        let id_of = |parts: serde_json::Value| blake3::hash(parts.to_string().as_bytes());
        let rule_id = id_of(json!([fields.host, fields.port, fields.path_prefix, fields.methods, header.as_str()]));
        let token_settings_id = id_of(json!([fields.secret, fields.oauth2, fields.github_app, fields.aws]));
        Ok(Self { fields, header, token_service, limit, rule_id, token_settings_id })
    }
}

impl Credential {
    /// Returns the hosts and the port that this credential is for.
    pub fn hosts(&self) -> Pattern {
        let mut hosts = self.fields.host.clone();
        hosts.port = self.fields.port;
        hosts
    }

    pub fn token_kind(&self) -> Option<TokenKind<'_>> {
        self.fields.token_kind()
    }

    /// Returns a value that two credentials share if they can use the same token.
    pub fn token_settings_id(&self) -> blake3::Hash {
        self.token_settings_id
    }

    /// Returns a value that stays the same for as long as the credential sets the same header of the same requests.
    pub fn rule_id(&self) -> blake3::Hash {
        self.rule_id
    }

    pub fn limit(&self) -> Option<Limit> {
        self.limit
    }

    /// Returns where the secrets of this credential are sent, if that is a token service.
    pub fn token_destination(&self) -> Option<&Destination> {
        self.token_service.as_ref().map(|service| &service.destination)
    }

    /// Returns whether the credential's token is for the repository whose delivery made the session.
    pub fn needs_github_delivery(&self) -> bool {
        self.fields.github_app.as_ref().is_some_and(|app| app.fixed_installation().is_none())
    }

    pub(crate) fn matches_destination(&self, destination: &Destination) -> bool {
        self.fields.port == Some(destination.port) && self.fields.host.matches(destination)
    }

    /// Returns how closely this credential matches a request, or `None` if it does not match. A path that could not be
    /// normalised matches no prefix.
    pub(crate) fn matches_request(
        &self,
        method: &Method,
        sent_path: &str,
        normalised_path: Option<&str>,
    ) -> Option<Specificity> {
        if let Some(methods) = &self.fields.methods
            && !methods.iter().any(|listed| listed == method.as_str())
        {
            return None;
        }
        let Some(prefix) = self.path_prefix() else { return Some(Specificity::AnyPath) };
        // The path of an AWS request may name an object, so it is sent unchanged. It must then match in both forms.
        let matches_as_sent = self.fields.aws.is_none() || path::is_within(sent_path, prefix);
        if matches_as_sent && path::is_within(normalised_path?, prefix) {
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

    /// Returns the name of the credential's `secret`, with `session` in place of `{session}`. The error is shown to the
    /// sandbox.
    pub fn secret_name(&self, session: Option<&str>) -> Result<Option<String>, &'static str> {
        self.fields.secret.as_ref().map(|template| fill_in_session(template, session)).transpose()
    }

    /// Does the same as [`Self::secret_name`] for the secret that holds the refresh token.
    pub fn refresh_token_name(&self, session: Option<&str>) -> Result<Option<String>, &'static str> {
        self.refresh_token_template().map(|template| fill_in_session(template, session)).transpose()
    }

    fn refresh_token_template(&self) -> Option<&String> {
        self.fields.oauth2.as_ref()?.refresh_token.as_ref()
    }

    /// Returns the names of all secrets that the credential uses, except for those that do not exist for `session`.
    pub fn secret_names(&self, session: Option<&str>) -> impl Iterator<Item = String> + use<> {
        [self.secret_name(session), self.refresh_token_name(session)].into_iter().flatten().flatten()
    }

    /// Returns whether the credential gets its tokens with the secret of this name.
    pub fn mints_with(&self, secret: &str, session: Option<&str>) -> bool {
        self.token_kind().is_some() && self.secret_names(session).any(|name| name == secret)
    }

    /// Returns the text that the sandbox sees instead of the secret. It depends only on the secret's name, so it stays
    /// the same when the secret is rotated.
    pub(crate) fn placeholder(&self) -> String {
        let hash = blake3::hash(self.fields.secret.as_deref().unwrap_or_default().as_bytes()).to_hex();
        format!("hearth-placeholder-{}", &hash[..PLACEHOLDER_HASH_DIGITS])
    }

    /// Returns the environment variables that the credential sets. AWS's SDKs need keys to sign with, and a region.
    pub fn variables(&self) -> Vec<(String, String)> {
        let mut variables = Vec::from_iter(self.fields.env.clone().map(|name| (name, self.placeholder())));
        if let Some(aws) = &self.fields.aws {
            variables
                .extend(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name.into(), self.placeholder())));
            variables.extend(["AWS_REGION", "AWS_DEFAULT_REGION"].map(|name| (name.into(), aws.region.clone())));
        }
        variables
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

/// Puts a session's name in place of `{session}`. Fails if there is no session, or if its name is unsafe there.
fn fill_in_session(template: &str, session: Option<&str>) -> Result<String, &'static str> {
    if !template.contains(SESSION_VARIABLE) {
        return Ok(template.into());
    }
    let session = session
        .ok_or("the secret's name has `{session}`, and this sandbox is no session; call with `Hearth-Session`")?;
    let name = template.replace(SESSION_VARIABLE, session);

    // A session's name must not choose where the secret is kept, or which part of it is meant. In a reference to AWS,
    // `:` could form an ARN and `#` selects a field.
    let is_in_aws = template.starts_with(AWS_PREFIX);
    let changes_store = name.starts_with(AWS_PREFIX) != is_in_aws;
    let has_aws_syntax = is_in_aws && session.contains([':', '#']);
    if changes_store || has_aws_syntax {
        return Err("this session's name cannot stand for `{session}` in the secret's name");
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret_name(template: &str, session: Option<&str>) -> Option<String> {
        let credential: Credential = serde_json::from_value(json!({"host": "a.test", "secret": template})).unwrap();
        credential.secret_name(session).ok().flatten()
    }

    /// Parses a credential for `a.test` with the secret `key`, and with these fields too.
    fn parse(mut fields: serde_json::Value) -> Result<Credential, String> {
        fields["host"] = "a.test".into();
        fields["secret"] = "key".into();
        serde_json::from_value(fields).map_err(|error| error.to_string())
    }

    #[test]
    fn a_token_is_a_bearer_token_by_default() {
        let credential = parse(json!({"github_app": {"app_id": 1, "installation": 2}})).unwrap();
        assert_eq!(credential.header_value("t").unwrap(), "Bearer t");
    }

    #[test]
    fn a_table_for_tokens_reads_back_as_it_was_stored() {
        let oauth2 = json!({"oauth2": {"scopes": ["a"]}, "limit": "5/h"});
        let github_app = json!({"github_app": {"app_id": 1, "installation": "webhook"}, "basic_user": "a"});
        for fields in [oauth2, github_app, json!({"aws": {"service": "s3", "region": "a"}})] {
            let credential = parse(fields).unwrap();
            assert_eq!(parse(json!(credential)).unwrap(), credential);
        }
    }

    #[test]
    fn a_table_for_tokens_that_is_unsafe_or_unclear_is_refused() {
        let app = |name: &str, value| json!({"github_app": {"app_id": 1, "installation": 2, name: value}});
        for (fields, cause) in [
            (json!({"oauth2": {"token_url": "http://a.test/", "client_id": "a"}}), "https://"),
            (json!({"oauth2": {"client_id": "a"}}), "`oauth2.token_url`"),
            (json!({"oauth2": {"params": {"client_secret": "a"}}}), "sets `client_secret` itself"),
            (json!({"oauth2": {"refresh_token": "aws-sm:a"}}), "`hearth secret set`"),
            (json!({"oauth2": {}, "limit": 100}), "1000/h"),
            (json!({"oauth2": {}, "aws": {"service": "s3", "region": "a"}}), "only one of"),
            (json!({"aws": {"service": "sts", "region": "a"}}), "keys of its own"),
            (json!({"aws": {"service": "s3", "region": "a"}, "value": "{secret}"}), "signs the whole request"),
            (app("repositories", json!([])), "leave it out for all"),
            (app("repositories", json!(["acme/site"])), "without their owner"),
            (app("permissions", json!({})), "leave it out for all"),
        ] {
            let error = parse(fields).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_path_of_an_aws_request_must_be_within_the_prefix_in_both_its_forms() {
        let credential = parse(json!({"aws": {"service": "s3", "region": "a"}, "path_prefix": "/mine/"})).unwrap();
        let matches = |path| credential.matches_request(&Method::GET, path, path::normalise(path).as_deref()).is_some();
        assert_eq!(["/mine/a/../b", "/mine/../other", "/other/../mine/a"].map(matches), [true, false, false]);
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
