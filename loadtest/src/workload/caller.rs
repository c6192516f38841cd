//! What one simulated caller remembers from request to request.

use crate::failure::Failure;

/// One caller of a closed loop. In an open loop, each request has a new caller.
#[derive(Default)]
pub struct Caller {
    /// The caller's number, which names its session.
    pub(super) number: u32,
    /// The value of the session's call counter in the last answer, or 0 before the first.
    last_count: u64,
    /// The calls made since the last answer. Each may or may not have reached the session.
    pub(super) unanswered_calls: u64,
    /// The sandbox that the current request has created, which is to be deleted afterwards.
    pub(super) sandbox: Option<String>,
}

impl Caller {
    pub fn numbered(number: u32) -> Self {
        Self { number, ..Self::default() }
    }

    /// Checks the counter in an answer. It must have risen by at least 1, and by at most the unanswered calls. The
    /// count is remembered for the next check, even if this one fails.
    pub(super) fn check_count(&mut self, count: u64) -> Result<(), Failure> {
        let previous = self.last_count;
        let expected = previous + 1..=previous + self.unanswered_calls;
        self.last_count = count;
        self.unanswered_calls = 0;

        if !expected.contains(&count) {
            return Err(Failure::wrong_answer(format!("a session's counter went from {previous} to {count}")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_may_skip_only_the_calls_whose_answers_were_lost() {
        let mut caller = Caller::default();
        for (calls, count, is_valid) in [
            (1, 1, true),
            (1, 2, true),
            (1, 4, false),
            (1, 5, true),
            (3, 7, true),
            (1, 7, false),
            (1, 1, false),
            (2, 4, false),
        ] {
            caller.unanswered_calls += calls;
            assert_eq!(caller.check_count(count).is_ok(), is_valid, "{count} after {calls} calls");
        }
    }
}
