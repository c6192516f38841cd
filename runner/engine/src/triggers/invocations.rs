//! Reads, retries and removes stored invocations, on behalf of the API.

use std::sync::Arc;

use hearth_db::{Backlog, InvocationRecord, InvocationState, Message, MessageKind, Queue};
use hearth_model::{FunctionKey, clock};

use super::Triggers;
use crate::error::{Code, Error, Result};

impl Triggers {
    /// Returns the invocation, or fails with [`Code::NotFound`].
    pub async fn get(&self, org: &str, id: &str) -> Result<InvocationRecord> {
        self.find(org, id).await?.ok_or_else(|| not_found(id))
    }

    /// Returns the invocation, or `None` if it has been removed or has expired.
    pub async fn find(&self, org: &str, id: &str) -> Result<Option<InvocationRecord>> {
        Ok(self.db.invocation(org, id).await?)
    }

    /// Returns up to `limit` ids of the functions' invocations that are in one of `states`, beginning after `after`. An
    /// empty `after` starts at the first.
    pub async fn ids(
        &self,
        functions: &[FunctionKey],
        states: &[InvocationState],
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        Ok(self.db.invocation_ids(functions, states, after, limit).await?)
    }

    /// Does the same as [`Self::ids`], for the invocations whose callback is in `state`.
    pub async fn ids_by_callback(
        &self,
        org: &str,
        function: Option<&FunctionKey>,
        state: InvocationState,
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        Ok(self.db.invocation_ids_by_callback(org, function, state, after, limit).await?)
    }

    /// Returns an invocation's stored request, which is kept until the invocation has succeeded.
    pub(super) async fn request(&self, id: &str) -> Result<Option<Message>> {
        let whole_body = i32::MAX;
        Ok(self.db.message(id, MessageKind::Request, whole_body).await?)
    }

    /// Returns an invocation's last response, with at most `body_bytes` of its body.
    pub(super) async fn response(&self, id: &str, body_bytes: i32) -> Result<Option<Message>> {
        Ok(self.db.message(id, MessageKind::Response, body_bytes).await?)
    }

    /// Returns the id of the session's oldest unfinished invocation, which all its others wait for.
    pub(super) async fn first_of_session(&self, function: &FunctionKey, session: &str) -> Result<Option<String>> {
        Ok(self.db.first_of_session(function, session).await?)
    }

    /// Returns how many of the function's invocations are delayed, queued, running and failed.
    pub async fn backlog(&self, function: &FunctionKey) -> Result<Backlog> {
        Ok(self.db.backlog(function).await?)
    }

    /// Has a delayed, queued or failed invocation run as soon as it can. Of one that has succeeded, only a callback
    /// that has not arrived is sent again.
    pub async fn retry(self: &Arc<Self>, org: &str, id: &str) -> Result<()> {
        match self.change_invocation(org, id, async |queue| queue.retry(id).await).await? {
            InvocationState::Running => Err(still_running()),
            InvocationState::Succeeded if self.db.retry_callback(id, clock::now()).await? => Ok(()),
            InvocationState::Succeeded => Err(Code::Conflict.because("it has succeeded, so it cannot be run again")),
            InvocationState::Delayed | InvocationState::Queued | InvocationState::Failed => Ok(()),
        }
    }

    /// Retries a session's waiting invocation as soon as that session has new code. Never returns.
    pub(super) async fn retry_after_upgrades(self: &Arc<Self>) {
        let mut upgrades = self.sandboxes.follow_upgrades();
        loop {
            // After any failure here, the invocation is still retried at its own time.
            if let Ok((function, session)) = upgrades.recv().await
                && let Ok(Some(id)) = self.first_of_session(&function, &session).await
            {
                let _ = self.retry(&function.org, &id).await;
            }
        }
    }

    /// Deletes an invocation that is not running.
    pub async fn remove(self: &Arc<Self>, org: &str, id: &str) -> Result<()> {
        match self.change_invocation(org, id, async |queue| queue.remove(id).await).await? {
            InvocationState::Running => Err(still_running()),
            _ => Ok(()),
        }
    }

    /// Runs `change` in a transaction on the invocation's queue, and returns the state in which `change` found the
    /// invocation. Then wakes the workers, because the change may have made an invocation due.
    async fn change_invocation(
        self: &Arc<Self>,
        org: &str,
        id: &str,
        change: impl AsyncFnOnce(&mut Queue) -> hearth_db::Result<Option<InvocationState>>,
    ) -> Result<InvocationState> {
        let function = self.get(org, id).await?.function;
        let mut queue = self.db.queue(&function, clock::now).await?.ok_or_else(|| not_found(id))?;
        let state_before = change(&mut queue).await?.ok_or_else(|| not_found(id))?;
        queue.commit().await?;

        self.wake_worker(&function);
        self.notify_other_hosts(&function);
        Ok(state_before)
    }
}

fn still_running() -> Error {
    Code::Conflict.because("it is running; wait for that attempt to end")
}

fn not_found(id: &str) -> Error {
    Code::NotFound.because(format!(
        "there is no invocation {id:?}; synchronous calls are not recorded, and one that has succeeded is kept for 7 days"
    ))
}
