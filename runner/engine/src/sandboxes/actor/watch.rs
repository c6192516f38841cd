//! The two questions that an actor keeps open with its sandbox: when its commands end, and whether it is working.

use std::future::pending;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hearth_pool::{Sandbox, Work};

/// A question that has been put to the sandbox.
pub(super) struct Watch<T> {
    /// The value that a counter had when the question was last asked. The answer is out of date once that has changed.
    asked_at: u64,
    answer: Option<BoxFuture<'static, T>>,
}

impl<T> Watch<T> {
    pub fn new() -> Self {
        Self { asked_at: 0, answer: None }
    }

    pub fn is_open(&self) -> bool {
        self.answer.is_some()
    }

    pub fn cancel(&mut self) {
        self.answer = None;
    }

    /// Waits for the answer, or for ever if no question is open. Also returns the counter. This is cancel safe.
    pub async fn answered(&mut self) -> (u64, T) {
        let Some(answer) = &mut self.answer else { return pending().await };
        let answer = answer.await;
        self.answer = None;
        (self.asked_at, answer)
    }
}

impl Watch<()> {
    /// Asks when no background command runs any more, if one has been started since that was last asked.
    pub fn follow_commands(&mut self, sandbox: &Arc<Sandbox>, commands_started: u64) {
        if self.asked_at != commands_started {
            let sandbox = sandbox.clone();
            self.asked_at = commands_started;
            self.answer = Some(async move { drop(sandbox.await_commands().await) }.boxed());
        }
    }
}

impl Watch<Work> {
    /// Begins a probe. `known` is the result of the last one.
    pub fn probe(&mut self, sandbox: &Arc<Sandbox>, known: Work, use_count: u64) {
        let sandbox = sandbox.clone();
        self.asked_at = use_count;
        self.answer = Some(async move { sandbox.probe_work(known).await }.boxed());
    }
}
