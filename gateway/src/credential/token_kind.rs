//! The tables `oauth2`, `github_app` and `aws` of a credential, with the checks that they must pass. Each says how the
//! server gets a short-lived token for the credential. The errors are shown to the user.
//!
//! The fields have plain comments, because doc comments would become part of the API's description.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::fields::{check_secret_template, is_short_line};
use super::token_service::TokenService;
use crate::secret::AWS_PREFIX;

const GOOGLE_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const GITHUB_API: &str = "https://api.github.com";
const FROM_WEBHOOK: &str = "webhook";
const MAX_REPOSITORIES: usize = 500;
const MAX_ENTRIES: usize = 100;
/// The parameters of a token request that Hearth sets itself.
const OWN_PARAMETERS: [&str; 6] = ["grant_type", "client_id", "client_secret", "refresh_token", "scope", "assertion"];
/// These services answer with keys, which the sandbox would then hold.
const AWS_TOKEN_SERVICES: [&str; 2] = ["sts", "s3express"];

/// How a credential's token is obtained.
#[derive(Clone, Copy)]
pub enum TokenKind<'a> {
    OAuth2(&'a OAuth2),
    GithubApp(&'a GithubApp),
    Aws(&'a Aws),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `token_url` and `client_id`")]
pub struct OAuth2 {
    // This may be left out only for a Google service account.
    #[serde(default)]
    pub token_url: String,
    // A Google service account has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(default)]
    pub scopes: Vec<String>,
    // The name of the secret that holds a refresh token. It may contain "{session}".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh_token: Option<String>,
    // More parameters of the token request, such as `audience`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
}

impl OAuth2 {
    pub(super) fn normalise(&mut self) -> Result<TokenService, String> {
        if self.token_url.is_empty() && self.client_id.is_none() {
            self.token_url = GOOGLE_TOKEN_URL.into();
        }
        let service = TokenService::at(&self.token_url).map_err(|cause| format!("`oauth2.token_url`: {cause}"))?;

        if let Some(name) = &self.refresh_token {
            check_secret_template(name).map_err(|cause| format!("`oauth2.refresh_token` names a secret: {cause}"))?;
            // A grant that has failed is tried again when its secret is set, and Hearth cannot see that happen in AWS.
            if name.starts_with(AWS_PREFIX) {
                return Err("`oauth2.refresh_token` cannot be in AWS; store it with `hearth secret set`".into());
            }
            self.client_id.as_ref().ok_or("`oauth2.refresh_token` needs `oauth2.client_id` too")?;
        }
        if self.client_id.as_ref().is_some_and(|id| !is_word(id)) {
            return Err("`oauth2.client_id` is one word".into());
        }
        if self.scopes.len() > MAX_ENTRIES || !self.scopes.iter().all(|scope| is_word(scope)) {
            return Err(format!(
                "`oauth2.scopes` is a list of up to {MAX_ENTRIES} words, such as [\"read\", \"write\"]"
            ));
        }
        if let Some(name) = self.params.keys().find(|name| OWN_PARAMETERS.contains(&name.as_str())) {
            return Err(format!("Hearth sets `{name}` itself; remove it from `oauth2.params`"));
        }
        if !is_small_table(&self.params) {
            return Err(format!("`oauth2.params` has up to {MAX_ENTRIES} values of one line each"));
        }
        Ok(service)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `app_id` and `installation`")]
pub struct GithubApp {
    #[serde(deserialize_with = "text_or_number")]
    pub app_id: String,
    // The installation's number, or "webhook".
    #[serde(deserialize_with = "text_or_number")]
    installation: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repositories: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permissions: Option<BTreeMap<String, String>>,
    #[serde(default = "default_github_api")]
    pub api: String,
}

fn default_github_api() -> String {
    GITHUB_API.into()
}

/// GitHub shows its ids as numbers, so people write them with and without quotes.
fn text_or_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "an id is a number or a text")]
    enum Id {
        Text(String),
        Number(u64),
    }
    Ok(match Id::deserialize(deserializer)? {
        Id::Text(text) => text,
        Id::Number(number) => number.to_string(),
    })
}

impl GithubApp {
    /// Returns the installation's number, or `None` if it comes from the delivery that made the session.
    pub fn fixed_installation(&self) -> Option<u64> {
        self.installation.parse().ok()
    }

    /// Returns the URL that gives tokens of an installation.
    pub fn token_url(&self, installation: u64) -> String {
        format!("{}/app/installations/{installation}/access_tokens", self.api)
    }

    pub(super) fn normalise(&mut self) -> Result<TokenService, String> {
        if !is_word(&self.app_id) {
            return Err("`github_app.app_id` is the App ID or the Client ID in the app's settings".into());
        }
        if self.fixed_installation().is_none() && self.installation != FROM_WEBHOOK {
            return Err(format!("`github_app.installation` is the installation's number, or \"{FROM_WEBHOOK}\""));
        }
        self.check_repositories()?;
        // GitHub reads an empty table as no limit, which is the opposite of what it seems to say.
        if self.permissions.as_ref().is_some_and(|table| table.is_empty() || !is_small_table(table)) {
            return Err(
                "`github_app.permissions` is like { issues = \"write\" }; leave it out for all of the app's".into()
            );
        }

        self.api = self.api.trim_end_matches('/').into();
        TokenService::at(&format!("{}/app/installations", self.api))
            .map_err(|cause| format!("`github_app.api`: {cause}"))
    }

    fn check_repositories(&self) -> Result<(), String> {
        let Some(names) = &self.repositories else { return Ok(()) };
        if self.fixed_installation().is_none() {
            return Err(
                "with `installation = \"webhook\"`, the delivery names the repository; remove `repositories`".into()
            );
        }
        if !(1..=MAX_REPOSITORIES).contains(&names.len())
            || !names.iter().all(|name| is_word(name) && !name.contains('/'))
        {
            return Err(format!(
                "`github_app.repositories` has 1 to {MAX_REPOSITORIES} names without their owner, such as [\"site\"]; \
                 leave it out for all"
            ));
        }
        Ok(())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `service` and `region`")]
pub struct Aws {
    pub service: String,
    pub region: String,
}

impl Aws {
    pub(super) fn check(&self) -> Result<(), String> {
        let is_name =
            |text: &str| is_word(text) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if !is_name(&self.service) || !is_name(&self.region) {
            return Err("`aws` is like { service = \"s3\", region = \"eu-west-1\" }, in lower case".into());
        }
        if AWS_TOKEN_SERVICES.contains(&self.service.as_str()) {
            return Err(format!(
                "`{}` would give the sandbox keys of its own; name the service that it needs",
                self.service
            ));
        }
        Ok(())
    }

    /// Returns whether the service has S3's own rules for signatures.
    pub(crate) fn is_s3(&self) -> bool {
        matches!(self.service.as_str(), "s3" | "s3-object-lambda" | "s3-outposts")
    }
}

fn is_word(text: &str) -> bool {
    is_short_line(text) && !text.is_empty() && !text.contains(' ')
}

fn is_small_table(table: &BTreeMap<String, String>) -> bool {
    table.len() <= MAX_ENTRIES && table.iter().all(|(name, value)| is_word(name) && is_short_line(value))
}
