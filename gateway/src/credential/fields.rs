//! A credential as a user writes it and as it is stored, with the checks that it must pass. The errors are shown to
//! the user.

use hyper::Method;
use hyper::header::HeaderName;
use serde::{Deserialize, Serialize};

use super::token_kind::{Aws, GithubApp, OAuth2, TokenKind};
use super::token_service::TokenService;
use crate::destination::Scheme;
use crate::pattern::Pattern;
use crate::secret::{SESSION_VARIABLE, check_secret_reference};
use crate::{headers, path};

/// The variable that stands for the secret in a credential's `value`.
pub(super) const SECRET_VARIABLE: &str = "{secret}";
const MAX_METHODS: usize = 32;
const MAX_TEXT_BYTES: usize = 1024;

// The fields have plain comments, because doc comments would become part of the API's description.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Credential", description = "A rule that puts a secret into a header")]
#[serde(deny_unknown_fields, expecting = "a credential, with `host` and `secret`")]
pub(super) struct Fields {
    pub host: Pattern,
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_prefix: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub methods: Option<Vec<String>>,
    pub header: Option<String>,
    // A template for the header's value, such as "Bearer {secret}".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    // If this is set, the header is Basic authentication, with the secret as the password.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub basic_user: Option<String>,
    // The secret's name, which may contain "{session}". Only some kinds of token can do without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    // The environment variable in which the sandbox gets the placeholder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub env: Option<String>,
    // Whether a request is refused if the secret cannot be used. Otherwise it is sent without the secret.
    pub required: Option<bool>,
    // How many requests may get the credential, such as "1000/h".
    #[serde(default, deserialize_with = "super::limit::deserialize_text", skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oauth2: Option<Box<OAuth2>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub github_app: Option<Box<GithubApp>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aws: Option<Box<Aws>>,
}

impl Fields {
    /// Checks every field, fills in the defaults and normalises the spellings. Returns the parsed header name.
    pub fn normalise(&mut self) -> Result<HeaderName, String> {
        self.normalise_host_and_port()?;
        self.normalise_path_prefix()?;
        self.normalise_methods()?;
        let header = self.normalise_header()?;
        self.check_value()?;
        self.check_secret()?;
        self.check_env()?;
        self.required.get_or_insert(true);
        Ok(header)
    }

    pub fn token_kind(&self) -> Option<TokenKind<'_>> {
        let oauth2 = self.oauth2.as_deref().map(TokenKind::OAuth2);
        oauth2.or(self.github_app.as_deref().map(TokenKind::GithubApp)).or(self.aws.as_deref().map(TokenKind::Aws))
    }

    /// Checks the table for tokens, if there is one, and fills in its defaults. Returns its token service. Call this before
    /// [`Self::normalise`].
    pub fn normalise_token_kind(&mut self) -> Result<Option<TokenService>, String> {
        let service = match (&mut self.oauth2, &mut self.github_app, &self.aws) {
            (None, None, None) => return Ok(None),
            (Some(oauth2), None, None) => oauth2.normalise()?,
            (None, Some(app), None) => app.normalise()?,
            (None, None, Some(aws)) => {
                aws.check()?;
                if !self.sets_authorization() || self.value.is_some() || self.basic_user.is_some() {
                    return Err("`aws` signs the whole request; remove `header`, `value` and `basic_user`".into());
                }
                return Ok(None);
            }
            _ => return Err("a credential has only one of `oauth2`, `github_app` and `aws`".into()),
        };
        if self.sets_authorization() && self.basic_user.is_none() {
            self.value.get_or_insert(format!("Bearer {SECRET_VARIABLE}"));
        }
        Ok(Some(service))
    }

    fn sets_authorization(&self) -> bool {
        self.header.as_ref().is_none_or(|name| name.eq_ignore_ascii_case("authorization"))
    }

    fn check_secret(&self) -> Result<(), String> {
        match (&self.secret, self.token_kind()) {
            (Some(name), _) => check_secret_template(name),
            (None, Some(TokenKind::Aws(_))) => Ok(()),
            // A public client has no secret of its own.
            (None, Some(TokenKind::OAuth2(oauth2))) if oauth2.refresh_token.is_some() => Ok(()),
            (None, _) => Err("missing field `secret`, which names a secret that `hearth secret set` has stored".into()),
        }
    }

    /// Leaves the port in `port`, and none in `host`.
    fn normalise_host_and_port(&mut self) -> Result<(), &'static str> {
        if !self.host.is_host_or_domain() {
            return Err("a credential's `host` is one host or `*.domain`, and not `*` or a range");
        }
        if self.host.port.is_some() && self.port.is_some() {
            return Err("a credential has its port in `host` or in `port`, not both");
        }

        let port = self.host.port.take().or(self.port).unwrap_or(Scheme::Https.default_port());
        if port == 0 || port == Scheme::Http.default_port() {
            return Err("a credential is injected only over TLS; its `port` is usually 443");
        }
        self.port = Some(port);
        Ok(())
    }

    fn normalise_path_prefix(&mut self) -> Result<(), &'static str> {
        let Some(prefix) = &mut self.path_prefix else { return Ok(()) };
        let is_plain_path = prefix.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*".contains(&byte));
        match path::normalise(prefix) {
            Some(normalised) if is_plain_path => {
                *prefix = normalised;
                Ok(())
            }
            _ => Err(
                "`path_prefix` is a URL-encoded path, such as \"/v1/\", with no query or `*`; it covers all beneath it",
            ),
        }
    }

    fn normalise_methods(&mut self) -> Result<(), &'static str> {
        let Some(methods) = &mut self.methods else { return Ok(()) };
        for method in methods.iter_mut() {
            method.make_ascii_uppercase();
        }

        let is_method = |method: &String| method != "*" && method.parse::<Method>().is_ok();
        if !(1..=MAX_METHODS).contains(&methods.len()) || !methods.iter().all(is_method) {
            return Err("`methods` is a list such as [\"GET\", \"POST\"]; leave it out for all methods");
        }
        Ok(())
    }

    fn normalise_header(&mut self) -> Result<HeaderName, &'static str> {
        let name = self.header.get_or_insert("Authorization".into());
        match name.parse() {
            Ok(header) if headers::may_carry_a_credential(&header) => Ok(header),
            _ => Err(
                "`header` is a header's name, such as \"Authorization\", and not one that frames or routes the request",
            ),
        }
    }

    fn check_value(&self) -> Result<(), &'static str> {
        if self.value.is_some() && self.basic_user.is_some() {
            return Err("give `value` or `basic_user`, and not both");
        }
        if let Some(value) = &self.value {
            // `${secret}` and `{{secret}}` are other tools' syntax, and would leave stray characters in the header.
            let has_foreign_syntax = value.contains("${") || value.contains("{{");
            if !is_short_line(value) || !value.contains(SECRET_VARIABLE) || has_foreign_syntax {
                return Err(
                    "`value` is one line with `{secret}` in it, such as \"Bearer {secret}\", and no `$` or other brace at that",
                );
            }
        }
        if let Some(user) = &self.basic_user
            && (!is_short_line(user) || user.contains(':'))
        {
            return Err("`basic_user` is a user's name, with no colon");
        }
        Ok(())
    }

    fn check_env(&self) -> Result<(), &'static str> {
        let Some(name) = &self.env else { return Ok(()) };
        let is_variable_name = is_short_line(name) && !name.is_empty() && !name.contains('=');
        let is_set_by_hearth = name == "PORT" || name.to_uppercase().ends_with("_PROXY");
        if !is_variable_name || is_set_by_hearth {
            return Err("`env` is the name of a variable for the placeholder alone, such as \"EXAMPLE_API_KEY\"");
        }
        Ok(())
    }
}

/// Checks the name of a secret, which may contain `{session}`.
pub(super) fn check_secret_template(name: &str) -> Result<(), String> {
    // Any valid session name will do to check the rest of the name.
    check_secret_reference(&name.replace(SESSION_VARIABLE, "s"))
}

pub(super) fn is_short_line(text: &str) -> bool {
    text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control)
}
