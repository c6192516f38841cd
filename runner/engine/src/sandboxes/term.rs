//! The keeper's ways with a term: the time that a sandbox is given, whether or not it is in use.

use hearth_db::WakesFrom;
use hearth_model::clock;
use hearth_model::config::{AtEnd, Term};

use super::actor::SandboxActor;
use crate::error::{Code, Result};

impl SandboxActor {
    fn term(&self) -> Result<Term> {
        self.kept.term().ok_or_else(|| Code::Conflict.because("the sandbox has no term"))
    }

    async fn set_term(&self, term: Term, wakes_from: Option<WakesFrom>) -> Result<()> {
        let mut record = self.kept.record();
        (record.lineage.settings.term, record.wakes_from) = (Some(term), wakes_from.unwrap_or(record.wakes_from));
        self.all.services.db.update_sandbox(&record).await?;
        self.kept.shared.lock().record = record;
        Ok(())
    }

    pub async fn renew(&self, span: i64, may_shorten: bool) -> Result<()> {
        let old = self.term()?;
        let new = Term { span, ..old }.begun(clock::now());
        match may_shorten {
            true if old.is_over() => Err(Code::NotFound.because("the sandbox is paused; connect to it first")),
            false if new.ends_at < old.ends_at => Ok(()),
            _ => self.set_term(new, None).await,
        }
    }

    /// The term ends only once the sandbox is saved.
    pub async fn end_term(&mut self, keeps_memory: bool) -> Result<()> {
        let term = self.term()?;
        if term.is_over() {
            return Err(Code::Conflict.because("the sandbox is paused already"));
        }
        self.drain().await;
        self.suspend().await?;
        self.set_term(Term { ends_at: None, ..term }, (!keeps_memory).then_some(WakesFrom::Files)).await
    }

    /// The chore, which may be due for idleness or for the term's end.
    pub async fn suspend_when_due(&mut self) -> Result<()> {
        match self.kept.term().filter(|term| term.ends_at.is_some_and(|end| end <= clock::now())) {
            Some(term) => self.end_term(term.at_end == AtEnd::Suspend).await,
            None => self.suspend().await,
        }
    }
}
