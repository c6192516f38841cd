//! Gets the short-lived tokens that the gateway injects, and keeps each until it is about to end.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | Finds the secrets that a token depends on, and has one task fetch the token for all who ask. |
//! | `slot` | Decides when a token is used, renewed or dropped. |
//! | `service` | Sends a request to a token service, and reads its answer. |
//! | `oauth`, `github`, `aws` | Speak to each kind of token service. |
//! | `refresh` | Makes sure that an OAuth refresh token is used only once. |
//!
//! Every error here is a text that is shown to the sandbox.

mod aws;
mod github;
mod oauth;
mod refresh;
mod service;
mod slot;

use std::sync::Arc;
use std::time::Duration;

use hearth_db::Db;
use hearth_fair::{FairSemaphore, Share};
use hearth_gateway::{Credential, Destination, SandboxGateway, Secret, Token, TokenKind};
use hearth_model::clock;
use hearth_model::config::Repository;
use moka::future::Cache;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use self::slot::{Minted, NextStep, Slot};
use crate::orgs::Orgs;
use crate::secrets::Secrets;
use crate::tasks::Tasks;

const MAX_TOKENS: u64 = 100_000;
/// A token that nobody asks for is forgotten after this long.
const IDLE_TOKEN_LIFETIME: Duration = Duration::from_secs(24 * 3600);
const MAX_CONCURRENT_FETCHES: usize = 64;
/// How long a request waits for its token.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Says which token a sandbox needs.
pub struct TokenRequest<'a> {
    pub org: &'a str,
    pub credential: &'a Credential,
    /// The text that `{session}` stands for.
    pub session: Option<&'a str>,
    /// The repository whose verified delivery made the session.
    pub repository: Option<Repository>,
}

/// Requests with the same key share a token.
#[derive(Clone, PartialEq, Eq, Hash)]
struct TokenKey {
    org: String,
    settings: blake3::Hash,
    secret_name: Option<String>,
    refresh_token_name: Option<String>,
    repository: Option<Repository>,
}

impl TokenKey {
    fn of(request: &TokenRequest) -> Result<Self, String> {
        let credential = request.credential;
        Ok(Self {
            org: request.org.into(),
            settings: credential.token_settings_id(),
            secret_name: credential.secret_name(request.session)?,
            refresh_token_name: credential.refresh_token_name(request.session)?,
            repository: request.repository.filter(|_| credential.needs_github_delivery()),
        })
    }
}

/// What a token is obtained with. When any of it changes, the token is dropped.
#[derive(Clone, Default)]
struct Sources {
    secret: Option<Arc<Secret>>,
    refresh_token: Option<Arc<Secret>>,
    aws_role: Option<String>,
}

impl Sources {
    fn secret(&self) -> Option<&str> {
        self.secret.as_ref().map(|secret| secret.value.as_str())
    }

    /// Returns whether the refresh token's secret has been read again since `earlier`, as it is after each `secret set`.
    fn has_reread_refresh_token(&self, earlier: &Self) -> bool {
        self.refresh_token.as_ref().map(Arc::as_ptr) != earlier.refresh_token.as_ref().map(Arc::as_ptr)
    }
}

impl PartialEq for Sources {
    fn eq(&self, other: &Self) -> bool {
        let is_same = |own: &Option<Arc<Secret>>, other: &Option<Arc<Secret>>| match (own, other) {
            (Some(own), Some(other)) => Arc::ptr_eq(own, other) || own.value == other.value,
            _ => own.is_none() && other.is_none(),
        };
        is_same(&self.secret, &other.secret)
            && is_same(&self.refresh_token, &other.refresh_token)
            && self.aws_role == other.aws_role
    }
}

/// One token's state, and the right to fetch it.
#[derive(Default)]
struct SharedSlot {
    state: Mutex<Slot<Sources>>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

/// Everything that the task which fetches a token needs.
struct Fetch {
    minter: Arc<Minter>,
    key: TokenKey,
    credential: Credential,
    sources: Sources,
    /// Sends requests under the org's policy.
    gateway: Arc<SandboxGateway>,
    /// A token that an upstream has rejected, and that must not be returned again.
    rejected: Option<Arc<Token>>,
}

/// The tokens of all orgs on this host.
pub(crate) struct Minter {
    db: Db,
    orgs: Arc<Orgs>,
    secrets: Arc<Secrets>,
    tasks: Tasks,
    slots: Cache<TokenKey, Arc<SharedSlot>>,
    fetches: FairSemaphore,
}

impl Minter {
    pub async fn open(db: Db, orgs: Arc<Orgs>, secrets: Arc<Secrets>, tasks: Tasks) -> sqlx::Result<Arc<Self>> {
        db.expire_own_refreshes().await?;
        let slots = Cache::builder().max_capacity(MAX_TOKENS).time_to_idle(IDLE_TOKEN_LIFETIME).build();
        let fetches = FairSemaphore::new(MAX_CONCURRENT_FETCHES, Share::Half);
        Ok(Arc::new(Self { db, orgs, secrets, tasks, slots, fetches }))
    }

    /// Returns a token to send to `destination`. `rejected` is one that was just answered with 401. `gateway` is called
    /// only if a token has to be fetched.
    pub async fn token(
        self: &Arc<Self>,
        request: TokenRequest<'_>,
        destination: &Destination,
        rejected: Option<&Arc<Token>>,
        gateway: impl FnOnce() -> Arc<SandboxGateway>,
    ) -> Result<Arc<Token>, String> {
        let key = TokenKey::of(&request)?;
        let sources = self.sources(&key, request.credential, destination).await?;
        let slot = self.slots.get_with_by_ref(&key, async { Arc::default() }).await;
        // Setting a refresh token again mends its grant, even if the value is the same.
        slot.state.lock().forget_failure_if(|failed| sources.has_reread_refresh_token(failed));
        let next_step = || slot.state.lock().next_step(&sources, rejected, clock::now());
        let new_fetch = || Fetch {
            minter: self.clone(),
            key,
            credential: request.credential.clone(),
            sources: sources.clone(),
            gateway: gateway(),
            rejected: slot.state.lock().rejected_token(),
        };

        match next_step() {
            NextStep::Use(outcome) => outcome,
            NextStep::UseAndRenew(token) => {
                self.renew_in_background(&slot, next_step, new_fetch);
                Ok(token)
            }
            NextStep::Fetch => {
                let too_slow = |_| format!("no token came within {} s; try again", WAIT_TIMEOUT.as_secs());
                let fetching = self.fetch_in_turn(&slot, next_step, new_fetch);
                tokio::time::timeout(WAIT_TIMEOUT, fetching).await.map_err(too_slow)?
            }
        }
    }

    /// Begins a fetch, unless one is running or has just ended.
    fn renew_in_background(
        &self,
        slot: &Arc<SharedSlot>,
        next_step: impl FnOnce() -> NextStep,
        new_fetch: impl FnOnce() -> Fetch,
    ) {
        if let Ok(turn) = slot.turn.clone().try_lock_owned()
            && matches!(next_step(), NextStep::UseAndRenew(_))
        {
            self.spawn_fetch(new_fetch(), slot.clone(), turn);
        }
    }

    /// Waits for any running fetch, and then fetches only if that has not brought an answer.
    async fn fetch_in_turn(
        &self,
        slot: &Arc<SharedSlot>,
        next_step: impl FnOnce() -> NextStep,
        new_fetch: impl FnOnce() -> Fetch,
    ) -> Result<Arc<Token>, String> {
        let turn = slot.turn.clone().lock_owned().await;
        match next_step() {
            NextStep::Use(outcome) => outcome,
            NextStep::UseAndRenew(token) => Ok(token),
            NextStep::Fetch => {
                self.spawn_fetch(new_fetch(), slot.clone(), turn).await.map_err(|error| error.to_string())?
            }
        }
    }

    /// Returns the latest token for this request, even if it has ended.
    pub async fn last_token(&self, request: TokenRequest<'_>) -> Option<Arc<Token>> {
        self.slots.get(&TokenKey::of(&request).ok()?).await?.state.lock().last_token()
    }

    /// Looks the secrets up, and checks their `hosts`. This runs for every request, so a change takes effect at once.
    async fn sources(
        &self,
        key: &TokenKey,
        credential: &Credential,
        destination: &Destination,
    ) -> Result<Sources, String> {
        // Keys for AWS have no token service. They sign the request itself.
        let recipient = credential.token_destination().unwrap_or(destination);
        let needs_role = key.secret_name.is_none() && matches!(credential.token_kind(), Some(TokenKind::Aws(_)));
        Ok(Sources {
            secret: self.secret_for(recipient, &key.org, key.secret_name.as_deref()).await?,
            refresh_token: self.secret_for(recipient, &key.org, key.refresh_token_name.as_deref()).await?,
            aws_role: if needs_role { self.orgs.settings(&key.org).aws_role } else { None },
        })
    }

    async fn secret_for(
        &self,
        recipient: &Destination,
        org: &str,
        name: Option<&str>,
    ) -> Result<Option<Arc<Secret>>, String> {
        let Some(name) = name else { return Ok(None) };
        let secret = self.secrets.for_sandbox(org, name).await?;
        secret.check_may_go_to(name, recipient)?;
        Ok(Some(secret))
    }

    /// Fetches a token in a task of its own, because a refresh must reach its end even if the sandbox stops waiting.
    fn spawn_fetch(
        &self,
        fetch: Fetch,
        slot: Arc<SharedSlot>,
        turn: tokio::sync::OwnedMutexGuard<()>,
    ) -> JoinHandle<Result<Arc<Token>, String>> {
        self.tasks.spawn(Box::pin(async move {
            let _turn = turn;
            let outcome = fetch.run().await;
            slot.state.lock().record(&fetch.sources, outcome, clock::now())
        }))
    }
}

impl Fetch {
    async fn run(&self) -> Result<Minted, String> {
        let permit = self.minter.tasks.closing.run_until_cancelled(self.minter.fetches.acquire(&self.key.org)).await;
        let _permit = permit.ok_or("the server is stopping")?;
        match self.credential.token_kind().ok_or("the credential needs no token")? {
            TokenKind::OAuth2(oauth2) if oauth2.refresh_token.is_some() => self.refresh(oauth2).await,
            TokenKind::OAuth2(oauth2) => self.request_client_token(oauth2).await,
            TokenKind::GithubApp(app) => self.request_installation_token(app).await,
            TokenKind::Aws(aws) => self.aws_keys(aws).await,
        }
    }

    /// Returns the name of the credential's `secret`, in quotes, for an error.
    fn quoted_secret_name(&self) -> String {
        format!("{:?}", self.key.secret_name.as_deref().unwrap_or_default())
    }
}
