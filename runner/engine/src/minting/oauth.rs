//! Requests OAuth 2 tokens: with a client's credentials, with a refresh token, or for a Google service account.

use futures_util::future::BoxFuture;
use hearth_gateway::OAuth2;
use hearth_model::clock;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, StatusCode};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use oauth2::basic::{BasicClient, BasicTokenResponse};
use oauth2::{
    AsyncHttpClient, AuthType, ClientId, ClientSecret, HttpRequest, HttpResponse, RefreshToken, RequestTokenError,
    Scope, TokenResponse, TokenUrl,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Fetch;
use super::service::{Failure, FailureKind};
use super::slot::{Minted, Validity};

/// How long a token is assumed to last if its provider does not say.
const DEFAULT_LIFETIME_SECONDS: f64 = 3600.0;
const MAX_LIFETIME_SECONDS: f64 = 365.0 * 86_400.0;
const ASSERTION_LIFETIME_SECONDS: i64 = 600;
const JWT_BEARER_GRANT: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";

/// What a provider has issued.
pub(super) struct Issued {
    pub access_token: Minted,
    pub refresh_token: Option<String>,
}

/// The fields of a Google service account's JSON key.
#[derive(Deserialize)]
struct ServiceAccount {
    client_email: String,
    private_key: String,
    private_key_id: Option<String>,
}

impl Fetch {
    /// Gets a token that belongs to the client itself, and to no user.
    pub(super) async fn request_client_token(&self, oauth2: &OAuth2) -> Result<Minted, String> {
        let issued = match serde_json::from_str(self.sources.secret().unwrap_or_default()) {
            Ok(account) => self.request_for_service_account(oauth2, account).await,
            Err(_) => self.request_as_client(oauth2, None).await,
        };
        issued.map(|issued| issued.access_token).map_err(|failure| failure.cause)
    }

    /// Sends the client's secret in Basic authentication, which every provider should accept. Some want it in the form,
    /// so a refused request is repeated in that way. A refusal has not used up the refresh token.
    pub(super) async fn request_as_client(
        &self,
        oauth2: &OAuth2,
        refresh_token: Option<&str>,
    ) -> Result<Issued, Failure> {
        let first = match self.request_with(AuthType::BasicAuth, oauth2, refresh_token).await {
            Err(first) if matches!(first.kind, FailureKind::InvalidClient | FailureKind::Refused) => first,
            outcome => return outcome,
        };
        if self.sources.secret.is_none() {
            return Err(first);
        }
        match self.request_with(AuthType::RequestBody, oauth2, refresh_token).await {
            // A provider that takes only Basic authentication has given its real reason in its first answer.
            Err(second) if second.kind == FailureKind::InvalidClient => Err(first),
            outcome => outcome,
        }
    }

    async fn request_with(
        &self,
        auth: AuthType,
        oauth2: &OAuth2,
        refresh_token: Option<&str>,
    ) -> Result<Issued, Failure> {
        let client_id = oauth2.client_id.clone().ok_or_else(|| {
            format!(
                "the secret {} is no Google service account's JSON key; set `oauth2.client_id`",
                self.quoted_secret_name()
            )
        })?;
        let token_url = TokenUrl::new(oauth2.token_url.clone()).map_err(|error| error.to_string())?;
        let mut client = BasicClient::new(ClientId::new(client_id)).set_token_uri(token_url).set_auth_type(auth);
        if let Some(secret) = self.sources.secret() {
            client = client.set_client_secret(ClientSecret::new(secret.into()));
        }

        let provider = Provider { fetch: self, url: &oauth2.token_url, grant: refresh_token.unwrap_or_default() };
        let scopes: Vec<_> = oauth2.scopes.iter().cloned().map(Scope::new).collect();
        let began = clock::now();
        let response = match refresh_token.map(|token| RefreshToken::new(token.into())) {
            Some(token) => {
                let mut request = client.exchange_refresh_token(&token).add_scopes(scopes);
                for (name, value) in &oauth2.params {
                    request = request.add_extra_param(name, value);
                }
                request.request_async(&provider).await
            }
            None => {
                let mut request = client.exchange_client_credentials().add_scopes(scopes);
                for (name, value) in &oauth2.params {
                    request = request.add_extra_param(name, value);
                }
                request.request_async(&provider).await
            }
        };
        match response {
            Ok(response) => Ok(issued(&response, began)),
            Err(RequestTokenError::Request(failure)) => Err(failure),
            Err(error) => Err(error.to_string().into()),
        }
    }

    async fn request_for_service_account(&self, oauth2: &OAuth2, account: ServiceAccount) -> Result<Issued, Failure> {
        let began = clock::now();
        let assertion = sign_assertion(oauth2, account, began / 1000).map_err(|error| {
            format!("the `private_key` in the secret {} cannot sign: {error}", self.quoted_secret_name())
        })?;
        let fields = [("grant_type", JWT_BEARER_GRANT), ("assertion", &assertion)];
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let headers =
            HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"))]);

        let provider = Provider { fetch: self, url: &oauth2.token_url, grant: &assertion };
        let response = serde_json::from_value(provider.request(headers, form.into()).await?);
        Ok(issued(&response.map_err(|error| error.to_string())?, began))
    }
}

/// Returns the JWT with which a service account asks for a token (RFC 7523). `params` become claims, such as `sub`.
fn sign_assertion(oauth2: &OAuth2, account: ServiceAccount, now_seconds: i64) -> jsonwebtoken::errors::Result<String> {
    let mut claims = json!(oauth2.params);
    claims["iss"] = account.client_email.into();
    claims["scope"] = oauth2.scopes.join(" ").into();
    claims["aud"] = oauth2.token_url.as_str().into();
    claims["iat"] = now_seconds.into();
    claims["exp"] = (now_seconds + ASSERTION_LIFETIME_SECONDS).into();
    let header = Header { kid: account.private_key_id, ..Header::new(Algorithm::RS256) };
    jsonwebtoken::encode(&header, &claims, &EncodingKey::from_rsa_pem(account.private_key.as_bytes())?)
}

/// `began` is when the request was sent, so the token's end is never overestimated.
fn issued(response: &BasicTokenResponse, began: i64) -> Issued {
    let lifetime_millis = response.expires_in().unwrap_or_default().as_millis() as i64;
    let validity = Validity { from: began, until: began + lifetime_millis };
    Issued {
        access_token: Minted { value: response.access_token().secret().clone(), aws_keys: None, validity },
        refresh_token: response.refresh_token().map(|token| token.secret().clone()),
    }
}

/// A provider's token endpoint. Many depart from the standard, so this turns each answer into a standard one.
struct Provider<'a> {
    fetch: &'a Fetch,
    url: &'a str,
    /// The refresh token or the assertion that is sent, which an error must not show.
    grant: &'a str,
}

impl Provider<'_> {
    async fn request(&self, headers: HeaderMap, form: Vec<u8>) -> Result<Value, Failure> {
        let basic = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned();
        let answer = self.fetch.post(self.url, headers, form).await?;
        if answer.status.is_success()
            && let Some(access_token) = answer.text("access_token")
        {
            let seconds = answer.number("expires_in").filter(|&seconds| seconds >= 1.0);
            return Ok(json!({
                "access_token": access_token,
                "token_type": "bearer",
                "expires_in": seconds.unwrap_or(DEFAULT_LIFETIME_SECONDS).min(MAX_LIFETIME_SECONDS) as u64,
                "refresh_token": answer.text("refresh_token"),
            }));
        }

        // Some providers send an error with the status 200.
        let is_refusal =
            matches!(answer.status, StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
                || answer.status.is_success() && answer.text("error").is_some();
        let kind = match answer.text("error") {
            Some("invalid_grant") if is_refusal => FailureKind::InvalidGrant,
            Some("invalid_client") if is_refusal => FailureKind::InvalidClient,
            _ if is_refusal => FailureKind::Refused,
            // A proxy in front of the provider has stopped waiting for it.
            _ if answer.status == StatusCode::GATEWAY_TIMEOUT => FailureKind::AnswerLost,
            _ => FailureKind::Other,
        };
        // A service account's key is never sent, and its other fields help to make sense of an error.
        let client_secret = self.fetch.sources.secret().filter(|secret| !secret.starts_with('{')).unwrap_or_default();
        let advice = match kind {
            FailureKind::InvalidClient => {
                format!("; check `oauth2.client_id` and the secret {}", self.fetch.quoted_secret_name())
            }
            FailureKind::Other if !answer.status.is_server_error() && answer.text("error").is_none() => {
                "; check `oauth2.token_url`".into()
            }
            _ => String::new(),
        };
        Err(Failure { kind, cause: answer.describe_refusal(&[client_secret, self.grant, &basic]) + &advice })
    }
}

impl<'c> AsyncHttpClient<'c> for Provider<'_> {
    type Error = Failure;
    type Future = BoxFuture<'c, Result<HttpResponse, Failure>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        let (head, form) = request.into_parts();
        Box::pin(async move { Ok(HttpResponse::new(self.request(head.headers, form).await?.to_string().into())) })
    }
}
