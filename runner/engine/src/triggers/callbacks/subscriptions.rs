//! Sets, reads and removes the subscriptions of an org to its events.

use hearth_db::{Subscription, Undelivered};
use hearth_model::clock;
use hearth_model::config::is_label;

use crate::error::{Code, Result};
use crate::triggers::Triggers;

const MAX_SUBSCRIPTIONS_PER_ORG: usize = 16;
const MAX_UNDELIVERED_EVENTS: i64 = 100_000;

impl Triggers {
    /// Returns the org's subscriptions, sorted by name.
    pub async fn subscriptions(&self, org: &str) -> Result<Vec<Subscription>> {
        Ok(self.db.subscriptions(org).await?)
    }

    /// Returns a subscription, or fails with [`Code::NotFound`].
    pub async fn subscription(&self, org: &str, name: &str) -> Result<Subscription> {
        self.find_subscription(org, name).await?.ok_or_else(|| {
            Code::NotFound.because(format!("there is no subscription {name:?}; `hearth subscription list` shows them"))
        })
    }

    pub(super) async fn find_subscription(&self, org: &str, name: &str) -> Result<Option<Subscription>> {
        Ok(self.subscriptions(org).await?.into_iter().find(|subscription| subscription.name == name))
    }

    /// Adds or replaces a subscription.
    pub async fn set_subscription(&self, org: &str, subscription: &Subscription) -> Result<()> {
        if !is_label(&subscription.name) {
            return Err(
                Code::Invalid.because("a subscription's name is up to 63 lower-case letters, digits and hyphens")
            );
        }
        if subscription.events.is_empty() {
            return Err(Code::Invalid.because("`events` is empty; leave it out to get all events"));
        }
        let has_key_of_whole_org = true;
        self.check_callback(org, &subscription.target, has_key_of_whole_org).await?;

        let existing = self.subscriptions(org).await?;
        if existing.iter().filter(|other| other.name != subscription.name).count() >= MAX_SUBSCRIPTIONS_PER_ORG {
            return Err(Code::Conflict.because(format!(
                "an org has at most {MAX_SUBSCRIPTIONS_PER_ORG} subscriptions; remove one with `hearth subscription rm`"
            )));
        }
        Ok(self.db.set_subscription(org, subscription).await?)
    }

    /// Removes a subscription, with its undelivered events.
    pub async fn remove_subscription(&self, org: &str, name: &str) -> Result<()> {
        self.subscription(org, name).await?;
        Ok(self.db.remove_subscription(org, name).await?)
    }

    /// Fails if a subscription signs with the secret `name`.
    pub async fn check_secret_is_unused(&self, org: &str, name: &str) -> Result<()> {
        let subscriptions = self.subscriptions(org).await?;
        match subscriptions.iter().find(|subscription| subscription.target.secret.as_deref() == Some(name)) {
            Some(Subscription { name, .. }) => Err(Code::Conflict
                .because(format!("the subscription {name:?} signs with this secret; change or remove that first"))),
            None => Ok(()),
        }
    }

    pub async fn undelivered_events(&self, org: &str, name: &str) -> Result<Undelivered> {
        Ok(self.db.undelivered_events(org, name).await?)
    }

    /// Has a subscription's undelivered events sent now, including those that have failed for good.
    pub async fn retry_events(&self, org: &str, name: &str) -> Result<()> {
        self.subscription(org, name).await?;
        Ok(self.db.retry_events(org, name, clock::now()).await?)
    }

    /// Drops the oldest events of each subscription that has more than [`MAX_UNDELIVERED_EVENTS`].
    pub(in crate::triggers) async fn trim_events(&self) {
        for (org, subscription) in self.db.trim_events(MAX_UNDELIVERED_EVENTS).await.unwrap_or_default() {
            tracing::warn!(
                org,
                subscription,
                "over {MAX_UNDELIVERED_EVENTS} events are undelivered, so the oldest are dropped"
            );
        }
    }
}
