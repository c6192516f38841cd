//! Decides when a token is used, renewed or dropped. It does no I/O, and times are Unix milliseconds.

use std::sync::Arc;

use aws_credential_types::Credentials;
use hearth_gateway::Token;

/// After a failure, no token is fetched for this long, so that a sandbox cannot flood the token service.
const FAILURE_MILLIS: i64 = 5000;
/// After a token has been replaced for a 401, the next 401s are passed on for this long. They may have another cause.
const REJECTION_MILLIS: i64 = 30_000;
const MAX_RENEWAL_LEAD_MILLIS: i64 = 300_000;
const MAX_SAFETY_MARGIN_MILLIS: i64 = 30_000;
const EARLIER_VALUES: usize = 2;

/// A token as its service has issued it.
pub(super) struct Minted {
    pub value: String,
    pub aws_keys: Option<Credentials>,
    pub validity: Validity,
}

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Validity {
    pub from: i64,
    pub until: i64,
}

impl Validity {
    /// Returns when the renewal begins, which is while the token still serves.
    pub fn renew_at(self) -> i64 {
        self.until - ((self.until - self.from) / 5).min(MAX_RENEWAL_LEAD_MILLIS)
    }

    /// Returns from when the token is not sent, because it might end on its way.
    fn drop_at(self) -> i64 {
        self.until - ((self.until - self.from) / 10).min(MAX_SAFETY_MARGIN_MILLIS)
    }
}

pub(super) enum NextStep {
    /// Answer with this token, or with this recent failure.
    Use(Result<Arc<Token>, String>),
    /// Answer with this token, and fetch the next in the background.
    UseAndRenew(Arc<Token>),
    Fetch,
}

/// One token, with what it was obtained with. `S` is the type of those sources.
#[derive(Default)]
pub(super) struct Slot<S> {
    sources: S,
    /// This stays after it has ended, so that it is still hidden from responses.
    token: Option<Arc<Token>>,
    validity: Validity,
    is_rejected: bool,
    ignores_rejections_until: i64,
    failure: Option<Failure<S>>,
}

struct Failure<S> {
    sources: S,
    cause: String,
    retry_at: i64,
}

impl<S: Clone + PartialEq + Default> Slot<S> {
    /// Says what to do for a request. `rejected` is a token that an upstream has just answered with 401.
    pub fn next_step(&mut self, sources: &S, rejected: Option<&Arc<Token>>, now: i64) -> NextStep {
        if self.sources != *sources {
            *self = Self { sources: sources.clone(), token: self.token.take(), ..Self::default() };
        }
        let is_current_rejected = rejected.zip(self.token.as_ref()).is_some_and(|(old, own)| Arc::ptr_eq(old, own));
        if is_current_rejected && now >= self.ignores_rejections_until {
            self.is_rejected = true;
            self.ignores_rejections_until = now + REJECTION_MILLIS;
        }

        let usable = self.token.clone().filter(|_| !self.is_rejected && now < self.validity.drop_at());
        match (usable, self.failure.as_ref().filter(|failure| now < failure.retry_at)) {
            (Some(token), None) if now >= self.validity.renew_at() => NextStep::UseAndRenew(token),
            (Some(token), _) => NextStep::Use(Ok(token)),
            (None, Some(failure)) => NextStep::Use(Err(failure.cause.clone())),
            (None, None) => NextStep::Fetch,
        }
    }

    /// Takes the outcome of a fetch with these sources, and returns the answer for the request that began it.
    pub fn record(&mut self, sources: &S, outcome: Result<Minted, String>, now: i64) -> Result<Arc<Token>, String> {
        let is_outdated = self.sources != *sources;
        let Minted { value, aws_keys, validity } = outcome.inspect_err(|cause| {
            if !is_outdated {
                let retry_at = now + FAILURE_MILLIS;
                self.failure = Some(Failure { sources: sources.clone(), cause: cause.clone(), retry_at });
            }
        })?;

        let earlier = self.token.iter().flat_map(|last| [&last.value].into_iter().chain(&last.earlier_values));
        let token =
            Arc::new(Token { value, aws_keys, earlier_values: earlier.take(EARLIER_VALUES).cloned().collect() });
        self.token = Some(token.clone());
        self.is_rejected = false;
        // A token from sources that have been replaced meanwhile serves only the request that asked for it.
        self.validity = if is_outdated { Validity::default() } else { validity };
        Ok(token)
    }

    /// Ends the pause after a failure, if `is_mended` says so of the sources that failed.
    pub fn forget_failure_if(&mut self, is_mended: impl FnOnce(&S) -> bool) {
        self.failure.take_if(|failure| is_mended(&failure.sources));
    }

    pub fn last_token(&self) -> Option<Arc<Token>> {
        self.token.clone()
    }

    pub fn rejected_token(&self) -> Option<Arc<Token>> {
        self.token.clone().filter(|_| self.is_rejected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: i64 = 60_000;
    const SOURCES: u8 = 0;

    /// Records a token that lasts an hour from `now`.
    fn mint(slot: &mut Slot<u8>, value: &str, now: i64) -> Arc<Token> {
        let validity = Validity { from: now, until: now + 60 * MINUTE };
        slot.record(&SOURCES, Ok(Minted { value: value.into(), aws_keys: None, validity }), now).ok().unwrap()
    }

    fn with_token() -> (Slot<u8>, Arc<Token>) {
        let mut slot = Slot::default();
        let token = mint(&mut slot, "one", 0);
        (slot, token)
    }

    fn describe(step: NextStep) -> String {
        match step {
            NextStep::Use(Ok(token)) => token.value.clone(),
            NextStep::Use(Err(cause)) => cause,
            NextStep::UseAndRenew(token) => format!("{}, and renew", token.value),
            NextStep::Fetch => "fetch".into(),
        }
    }

    #[test]
    fn a_token_is_renewed_while_it_still_serves_and_dropped_before_it_ends() {
        let (mut slot, _) = with_token();
        let steps =
            [54 * MINUTE, 56 * MINUTE, 60 * MINUTE - 1000].map(|now| describe(slot.next_step(&SOURCES, None, now)));
        assert_eq!(steps, ["one", "one, and renew", "fetch"]);
    }

    #[test]
    fn a_failed_renewal_leaves_the_old_token_in_use() {
        let (mut slot, _) = with_token();
        assert!(slot.record(&SOURCES, Err("down".into()), 56 * MINUTE).is_err());
        assert_eq!(describe(slot.next_step(&SOURCES, None, 56 * MINUTE)), "one");
    }

    #[test]
    fn a_failure_is_repeated_for_a_while_without_a_fetch() {
        let mut slot = Slot::default();
        assert!(slot.record(&SOURCES, Err("down".into()), 0).is_err());
        assert_eq!([1, FAILURE_MILLIS].map(|now| describe(slot.next_step(&SOURCES, None, now))), ["down", "fetch"]);
    }

    #[test]
    fn an_upstream_that_rejects_every_token_causes_only_one_fetch() {
        let (mut slot, first) = with_token();
        assert_eq!(describe(slot.next_step(&SOURCES, Some(&first), 1)), "fetch");
        let second = mint(&mut slot, "two", 2);
        assert_eq!(describe(slot.next_step(&SOURCES, Some(&second), 3)), "two");
    }

    #[test]
    fn a_late_rejection_of_an_old_token_spares_the_new_one() {
        let (mut slot, first) = with_token();
        mint(&mut slot, "two", 1);
        assert_eq!(describe(slot.next_step(&SOURCES, Some(&first), 2)), "two");
    }

    #[test]
    fn a_changed_secret_drops_the_token_even_if_that_arrives_later() {
        let (mut slot, _) = with_token();
        let changed = SOURCES + 1;
        assert_eq!(describe(slot.next_step(&changed, None, 1)), "fetch");
        mint(&mut slot, "late", 2);
        assert_eq!(describe(slot.next_step(&changed, None, 3)), "fetch");
    }

    #[test]
    fn a_token_knows_the_two_before_it() {
        let (mut slot, _) = with_token();
        let [.., last] = ["two", "three", "four"].map(|value| mint(&mut slot, value, 1));
        assert_eq!(last.earlier_values, ["three", "two"]);
    }
}
