//! Refreshes an OAuth grant so that no refresh token is used twice. A provider that rotates its refresh tokens takes a
//! second use for theft, and revokes the grant.
//!
//! | Step | After a crash in this step |
//! |---|---|
//! | 1. Read the grant, and use its access token if that is fresh. | Nothing has happened. |
//! | 2. Record that a refresh has begun. Only one host can. | The refresh token may have been used. |
//! | 3. Ask the provider. | The same. |
//! | 4. Commit the new tokens. | They are in the database. |
//!
//! An answer that is lost has the effect of a crash in step 3. A refresh token that may have been used is sent again only
//! if its provider has shown that it does not rotate them.

use std::time::Duration;

use hearth_db::{GrantId, GrantRecord, RefreshEnd};
use hearth_gateway::{OAuth2, Secret};
use hearth_model::{clock, new_id};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Fetch;
use super::oauth::Issued;
use super::service::{Failure, FailureKind, REFRESH_TIMEOUT};
use super::slot::{Minted, Validity};
use crate::failpoint;

/// A refresh makes up to two requests, and then commits.
const REFRESH_MILLIS: i64 = 2 * REFRESH_TIMEOUT.as_millis() as i64 + 10_000;
/// How often the grant is read while another host refreshes it.
const POLL_EVERY: Duration = Duration::from_millis(50);
/// New tokens are the only copy of the grant, so their commit is repeated through an outage of the database.
const MAX_COMMIT_TRIES: usize = 600;
const RETRY_COMMIT_AFTER: Duration = Duration::from_secs(1);

/// What is stored of a grant, as JSON.
#[derive(Serialize, Deserialize)]
struct Tokens {
    refresh_token: String,
    /// Whether the provider has ever replaced the refresh token. Some do so only now and then.
    rotates: bool,
    access_token: String,
    validity: Validity,
    /// Identifies the settings that `access_token` was requested with, such as its scopes and the client's secret.
    settings: String,
}

impl Tokens {
    fn into_access_token(self) -> Minted {
        Minted { value: self.access_token, aws_keys: None, validity: self.validity }
    }
}

/// The grant that is being refreshed.
struct Refresh<'a> {
    fetch: &'a Fetch,
    oauth2: &'a OAuth2,
    secret_name: &'a str,
    secret: &'a Secret,
    id: GrantId,
    attempt: String,
}

/// What the reading of a grant has led to.
enum Turn {
    /// There is no need to refresh.
    Fresh(Minted),
    /// This attempt is recorded. These are the tokens of the last refresh, if there was one.
    Begun(Option<Tokens>),
}

/// Whether a refresh may begin.
#[derive(Debug, PartialEq, Eq)]
enum Readiness {
    Ready,
    AnotherIsRunning,
    TokenMayBeUsedUp,
}

/// `deadline` is that of a refresh which has begun and has no known outcome.
fn readiness(deadline: Option<i64>, tokens: Option<&Tokens>, now: i64) -> Readiness {
    match deadline {
        Some(deadline) if now < deadline => Readiness::AnotherIsRunning,
        Some(_) if tokens.is_none_or(|tokens| tokens.rotates) => Readiness::TokenMayBeUsedUp,
        _ => Readiness::Ready,
    }
}

impl Fetch {
    /// Returns an access token of the grant in the credential's `refresh_token`.
    pub(super) async fn refresh(&self, oauth2: &OAuth2) -> Result<Minted, String> {
        let secret_name = self.key.refresh_token_name.as_deref().unwrap_or_default();
        let secret = self.sources.refresh_token.as_deref().ok_or("there is no refresh token")?;
        let id = self.minter.db.grant_id(&self.key.org, secret_name, &secret.value).await.map_err(database_failed)?;
        let refresh = Refresh { fetch: self, oauth2, secret_name, secret, id, attempt: new_id("refresh") };
        match refresh.wait_for_turn().await? {
            Turn::Fresh(access_token) => Ok(access_token),
            Turn::Begun(last_tokens) => refresh.run(last_tokens).await,
        }
    }
}

impl Refresh<'_> {
    async fn wait_for_turn(&self) -> Result<Turn, String> {
        let db = &self.fetch.minter.db;
        let gives_up_at = clock::now() + REFRESH_MILLIS;
        while clock::now() < gives_up_at && !self.fetch.minter.tasks.closing.is_cancelled() {
            let GrantRecord { revision, tokens, refusal, refresh_deadline } =
                db.grant(&self.id).await.map_err(database_failed)?;
            let tokens: Option<Tokens> = tokens
                .map(|json| serde_json::from_slice(&json))
                .transpose()
                .map_err(|_| "the stored grant is damaged")?;
            if let Some(refusal) = refusal {
                return Err(self.explain_refusal(&refusal));
            }
            let tokens = match tokens {
                Some(tokens) if self.is_fresh(&tokens) => return Ok(Turn::Fresh(tokens.into_access_token())),
                tokens => tokens,
            };
            match readiness(refresh_deadline, tokens.as_ref(), clock::now()) {
                Readiness::AnotherIsRunning => sleep(POLL_EVERY).await,
                Readiness::TokenMayBeUsedUp => return Err(self.explain_lost_answer()),
                Readiness::Ready if self.begin(revision).await? => return Ok(Turn::Begun(tokens)),
                // Another host has begun first.
                Readiness::Ready => {}
            }
        }
        Err("another refresh of this grant has not ended; try again".into())
    }

    fn settings(&self) -> String {
        let client_secret = self.fetch.sources.secret().unwrap_or_default();
        blake3::keyed_hash(self.fetch.key.settings.as_bytes(), client_secret.as_bytes()).to_hex().to_string()
    }

    fn is_fresh(&self, tokens: &Tokens) -> bool {
        let is_rejected = self.fetch.rejected.as_ref().is_some_and(|rejected| rejected.value == tokens.access_token);
        tokens.settings == self.settings() && !is_rejected && clock::now() < tokens.validity.renew_at()
    }

    /// Records this attempt. Returns `false` if the grant has changed since it was read at `revision`.
    async fn begin(&self, revision: i64) -> Result<bool, String> {
        let Fetch { minter, key, .. } = self.fetch;
        reach("refresh-read").await?;
        let deadline = clock::now() + REFRESH_MILLIS;
        let try_begin = async {
            if !minter.db.begin_refresh(&self.id, revision, &self.attempt, deadline).await.map_err(database_failed)? {
                return Ok(false);
            }
            // The grant of a replaced secret has lost its row, and would begin again with a token that is used up.
            if !minter.secrets.is_current(&key.org, self.secret_name, self.secret).await? {
                return Err(format!("the secret {:?} has just changed; try again", self.secret_name));
            }
            reach("refresh-begun").await.map(|()| true)
        };
        let outcome = try_begin.await;
        if outcome.is_err() {
            // Nothing has been sent, so the attempt must not look as if it had crashed.
            self.commit(RefreshEnd::Unused).await?;
        }
        outcome
    }

    async fn run(&self, last_tokens: Option<Tokens>) -> Result<Minted, String> {
        let sent = last_tokens.as_ref().map_or(&self.secret.value, |tokens| &tokens.refresh_token);
        let Issued { access_token, refresh_token } = match self.fetch.request_as_client(self.oauth2, Some(sent)).await {
            Ok(issued) => issued,
            Err(Failure { kind: FailureKind::InvalidGrant, cause }) => {
                self.commit(RefreshEnd::Refused(&cause)).await?;
                return Err(self.explain_refusal(&cause));
            }
            Err(Failure { kind, cause }) => {
                let end = if kind == FailureKind::AnswerLost { RefreshEnd::AnswerLost } else { RefreshEnd::Unused };
                return self.commit(end).await.and(Err(cause));
            }
        };

        let refresh_token = refresh_token.unwrap_or_else(|| sent.clone());
        let tokens = Tokens {
            rotates: refresh_token != *sent || last_tokens.is_some_and(|tokens| tokens.rotates),
            refresh_token,
            access_token: access_token.value,
            validity: access_token.validity,
            settings: self.settings(),
        };
        if !self.commit(RefreshEnd::Issued(serde_json::json!(tokens).to_string().as_bytes())).await? {
            return Err("the grant has changed during its refresh; try again".into());
        }
        reach("refresh-committed").await?;
        Ok(tokens.into_access_token())
    }

    /// Ends this attempt. Returns `false` if it is not the grant's current one.
    async fn commit(&self, end: RefreshEnd<'_>) -> Result<bool, String> {
        let minter = &self.fetch.minter;
        let try_commit = async || {
            reach("refresh-answered").await?;
            minter.db.end_refresh(&self.id, &self.attempt, end).await.map_err(database_failed)
        };
        let mut tries = 1;
        loop {
            match try_commit().await {
                Err(_) if tries < MAX_COMMIT_TRIES && !minter.tasks.closing.is_cancelled() => tries += 1,
                outcome => return outcome,
            }
            sleep(RETRY_COMMIT_AFTER).await;
        }
    }

    fn explain_refusal(&self, refusal: &str) -> String {
        format!(
            "{refusal}; have the user grant access again, and set the secret {:?} to the new token",
            self.secret_name
        )
    }

    fn explain_lost_answer(&self) -> String {
        format!(
            "the answer to this grant's last refresh was lost, so its refresh token may be used up; set the secret {:?} \
             to a new token, or to the same value to have the last one tried again",
            self.secret_name
        )
    }
}

/// The cause goes only to the log, because the returned text is shown to the sandbox.
fn database_failed(cause: impl std::fmt::Display) -> String {
    tracing::warn!("an OAuth grant could not be read or written: {cause}");
    "the server's database failed; try again".into()
}

async fn reach(point: &str) -> Result<(), String> {
    failpoint::reach(point).await.map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(rotates: bool) -> Tokens {
        let [refresh_token, access_token, settings] = Default::default();
        Tokens { refresh_token, rotates, access_token, validity: Validity::default(), settings }
    }

    #[test]
    fn a_running_refresh_is_awaited_until_its_deadline() {
        assert_eq!(readiness(Some(2), Some(&tokens(false)), 1), Readiness::AnotherIsRunning);
    }

    #[test]
    fn only_a_token_that_is_known_not_to_rotate_is_sent_again_after_the_deadline() {
        let outcomes = [None, Some(&tokens(true)), Some(&tokens(false))].map(|tokens| readiness(Some(2), tokens, 2));
        assert_eq!(outcomes, [Readiness::TokenMayBeUsedUp, Readiness::TokenMayBeUsedUp, Readiness::Ready]);
    }

    /// Users' databases hold this form, so it must always be read.
    #[test]
    fn stored_tokens_of_format_1_are_read() {
        let json = r#"{"refresh_token": "r", "rotates": true, "access_token": "a", "validity": {"from": 1, "until": 2},
            "settings": "s"}"#;
        let tokens: Tokens = serde_json::from_str(json).unwrap();
        assert_eq!((tokens.refresh_token.as_str(), tokens.rotates, tokens.validity.until), ("r", true, 2));
    }
}
