//! Renews and ends a sandbox's term: a fixed time that it may run for, whether or not it is in use.
//!
//! Only sandboxes that were made through E2B's API have a term. That API calls a sandbox whose term is over "paused",
//! so the errors here do too.

use hearth_db::{SandboxRecord, WakesFrom};
use hearth_model::clock;
use hearth_model::config::{AtEnd, Term};

use super::SandboxActor;
use crate::error::{Code, Result};

impl SandboxActor {
    /// Carries out `Change::Renew`.
    pub(super) async fn renew_term(&self, span: i64, may_shorten: bool) -> Result<()> {
        let old = self.require_term()?;
        let new = Term { span, ..old }.begun(clock::now());
        if may_shorten && old.is_over() {
            return Err(Code::NotFound.because("the sandbox is paused; connect to it first"));
        }
        if !may_shorten && new.ends_at < old.ends_at {
            return Ok(());
        }
        let mut record = self.handle.record();
        record.spec.settings.term = Some(new);
        self.commit_record(record).await
    }

    /// Suspends the sandbox, and only then marks its term as over. Without `keeps_memory`, it later boots on its files.
    pub(super) async fn end_term(&mut self, keeps_memory: bool) -> Result<()> {
        let term = self.require_term()?;
        if term.is_over() {
            return Err(Code::Conflict.because("the sandbox is paused already"));
        }
        self.drain().await;
        self.suspend().await?;

        let mut record = self.handle.record();
        record.spec.settings.term = Some(Term { ends_at: None, ..term });
        if !keeps_memory {
            record.wakes_from = WakesFrom::Files;
        }
        self.commit_record(record).await
    }

    /// Carries out `Action::Suspend`, which is due either because the term has run out or because the sandbox is idle.
    pub(super) async fn suspend_on_timer(&mut self) -> Result<()> {
        match self.handle.term() {
            Some(Term { ends_at: Some(end), at_end, .. }) if end <= clock::now() => {
                let keeps_memory = at_end == AtEnd::Suspend;
                self.end_term(keeps_memory).await
            }
            _ => self.suspend().await,
        }
    }

    fn require_term(&self) -> Result<Term> {
        self.handle.term().ok_or_else(|| Code::Conflict.because("the sandbox has no term"))
    }

    async fn commit_record(&self, record: SandboxRecord) -> Result<()> {
        self.services.db.update_sandbox(&record).await?;
        self.handle.shared.lock().record = record;
        Ok(())
    }
}
