//! Requests an installation token of a GitHub App.

use hearth_gateway::GithubApp;
use hearth_model::clock;
use hearth_model::config::Repository;
use hyper::HeaderMap;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

use super::Fetch;
use super::slot::{Minted, Validity};

/// A JWT is dated back by this much, in case GitHub's clock is behind.
const CLOCK_SKEW_SECONDS: i64 = 60;
/// GitHub allows ten minutes, by its own clock.
const JWT_LIFETIME_SECONDS: i64 = 540;
const TOKEN_LIFETIME_MILLIS: i64 = 3_600_000;
/// A token's end is given by GitHub's clock. If this host's is far ahead, the token is still used for this long.
const MIN_TOKEN_LIFETIME_MILLIS: i64 = 60_000;

impl Fetch {
    pub(super) async fn request_installation_token(&self, app: &GithubApp) -> Result<Minted, String> {
        let (installation, scope) = installation_and_scope(app, self.key.repository)?;
        let began = clock::now();
        let jwt = sign_jwt(app, self.sources.secret().unwrap_or_default(), began / 1000).map_err(|_| {
            format!(
                "the secret {} is no RSA private key; set it to the app's whole .pem file",
                self.quoted_secret_name()
            )
        })?;

        let headers = HeaderMap::from_iter([
            (AUTHORIZATION, HeaderValue::try_from(format!("Bearer {jwt}")).map_err(|error| error.to_string())?),
            (ACCEPT, HeaderValue::from_static("application/vnd.github+json")),
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        ]);
        let url = app.token_url(installation);
        let answer = self.post(&url, headers, scope.to_string().into()).await.map_err(|failure| failure.cause)?;
        let token = answer.text("token").filter(|_| answer.status.is_success());
        let token = token.ok_or_else(|| {
            let refusal = answer.describe_refusal(&[&jwt]);
            format!(
                "{refusal}; check `github_app`, the app's installation and the secret {}",
                self.quoted_secret_name()
            )
        })?;

        let ends = answer.text("expires_at").and_then(|time| time.parse::<jiff::Timestamp>().ok());
        let lifetime = ends.map_or(TOKEN_LIFETIME_MILLIS, |ends| ends.as_millisecond() - began);
        let until = began + lifetime.clamp(MIN_TOKEN_LIFETIME_MILLIS, TOKEN_LIFETIME_MILLIS);
        Ok(Minted { value: token.into(), aws_keys: None, validity: Validity { from: began, until } })
    }
}

/// Returns the installation's number, and the body of the request, which narrows the token.
fn installation_and_scope(app: &GithubApp, delivered: Option<Repository>) -> Result<(u64, Value), String> {
    let mut scope = json!({});
    if let Some(permissions) = &app.permissions {
        scope["permissions"] = json!(permissions);
    }
    if let Some(installation) = app.fixed_installation() {
        if let Some(repositories) = &app.repositories {
            scope["repositories"] = json!(repositories);
        }
        return Ok((installation, scope));
    }

    let Repository { id, installation } = delivered.ok_or(
        "with `installation = \"webhook\"`, only a session that a delivery of the GitHub App has made gets a token, and \
         this sandbox is none; if it is a session that something else has made, delete it",
    )?;
    let installation = installation.ok_or(
        "the delivery that made this session named no installation; have the GitHub App's own webhook send the events, \
         and not the repository's, and then delete the session",
    )?;
    scope["repository_ids"] = json!([id]);
    Ok((installation, scope))
}

fn sign_jwt(app: &GithubApp, private_key: &str, now_seconds: i64) -> jsonwebtoken::errors::Result<String> {
    let claims =
        json!({"iss": app.app_id, "iat": now_seconds - CLOCK_SKEW_SECONDS, "exp": now_seconds + JWT_LIFETIME_SECONDS});
    jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &EncodingKey::from_rsa_pem(private_key.as_bytes())?)
}
