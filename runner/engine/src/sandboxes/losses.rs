//! Tells callers that a sandbox has lost state: it died and came back, or its program exited and was started again.
//!
//! A loss is reported until a waiting caller of the sandbox's program has been told, because it is those callers whose
//! state was lost. The API and the queue each report it at most once before that.

use hearth_pool::FailureHint;

use super::handle::{SandboxHandle, Shared};

/// Who is about to get a response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// A caller of the program. A restart is reported only with an answer of the restarted program.
    Caller { has_answer: bool },
    /// The stored response of a queued invocation.
    Queue,
    /// A caller of the API, such as one who runs a command.
    Api,
}

impl SandboxHandle {
    /// Returns the response headers that report a loss, and marks it as reported to `audience`. Call this only if the
    /// headers will be sent.
    pub fn take_loss_headers(&self, audience: Audience) -> Vec<(&'static str, String)> {
        let mut shared = self.shared.lock();
        let notices = &mut shared.notices;
        if notices.recovered.is_none() && !notices.restarted {
            return Vec::new();
        }
        let (recovered, restarted) = match audience {
            Audience::Caller { has_answer } => {
                (notices.recovered.take(), has_answer && std::mem::take(&mut notices.restarted))
            }
            Audience::Queue if !notices.is_told_to_queue => {
                notices.is_told_to_queue = true;
                (notices.recovered.clone(), notices.restarted)
            }
            Audience::Api if !notices.is_told_elsewhere && notices.recovered.is_some() => {
                notices.is_told_elsewhere = true;
                (notices.recovered.clone(), notices.last_recovery.as_ref().is_some_and(|recovery| recovery.restarted))
            }
            Audience::Queue | Audience::Api => return Vec::new(),
        };
        self.mark_record_stale(&mut shared);

        let mut headers = Vec::from_iter(recovered.map(|went_back_to| ("hearth-recovered", went_back_to)));
        if restarted {
            headers.push(("hearth-restarted", "true".into()));
        }
        headers
    }

    /// Records that the session's program has ended while its sandbox lives on.
    pub(super) fn on_program_exit(&self, hint: FailureHint) {
        let mut shared = self.shared.lock();
        if !shared.notices.restarted || shared.notices.is_told_to_queue {
            shared.notices.restarted = true;
            shared.notices.is_told_to_queue = false;
            self.mark_record_stale(&mut shared);
        }
        let version = shared.version.clone();
        drop(shared);

        if let Some(version) = version {
            version.log_warning(&self.id, &format!("the next request starts the program again{hint}"));
        }
    }

    /// Has the actor write the record, so that each loss is reported exactly once even if the server restarts.
    fn mark_record_stale(&self, shared: &mut Shared) {
        shared.is_record_stale = true;
        self.changed.notify_one();
    }
}
